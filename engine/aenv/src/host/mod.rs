//! The verbs that work on this host itself, and not through the API.

mod backend_choice;
mod bench;
mod container;
mod doctor;
mod firecracker;
mod roles;
mod serve;
mod service;
mod setup;
mod trial;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use aenv_dsl::Isolation;
use aenv_image::{ImagesConfig, ObjectStoreConfig, RegistryConfig};
use aenv_programs::find as find_program;
use anyhow::{Result, ensure};
use nix::sys::stat::{Mode, umask};

use self::backend_choice::choose_backend;
pub use self::bench::Bench;
pub use self::doctor::Doctor;
pub use self::serve::{Serve, start_logging};
pub use self::setup::Setup;
use crate::settings::Settings;

const INTERNAL: &str = "internal";

/// The command for one of the server's helper processes. It names this very program, even after an upgrade has
/// replaced its file.
fn helper(name: &str) -> Vec<OsString> {
    ["/proc/self/exe", INTERNAL, name]
        .map(OsString::from)
        .into()
}

/// Runs a helper, if that is what this process is for. It comes before any thread is started.
pub fn run_helper() -> Option<ExitCode> {
    let mut args = std::env::args_os().skip(1);
    args.next().filter(|verb| verb == INTERNAL)?;
    let main = match args.next()?.to_str()? {
        "block" => aenv_block::block_server_main,
        "container" => aenv_container::container_init_main,
        "convert" => aenv_image::convert_main,
        _ => return None,
    };
    let _ = nix::sys::prctl::set_name(c"aenv");
    Some(main(args.collect()))
}

fn images_config(settings: &Settings) -> ImagesConfig {
    let settings = settings.clone();
    // These have read Docker's own variables.
    let defaults = ImagesConfig::new(helper("convert"));
    ImagesConfig {
        cache_dir: settings.cache_dir,
        cache_bytes: settings.cache_bytes,
        debian_mirror: settings.debian_mirror,
        buildkit_host: settings.buildkit_host,
        docker_host: settings.docker_host,
        registry: RegistryConfig {
            mirrors: settings.registry_mirrors,
            plain_http: settings.plain_http,
            ca_files: Vec::from_iter(settings.registry_ca),
            docker_config: settings.docker_config.or(defaults.registry.docker_config),
            timeout: settings.registry_timeout,
            ..defaults.registry
        },
        overlaybd_registries: settings.overlaybd_registries,
        object_store: settings.object_store.map(|url| ObjectStoreConfig {
            url,
            endpoint: settings.s3_endpoint,
        }),
        ..defaults
    }
}

fn control_config(settings: &Settings, home: PathBuf) -> aenv_control::Config {
    aenv_control::Config {
        home,
        require_vm: settings.isolation == Some(Isolation::Vm),
        api_key: settings.api_key.clone(),
        open_ranges: settings.open_ranges.clone(),
        built_in: aenv_graph::built_in_names(),
    }
}

/// Guests must get through the cgroups and folders that are made for them. What is secret has a mode of its own.
fn act_as_root(verb: &str) -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "`aenv {verb}` needs root: run it with sudo"
    );
    umask(Mode::from_bits_truncate(0o022));
    Ok(())
}
