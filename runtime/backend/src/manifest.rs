use aenv_image::LayerId;
use aenv_node_api::{BackendKind, Machine};
use serde::{Deserialize, Serialize};

use crate::PartId;

/// Everything that a snapshot is made of: flat lists, with no pointer to a parent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    /// Absent for an imported image, which suits both backends.
    pub backend: Option<BackendKind>,
    /// overlaybd layers of the root disk, lowest first.
    pub disk: Vec<LayerId>,
    /// overlayfs directories above that disk, lowest first.
    pub files: Vec<PartId>,
    /// Containers' read-only disks above those, lowest first. Each is a stack of overlaybd layers.
    #[serde(default)]
    pub sealed: Vec<Vec<LayerId>>,
    /// overlaybd layers of the disk that a container writes to, lowest first.
    #[serde(default)]
    pub own: Vec<LayerId>,
    pub memory: Option<Memory>,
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
        let mut holds = Holds { layers: self.disk.clone(), parts: self.files.clone() };
        holds.layers.extend(self.sealed.iter().flatten().chain(&self.own).cloned());
        if let Some(memory) = &self.memory {
            holds.layers.extend(memory.layers.iter().cloned());
            holds.parts.extend(memory.earlier.iter().chain([&memory.state]).cloned());
        }
        holds
    }
}
