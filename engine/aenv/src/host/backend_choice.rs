//! Which backend a home is served with. It keeps the one that it has had until the settings name another.

use aenv_dsl::Isolation;
use aenv_model::BackendKind;
use aenv_node::{Host, Layout};
use anyhow::{Context, Result, bail, ensure};

use super::{container, firecracker};
use crate::settings::{BackendChoice, Settings};

/// The backend to run, and why.
pub async fn choose_backend(settings: &Settings) -> Result<(BackendKind, String)> {
    let needs_vm = settings.isolation == Some(Isolation::Vm);
    let is_free = settings.backend == BackendChoice::Auto && !needs_vm;
    let kept = if is_free {
        Layout(settings.home.clone()).backend().await
    } else {
        None
    };
    let reason = match (settings.backend, kept) {
        (BackendChoice::Container, _) if needs_vm => {
            bail!("isolation \"vm\" rules out the container backend: drop one of them")
        }
        (BackendChoice::Container, _) => "the settings ask for it".to_owned(),
        (_, Some(BackendKind::Container)) => match firecracker::check(settings).await {
            Ok(_) => {
                "this home has run on it so far; `--backend firecracker` changes that".to_owned()
            }
            Err(why) => format!("Firecracker cannot be used: {why:#}"),
        },
        _ => match firecracker::check(settings).await {
            Ok(description) => return Ok((BackendKind::Firecracker, description)),
            Err(why) if !is_free => {
                return Err(
                    why.context("the settings ask for microVMs, and Firecracker cannot be used")
                );
            }
            Err(why) if kept.is_some() => {
                let advice = "mend that, or give `--backend container`";
                bail!(
                    "this home has run on microVMs so far, and Firecracker cannot be used ({why:#}): {advice}"
                );
            }
            Err(why) => format!("Firecracker cannot be used: {why:#}"),
        },
    };
    container::check(settings)
        .with_context(|| format!("the container backend cannot be used ({reason})"))?;
    Ok((BackendKind::Container, reason))
}

/// A backend cannot adopt another's guests, and would sweep them away.
pub async fn check_no_other_guests(host: &Host, kind: BackendKind) -> Result<()> {
    let Some(other) = Layout(host.home.clone())
        .backend()
        .await
        .filter(|kept| *kept != kind)
    else {
        return Ok(());
    };
    ensure!(
        host.cgroups
            .list()
            .iter()
            .all(|name| host.cgroups.get(name).processes().is_empty()),
        "sandboxes of this home still run on the {other} backend, and the {kind} backend would end them: serve with \
         `--backend {other}` and run `aenv shutdown` first"
    );
    Ok(())
}
