use aenv_model::{BackendKind, Machine, Service};
use aenv_wire::init::Defaults;
use serde::{Deserialize, Serialize};

use crate::{SandboxId, SandboxStatus, SnapshotId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    pub sandbox: SandboxId,
    pub snapshot: SnapshotId,
    pub kind: CaptureKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CaptureKind {
    /// Files, processes and memory.
    Memory,
    /// As `Memory`, with the sandbox shown as forking meanwhile.
    Fork,
    /// Files only.
    Disk,
    /// As `Disk`, with the sandbox shown as forking meanwhile.
    DiskFork,
    /// Files only, after killing every process but envd: a template's step.
    Step,
}

impl CaptureKind {
    pub fn has_memory(self) -> bool {
        matches!(self, Self::Memory | Self::Fork)
    }

    /// A fork's snapshot lasts only while its children start.
    pub fn is_fork(self) -> bool {
        matches!(self, Self::Fork | Self::DiskFork)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotInfo {
    pub id: SnapshotId,
    /// The backend that can start it. An imported image suits both.
    pub backend: Option<BackendKind>,
    /// The machine that its memory was captured on. Absent for a snapshot of files only.
    pub memory: Option<Machine>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Captured {
    pub snapshot: SnapshotInfo,
    pub status: SandboxStatus,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assemble {
    pub snapshot: SnapshotId,
    /// The sandbox that callers see. Each `Start` gives it its machine and defaults anew.
    pub main: ServiceFiles,
    pub others: Vec<ServiceFiles>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceFiles {
    pub service: Service,
    /// Of no group. Any memory that it has is left out.
    pub files: SnapshotId,
    pub machine: Machine,
    pub defaults: Defaults,
}

impl Assemble {
    /// The main one first.
    pub fn services(&self) -> impl Iterator<Item = &ServiceFiles> {
        std::iter::once(&self.main).chain(&self.others)
    }
}
