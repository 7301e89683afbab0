use aenv_image::LayerId;
use aenv_model::{BackendKind, Machine, Platform};
use serde::{Deserialize, Serialize};

use crate::PartId;

/// Everything that a snapshot is made of: flat lists, with no pointer to a parent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Absent for an imported image, which suits both backends.
    pub backend: Option<BackendKind>,
    /// overlaybd layers of the root disk, lowest first.
    pub disk: Vec<LayerId>,
    /// overlayfs directories above that disk, lowest first. Only what aenv 0.1.0 began has any.
    pub files: Vec<PartId>,
    /// Read-only disks of containers above those, lowest first.
    #[serde(default)]
    pub sealed: Vec<Filesystem>,
    /// The disk that a container goes on writing to.
    pub own: Option<Filesystem>,
    pub memory: Option<Memory>,
}

/// An ext4 that holds what a container wrote, as overlayfs keeps it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Filesystem {
    /// overlaybd layers, lowest first.
    pub layers: Vec<LayerId>,
    pub mib: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub machine: Machine,
    /// overlaybd layers of a microVM's RAM, lowest first.
    pub layers: Vec<LayerId>,
    /// CRIU's images, or Firecracker's device state.
    pub state: PartId,
    /// The images of earlier captures that hold the pages which have not changed since, oldest first.
    #[serde(default)]
    pub earlier: Vec<PartId>,
    /// The host's, which the node fills in. Absent from what aenv 0.1.0 captured.
    pub platform: Option<Platform>,
    /// The backend's own notes, with its own version: what a host needs to restore this.
    pub detail: serde_json::Value,
}

/// Stored things that must not be removed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holds {
    pub layers: Vec<LayerId>,
    pub parts: Vec<PartId>,
}

impl Manifest {
    pub fn holds(&self) -> Holds {
        let mut holds = Holds {
            layers: self.disk.clone(),
            parts: self.files.clone(),
        };
        holds.layers.extend(
            self.sealed
                .iter()
                .chain(&self.own)
                .flat_map(|disk| disk.layers.clone()),
        );
        if let Some(memory) = &self.memory {
            holds.layers.extend(memory.layers.iter().cloned());
            holds
                .parts
                .extend(memory.earlier.iter().chain([&memory.state]).cloned());
        }
        holds
    }
}
