//! The imports that are under way for tenants, so that they can be measured and stopped.

use std::collections::HashMap;

use aenv_backend::Holds;
use aenv_image::LayerId;
use aenv_model::{Error, Machine, Project};
use aenv_node_api::{ImageSource, ImportImage, SnapshotId, StopImports};
use parking_lot::Mutex;
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Imports(Mutex<HashMap<SnapshotId, Import>>);

struct Import {
    tenant: Project,
    layers: Vec<LayerId>,
    stop: Option<oneshot::Sender<Error>>,
}

impl Imports {
    /// Runs an import, unless it is stopped. Only a stop of the server may drop it halfway.
    pub async fn run<T>(
        &self,
        request: &ImportImage,
        import: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let ImageSource::ForTenant { tenant, .. } = &request.source else {
            return import.await;
        };
        let (stop, stopped) = oneshot::channel();
        let entry = Import {
            tenant: Project::stored(&tenant.name),
            layers: Vec::new(),
            stop: Some(stop),
        };
        self.0.lock().insert(request.snapshot.clone(), entry);
        let outcome = tokio::select! {
            outcome = import => outcome,
            Ok(error) = stopped => Err(error.into()),
        };
        self.0.lock().remove(&request.snapshot);
        outcome
    }

    pub fn note_layers(&self, snapshot: &SnapshotId, layers: &[LayerId]) {
        if let Some(import) = self.0.lock().get_mut(snapshot) {
            import.layers = layers.to_vec();
        }
    }

    pub fn by_tenant(&self) -> HashMap<Project, Holds> {
        let mut by_tenant = HashMap::<Project, Holds>::new();
        for import in self.0.lock().values() {
            let holds = by_tenant.entry(import.tenant.clone()).or_default();
            holds.layers.extend_from_slice(&import.layers);
        }
        by_tenant
    }

    pub fn stop(&self, request: StopImports) {
        let mut imports = self.0.lock();
        let own = imports
            .values_mut()
            .filter(|it| it.tenant == request.tenant);
        for stop in own.filter_map(|import| import.stop.take()) {
            let _ = stop.send(request.error.clone());
        }
    }
}

/// A build's steps may need far more than the template will, so it gets a good part of the host.
pub fn builder_machine() -> Machine {
    let processors = std::thread::available_parallelism().map_or(1, usize::from);
    let host_mib = crate::memory::host().map_or(0, |host| host.total_mib);
    Machine {
        cpus: processors.min(8) as u32,
        memory_mib: (host_mib / 4).clamp(1024, 16 << 10).next_multiple_of(256),
        disk_mib: 32 << 10,
        nesting: true,
    }
}

pub fn engine_in(builder: aenv_guest::Link) -> aenv_image::Engine {
    aenv_image::Engine::reached_by(move || {
        let builder = builder.clone();
        async move {
            let dialled = builder.dial_socket("/run/docker.sock").await;
            dialled.map_err(std::io::Error::other)
        }
    })
}
