//! Docker and gVisor, on the same files as the subject. Neither is given a network, which only spares them work.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use tokio::process::Command;
use tokio_util::io::StreamReader;

use crate::subject::Subject;
use crate::templates::Template;
use crate::timing::{COMMAND, Sample, run, time, time_call};

const IS_SERVING: &str = "until (: </dev/tcp/127.0.0.1/8080); do sleep 0.1; done";

/// Its standard error goes to a file, since a detached sandbox would hold a pipe open.
async fn finish(command: &mut Command) -> Result<()> {
    let program = command
        .as_std()
        .get_program()
        .to_string_lossy()
        .into_owned();
    let errors = tempfile::NamedTempFile::new()?;
    let status = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(errors.reopen()?)
        .status()
        .await;
    let status = status.with_context(|| format!("cannot run {program}"))?;
    ensure!(
        status.success(),
        "{program}: {}",
        std::fs::read_to_string(errors)?.trim()
    );
    Ok(())
}

/// A folder whose `root.tar` holds the subject's files.
pub struct Files(PathBuf);

impl Files {
    pub async fn export(subject: &Subject<'_>, home: &Path) -> Result<Self> {
        let folder = home.join("peers");
        std::fs::create_dir_all(folder.join("rootfs"))?;
        let sandbox = subject.start_one(Template::SMALL).await?.client;
        run(
            &sandbox,
            &[
                "tar",
                "-C",
                "/",
                "--one-file-system",
                "--exclude=./tmp/*",
                "-cf",
                "/tmp/root.tar",
                ".",
            ],
        )
        .await?;
        let tar = sandbox
            .read_file("/tmp/root.tar", None)
            .await?
            .into_data_stream()
            .map_err(std::io::Error::other);
        tokio::io::copy(
            &mut StreamReader::new(tar),
            &mut tokio::fs::File::create(folder.join("root.tar")).await?,
        )
        .await?;
        subject.delete_all().await.map(|()| Self(folder))
    }
}

pub struct Docker {
    image: String,
}

impl Docker {
    pub async fn import(files: &Files) -> Result<Self> {
        let image = format!("aenv-bench-{}", std::process::id());
        finish(
            Command::new("docker")
                .arg("import")
                .arg(files.0.join("root.tar"))
                .arg(&image),
        )
        .await?;
        Ok(Self { image })
    }

    /// It runs only the command, and so has less to do than a start, which brings the Python server too.
    pub async fn run(&self) -> Result<Sample> {
        let run = async {
            finish(
                Command::new("docker")
                    .args(["run", "--network=none", "--name", &self.image, &self.image])
                    .args(COMMAND),
            )
            .await
        };
        let sample = time_call(run).await?;
        finish(Command::new("docker").args(["rm", &self.image]))
            .await
            .map(|()| sample)
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        for verb in ["rm", "rmi"] {
            let _ = std::process::Command::new("docker")
                .args([verb, "--force", &self.image])
                .output();
        }
    }
}

pub struct Gvisor(PathBuf);

impl Gvisor {
    pub async fn checkpoint(files: &Files) -> Result<Self> {
        let gvisor = Self(files.0.clone());
        finish(gvisor.runsc().arg("--version")).await?;
        finish(
            Command::new("tar")
                .args(["-xf", "root.tar", "-C", "rootfs"])
                .current_dir(&files.0),
        )
        .await?;
        let process = json!({"args": ["python3", "/srv/serve.py", "8"], "env": ["PATH=/usr/bin"], "cwd": "/", "user": {"uid": 0, "gid": 0}});
        let config = json!({"ociVersion": "1.0.0", "process": process, "root": {"path": "rootfs"}});
        std::fs::write(files.0.join("config.json"), config.to_string())?;
        finish(gvisor.runsc().args(["run", "--detach", "parent"])).await?;
        finish(
            gvisor
                .runsc()
                .args(["exec", "parent", "timeout", "60", "bash", "-c", IS_SERVING]),
        )
        .await?;
        finish(gvisor.runsc().args([
            "checkpoint",
            "--compression=none",
            "--image-path=image",
            "parent",
        ]))
        .await?;
        Ok(gvisor)
    }

    pub async fn restore(&self, count: u32) -> Result<Sample> {
        let restore = async |index| {
            // runsc refuses a name that begins another.
            let name = format!("child-{index:04}");
            finish(
                self.runsc()
                    .args(["restore", "--detach", "--image-path=image", &name]),
            )
            .await
            .map(|()| name)
        };
        let restores = stream::iter(0..count)
            .map(restore)
            .buffer_unordered(aenv_node::parallelism())
            .try_collect();
        let (sample, _) = time(restores, async |name: &String| {
            finish(self.runsc().args(["exec", name]).args(COMMAND)).await
        })
        .await?;
        self.delete_all();
        Ok(sample)
    }

    fn runsc(&self) -> Command {
        let mut command = Command::new("runsc");
        command.args([
            "--network=none",
            "--ignore-cgroups",
            "--overlay2=root:memory",
            "--root",
        ]);
        command.arg(self.0.join("state")).current_dir(&self.0);
        command
    }

    fn delete_all(&self) {
        let Ok(listed) = self.runsc().into_std().args(["list", "--quiet"]).output() else {
            return;
        };
        for name in String::from_utf8_lossy(&listed.stdout).lines() {
            let _ = self
                .runsc()
                .into_std()
                .args(["delete", "--force", name])
                .output();
        }
    }
}

impl Drop for Gvisor {
    fn drop(&mut self) {
        self.delete_all();
    }
}
