//! Images that BuildKit builds.

use std::sync::Arc;

use aenv_buildkit::{Archive, Build, Daemon, Error, Logins};
use aenv_model::Result;
use aenv_node_api::Progress;
use docker_credential::DockerCredential;

use crate::error::{Context, blocking, internal, invalid};
use crate::oci::{self, Contents, Files, Origin};
use crate::registry::stored_credential;
use crate::{ImagesConfig, LayerStore, RegistryConfig};

pub async fn build(
    build: Build,
    config: &ImagesConfig,
    store: &LayerStore,
    progress: &Progress,
) -> Result<Contents> {
    let output = store.staging_file()?.into_temp_path();
    let built = async {
        let daemon = Daemon::find(
            config.buildkit_host.as_deref(),
            config.docker_host.as_deref(),
        )?;
        build.run(&daemon, &output, progress.clone()).await
    };
    let archive = match built.await {
        Ok(archive) => archive,
        Err(Error::Build(message)) => return Err(invalid(message)),
        Err(Error::Daemon(message)) => return Err(internal(message)),
        Err(Error::Io(error)) => return Err(error).context("cannot store the image"),
    };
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
