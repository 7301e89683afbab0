//! A home with a real block server, in a mount namespace of the test's own.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use aenv_block::{Attached, BlockClient, BlockConfig, DiskKind, DiskSpec, Transport};
use aenv_image::{LayerId, LayerStore};
use aenv_overlaybd::layer_from_sparse_file;
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

pub const MIB: u64 = 1 << 20;
pub const SIZE: u64 = 64 * MIB;
pub const DRIVE: DiskKind = DiskKind::Drive { quota: None };

pub struct Home {
    pub client: BlockClient,
    pub config: BlockConfig,
    pub store: LayerStore,
    pub dir: TempDir,
}

impl Home {
    pub fn new(transport: Transport) -> Self {
        match transport {
            Transport::Ublk => aenv_block::check_ublk().unwrap(),
            Transport::Fuse => drop(File::open("/dev/fuse").expect("this test needs /dev/fuse")),
        }
        // SAFETY: only the mount namespace is unshared, not the table of descriptors.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("this test needs root");
        mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )
        .unwrap();

        let dir = tempfile::tempdir().unwrap();
        let store = LayerStore::new(dir.path().join("layers")).unwrap();
        let config = BlockConfig {
            // Longer than a socket's address can be.
            dir: dir.path().join("block".repeat(24)),
            store: store.directory().into(),
            helper: vec![env!("CARGO_BIN_EXE_block-server-for-tests").into()],
            transport: Some(transport),
        };
        Self {
            client: BlockClient::new(config.clone()),
            config,
            store,
            dir,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// A layer with these pieces of text at these offsets.
    pub fn layer(&self, pieces: &[(u64, &str)]) -> LayerId {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE / 2).unwrap();
        pieces
            .iter()
            .for_each(|(offset, text)| file.write_all_at(text.as_bytes(), *offset).unwrap());
        self.layer_from(&file)
    }

    pub fn layer_from(&self, file: &File) -> LayerId {
        let staged = self.store.staging_path();
        layer_from_sparse_file(file, File::create(&staged).unwrap()).unwrap();
        self.store.adopt(&staged).unwrap()
    }

    pub async fn attach(&self, name: &str, layers: &[LayerId], kind: DiskKind) -> Attached {
        self.client.attach(spec(name, layers, kind)).await.unwrap()
    }

    pub async fn kill_server(&self) {
        let pid = self.client.info().await.unwrap().pid;
        kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL).unwrap();
        eventually("the server is gone", || {
            !Path::new(&format!("/proc/{pid}")).exists()
        })
        .await;
    }

    pub async fn kill_keeper_and_server(&self) {
        let pid = self.client.info().await.unwrap().pid;
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
        let keeper = status
            .lines()
            .find_map(|line| line.strip_prefix("PPid:\t")?.parse().ok())
            .unwrap();
        for pid in [keeper, pid as i32] {
            kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
            eventually("the process is gone", || {
                !Path::new(&format!("/proc/{pid}/task")).exists()
            })
            .await;
        }
    }

    /// Shuts the server down, and checks that nothing of it is left.
    pub async fn finish(self) {
        let pid = self.client.info().await.unwrap().pid;
        self.client.shutdown().await.unwrap();
        eventually("the server is gone", || {
            !Path::new(&format!("/proc/{pid}")).exists()
        })
        .await;
        let home = self.dir.path().to_str().unwrap();
        assert!(
            !fs::read_to_string("/proc/thread-self/mounts")
                .unwrap()
                .contains(home)
        );
        for folder in ["uppers", "devices"] {
            assert_eq!(
                fs::read_dir(self.config.dir.join(folder)).unwrap().count(),
                0,
                "{folder}"
            );
        }
    }
}

impl Drop for Home {
    /// A failed test leaves nothing behind either.
    fn drop(&mut self) {
        let client = BlockClient::new(self.config.clone());
        let shutdown = move || {
            tokio::runtime::Runtime::new()
                .unwrap()
                .block_on(client.shutdown())
        };
        let _ = std::thread::spawn(shutdown).join();
    }
}

pub fn spec(name: &str, layers: &[LayerId], kind: DiskKind) -> DiskSpec {
    DiskSpec {
        name: name.into(),
        layers: layers.to_vec(),
        size: SIZE,
        kind,
    }
}

pub fn open_rw(disk: &Attached) -> File {
    File::options()
        .read(true)
        .write(true)
        .open(&disk.path)
        .unwrap()
}

/// The text at `offset`, up to the first zero byte.
pub fn text_at(path: &Path, offset: u64) -> String {
    let mut bytes = [0; 64];
    File::open(path)
        .unwrap()
        .read_exact_at(&mut bytes, offset)
        .unwrap();
    String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap()).into()
}

pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "never true: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
