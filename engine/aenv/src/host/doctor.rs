//! `doctor`: what works on this host, and why not.

use std::path::Path;
use std::process::ExitCode;

use aenv_backend::Cgroups;
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Serialize;

use super::{act_as_root, choose_backend, container, find_program, firecracker, trial};
use crate::output::{self, out};
use crate::settings::Settings;

#[derive(Args, Default)]
pub struct Doctor {
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    /// Absent if no sandbox can start.
    backend: Option<String>,
    reason: String,
    checks: Vec<Check>,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    ok: bool,
    /// Whether no backend works without it.
    required: bool,
    detail: String,
}

impl Check {
    fn new(name: &'static str, required: bool, outcome: Result<String>) -> Self {
        Self {
            name,
            required,
            ok: outcome.is_ok(),
            detail: outcome.unwrap_or_else(|why| format!("{why:#}")),
        }
    }
}

impl Doctor {
    pub async fn run(self, settings: &Settings) -> Result<ExitCode> {
        act_as_root("doctor")?;
        let ublk = aenv_block::check_ublk()
            .map(|()| ublk_detail())
            .map_err(|why| anyhow::anyhow!("{why}"));
        let network = aenv_net::check()
            .await
            .map(|()| "namespaces, veth and nftables work".to_owned());
        let mut checks = vec![
            Check::new("cgroups", true, cgroups()),
            Check::new("network", true, network.map_err(Into::into)),
            Check::new("ublk", false, ublk.context("FUSE serves layers instead")),
            Check::new("fuse", true, fuse()),
            Check::new("debian", false, bootstrapper()),
            Check::new(
                "firecracker",
                false,
                firecracker::check(settings)
                    .await
                    .map(firecracker::with_advice),
            ),
            Check::new("container", false, container::check(settings)),
        ];
        let mut chosen = match first_lack(&checks) {
            Some(lack) => Err(lack),
            None => choose_backend(settings).await,
        };
        if let Ok((backend, _)) = chosen {
            checks.push(Check::new(
                "trial",
                true,
                trial::run(settings, backend).await,
            ));
            chosen = first_lack(&checks).map_or(chosen, Err);
        }
        let report = match chosen {
            Ok((backend, reason)) => Report {
                backend: Some(backend.to_string()),
                reason,
                checks,
            },
            Err(why) => Report {
                backend: None,
                reason: format!("{why:#}"),
                checks,
            },
        };
        if self.json {
            output::json(&report)?;
        } else {
            for Check {
                name, ok, detail, ..
            } in &report.checks
            {
                out!(
                    "{:3}  {name:11}  {}",
                    if *ok { "yes" } else { "no" },
                    output::plain(detail)
                );
            }
            match &report.backend {
                Some(backend) => out!(
                    "\nSandboxes run on the {backend} backend. {}",
                    sentence(&report.reason)
                ),
                None => out!("\nNo sandbox can run here. {}", sentence(&report.reason)),
            }
        }
        Ok(output::exit_code(report.backend.is_some()))
    }
}

fn first_lack(checks: &[Check]) -> Option<anyhow::Error> {
    let check = checks.iter().find(|check| check.required && !check.ok)?;
    Some(anyhow::anyhow!("{}: {}", check.name, check.detail))
}

fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters
        .next()
        .into_iter()
        .flat_map(char::to_uppercase)
        .chain(letters)
        .chain(['.'])
        .collect()
}

fn cgroups() -> Result<String> {
    if Cgroups::host_is_unified() {
        let controllers = std::fs::read_to_string("/sys/fs/cgroup/cgroup.controllers")?;
        for needed in ["cpu", "memory", "pids"] {
            ensure!(
                controllers.split_whitespace().any(|it| it == needed),
                "the {needed} controller is not available"
            );
        }
        return Ok("version 2".into());
    }
    for needed in ["cpu", "memory", "pids", "freezer"] {
        ensure!(
            Path::new("/sys/fs/cgroup").join(needed).exists(),
            "the {needed} controller is not mounted"
        );
    }
    Ok("version 1".into())
}

fn ublk_detail() -> String {
    firecracker::ublk_limit().map_or("available".into(), |limit| {
        format!("available, with ublks_max at {limit}")
    })
}

fn fuse() -> Result<String> {
    for (device, module) in [("/dev/fuse", "fuse"), ("/dev/loop-control", "loop")] {
        ensure!(
            Path::new(device).exists(),
            "{device} is missing: run `modprobe {module}`"
        );
    }
    Ok("available, with loop devices".into())
}

fn bootstrapper() -> Result<String> {
    let advice = match find_program("apt-get") {
        Some(_) => "run `aenv setup`",
        None => "this host has no apt, so use images",
    };
    let program = find_program("mmdebstrap")
        .with_context(|| format!("`from debian=` needs mmdebstrap: {advice}"))?;
    Ok(program.display().to_string())
}
