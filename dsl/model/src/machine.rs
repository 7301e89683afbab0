use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u32,
    pub memory_mib: u64,
    pub disk_mib: u64,
    /// It can run containers of its own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nesting: bool,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            cpus: 2,
            memory_mib: 512,
            disk_mib: 20 * 1024,
            nesting: false,
        }
    }
}

impl Machine {
    pub const CPUS: RangeInclusive<u32> = 1..=1024;
    pub const MEMORY_MIB: RangeInclusive<u64> = 32..=1 << 24;

    /// What is absent stays as it is.
    pub fn resized(self, cpus: Option<u32>, memory_mib: Option<u64>) -> Result<Self> {
        if let Some(cpus) = cpus.filter(|cpus| !Self::CPUS.contains(cpus)) {
            return Err(Error::invalid(format!(
                "a sandbox has 1 to 1024 CPUs, not {cpus}"
            )));
        }
        if let Some(mib) = memory_mib.filter(|mib| !Self::MEMORY_MIB.contains(mib)) {
            return Err(Error::invalid(format!(
                "a sandbox has 32 MiB to 16 TiB of memory, not {mib} MiB"
            )));
        }
        Ok(Self {
            cpus: cpus.unwrap_or(self.cpus),
            memory_mib: memory_mib.unwrap_or(self.memory_mib),
            ..self
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Firecracker,
    Container,
}

impl std::fmt::Display for BackendKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Firecracker => "firecracker",
            Self::Container => "container",
        })
    }
}
