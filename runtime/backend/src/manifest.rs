use std::sync::Arc;

use aenv_image::LayerId;
use aenv_model::{BackendKind, Machine, Platform, Service};
use aenv_node_api::VolumeId;
use aenv_wire::init::Defaults;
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
    /// With this, all of the above is the main service's. Backends take no notice of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<Box<Group>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub main: Service,
    /// Their order gives them their addresses.
    pub others: Vec<StoredService>,
    pub shares: Vec<StoredShare>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredService {
    pub service: Service,
    pub machine: Machine,
    pub defaults: Defaults,
    pub manifest: Arc<Manifest>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredShare {
    pub name: String,
    /// What guests know it by, in every copy.
    pub volume: VolumeId,
    pub content: Filesystem,
}

impl Group {
    /// The main one first.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        std::iter::once(&self.main).chain(self.others.iter().map(|other| &other.service))
    }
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

impl Holds {
    pub fn add(&mut self, other: Self) {
        self.layers.extend(other.layers);
        self.parts.extend(other.parts);
    }
}

impl Manifest {
    /// A group's services, but for the main one.
    pub fn other_services(&self) -> &[StoredService] {
        self.group.as_ref().map_or(&[], |group| &group.others)
    }

    /// Itself, and that of each other service.
    pub fn of_each_guest(&self) -> impl Iterator<Item = &Self> {
        let others = self.other_services().iter();
        std::iter::once(self).chain(others.map(|other| &*other.manifest))
    }

    pub fn without_memory(&self) -> Self {
        let mut files = Self {
            memory: None,
            ..self.clone()
        };
        for other in files.group.iter_mut().flat_map(|group| &mut group.others) {
            other.manifest = Arc::new(other.manifest.without_memory());
        }
        files
    }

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
        if let Some(group) = &self.group {
            for other in &group.others {
                holds.add(other.manifest.holds());
            }
            let shared = group.shares.iter().map(|share| &share.content);
            holds
                .layers
                .extend(shared.flat_map(|content| content.layers.clone()));
            // Services often stand on one image.
            holds.layers.sort();
            holds.layers.dedup();
        }
        holds
    }
}
