//! Whether a guest really boots on this host.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::jail::{self, Content, Jail, Plan, file};
use crate::{Kernel, Programs, console, initramfs, machine};

const DEADLINE: Duration = Duration::from_secs(60);
/// What envd prints when it has no arguments, before it ends and the guest with it.
const SIGN_OF_LIFE: &str = "usage: envd";

/// Boots a jailed guest that has no devices, as far as its first program.
pub async fn boot_a_guest(programs: &Programs, kernel: &Kernel, envd: &[u8]) -> Result<()> {
    let mount_point = tempfile::tempdir().context("cannot make a temporary folder")?;
    let config = machine::bare_config(1, machine::LEAST_MEMORY_MIB, "");
    let jail = Jail::start(Plan {
        id: "probe".into(),
        user: jail::new_user(),
        programs: Arc::new(programs.clone()),
        mount_point: mount_point.path().to_owned(),
        room_bytes: 0,
        files: vec![
            (file::KERNEL, Content::ReadOnly(kernel.path.clone())),
            (
                file::INITRAMFS,
                Content::Bytes(initramfs::build(kernel, envd, false)?),
            ),
            (file::CONFIG, Content::Bytes(config.to_string().into())),
        ],
        netns: None,
        cgroup: None,
    })
    .await?;
    let ended = tokio::time::timeout(DEADLINE, jail.process.exited()).await;
    jail.process.kill().await?;
    let printed = jail.printed();
    match (ended, console::likely_cause(&printed)) {
        _ if printed.contains(SIGN_OF_LIFE) => Ok(()),
        (Err(_), _) => bail!("a guest did not boot within {} s", DEADLINE.as_secs()),
        (Ok(_), Some(words)) => bail!("a guest did not boot: {words}"),
        (Ok(how), None) => bail!("a guest did not boot: Firecracker {how}"),
    }
}
