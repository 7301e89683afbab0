//! Images that BuildKit builds.

use std::sync::Arc;

use aenv_buildkit::{Archive, Build, Daemon, Engine, Error, Logins};
use aenv_model::Result;
use aenv_node_api::Progress;
use docker_credential::DockerCredential;

use crate::error::{blocking, internal, invalid};
use crate::oci::{self, Blob, Contents, Files, Origin};
use crate::registry::stored_credential;
use crate::{ImagesConfig, LayerStore, RegistryConfig};

pub fn host_daemon(config: &ImagesConfig) -> Result<Daemon> {
    let buildkit = config.buildkit_host.as_deref();
    Daemon::on_host(buildkit, config.docker_host.as_deref()).map_err(explain)
}

fn explain(error: Error) -> aenv_model::Error {
    match error {
        Error::Build(message) => invalid(message),
        Error::Daemon(message) => internal(message),
        Error::Io(error) => aenv_model::Error::from(error).during("cannot store the image"),
    }
}

pub async fn load(
    image: Contents,
    tag: &str,
    engine: &Engine,
    store: &LayerStore,
    progress: &Progress,
) -> Result<()> {
    let mut layers = Vec::new();
    for (_, blob) in image.layers {
        if !matches!(blob, Blob::Empty) {
            layers.push(blob.fetch(store.clone(), progress.clone()).await?.file);
        }
    }
    engine
        .load(tag, image.configuration, layers)
        .await
        .map_err(explain)
}

pub async fn build(
    build: Build,
    daemon: &Daemon,
    store: &LayerStore,
    progress: &Progress,
) -> Result<Contents> {
    let output = store.staging_file()?.into_temp_path();
    let built = build.run(daemon, &output, progress.clone()).await;
    let archive = built.map_err(explain)?;
    let files = Arc::new(blocking(move || Files::temporary(output)).await?);
    match archive {
        Archive::Docker => oci::docker_archive_contents(files).await,
        Archive::Oci => {
            let root = oci::resolve_in_layout(&files, None).await?;
            Origin::Layout(files).contents(root).await
        }
    }
}

/// Docker's stored credentials. A broken helper must not stand in the way of a public image, so it is only reported.
pub fn logins(config: &RegistryConfig, progress: &Progress) -> Logins {
    let file = config.docker_config.clone();
    let deadline = config.timeout;
    let progress = progress.clone();
    Arc::new(move |host| {
        let file = file.clone();
        let progress = progress.clone();
        Box::pin(async move {
            let registry = if host == "registry-1.docker.io" {
                "docker.io"
            } else {
                &host
            };
            let found = stored_credential(file?, registry, deadline).await;
            Some(
                match found
                    .inspect_err(|error| _ = progress.send(error.to_string()))
                    .ok()??
                {
                    DockerCredential::UsernamePassword(user, password) => (user, password),
                    DockerCredential::IdentityToken(token) => (String::new(), token),
                },
            )
        })
    })
}
