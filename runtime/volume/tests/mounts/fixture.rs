//! A server and two guests' mounts, over loopback in namespaces of the test's own.

use std::ffi::CString;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, io};

use aenv_node_api::{SandboxId, VolumeId};
use aenv_volume::{NFS_PORT, Nfs, nfs_mount};
use aenv_volume_client::Mount;
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    Own,
    Kernel,
}

pub struct Fixture {
    client: Client,
    volume: VolumeId,
    /// The volume as the host has it, and as each guest does.
    pub host: PathBuf,
    pub guests: [PathBuf; 2],
    pub mounts: Vec<Mount>,
    server: Option<Runtime>,
    home: tempfile::TempDir,
}

/// The server tells the guests apart by the address that each calls.
fn address_for(guest: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 0, 0, guest as u8 + 1)
}

impl Fixture {
    pub fn new(client: Client) -> Self {
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET) }
            .expect("this test needs root");
        let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        mount_change("/", private).unwrap();
        let up = Command::new("ip")
            .args(["link", "set", "lo", "up"])
            .status();
        assert!(up.unwrap().success());

        let home = tempfile::tempdir().unwrap();
        let host = home.path().join("host");
        let guests = ["first", "second"].map(|name| home.path().join(name));
        guests.iter().for_each(|it| fs::create_dir(it).unwrap());
        for (dir, mode) in [(&*host, 0o777), (home.path(), 0o711)] {
            fs::create_dir_all(dir).unwrap();
            fs::set_permissions(dir, fs::Permissions::from_mode(mode)).unwrap();
        }
        let mut fixture = Self {
            client,
            volume: VolumeId::random(),
            host,
            guests,
            mounts: Vec::new(),
            server: None,
            home,
        };
        fixture.start_server();
        for guest in [0, 1] {
            let mount = fixture.mount(guest, &fixture.volume).unwrap();
            fixture.mounts.extend(mount);
        }
        fixture
    }

    pub fn stop_server(&mut self) {
        self.server = None;
    }

    /// A new server, to which the callers are new sandboxes, as they are after a fork.
    pub fn start_server(&mut self) {
        self.start_server_expecting(&[]);
    }

    /// It waits for these guests' locks before it gives others.
    pub fn start_server_expecting(&mut self, expected: &[usize]) {
        self.stop_server();
        let nfs = Nfs::open(&self.home.path().join("key")).unwrap();
        let sandboxes = [SandboxId::random(), SandboxId::random()];
        for guest in expected {
            nfs.expect_locks(&sandboxes[*guest], &self.host);
        }
        let server = Runtime::new().unwrap();
        for (guest, sandbox) in sandboxes.into_iter().enumerate() {
            let volumes = [(self.volume.clone(), self.host.clone())];
            nfs.export(&sandbox, &volumes).unwrap();
            let listener = server.block_on(TcpListener::bind((address_for(guest), NFS_PORT)));
            let listener = listener.unwrap();
            let nfs = nfs.clone();
            server.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    let nfs = nfs.clone();
                    let sandbox = sandbox.clone();
                    tokio::spawn(async move { nfs.serve(stream, sandbox).await });
                }
            });
        }
        self.server = Some(server);
    }

    pub fn mount(&self, guest: usize, volume: &VolumeId) -> io::Result<Option<Mount>> {
        let path = &self.guests[guest];
        if self.client == Client::Own {
            let server = (address_for(guest), NFS_PORT).into();
            return Mount::new(server, &format!("/{volume}"), path).map(Some);
        }
        let wanted = nfs_mount(address_for(guest), volume, path.to_str().unwrap());
        // A hard mount would hang a failing test for ever.
        let options = CString::new(wanted.options.replace("hard", "soft")).unwrap();
        mount(
            wanted.source,
            wanted.path,
            "nfs",
            MountFlags::empty(),
            &*options,
        )?;
        Ok(None)
    }

    /// A script that runs in a guest's mount, and prints its errors too.
    pub fn script(&self, guest: usize, script: &str) -> Command {
        let mut command = Command::new("sh");
        let script = format!("exec 2>&1; cd \"$0\"; umask 022; {script}");
        command.args(["-c", &script]).arg(&self.guests[guest]);
        command.env("LC_ALL", "C");
        command
    }

    pub fn shell(&self, uid: u32, script: &str) -> String {
        printed(self.script(0, script).uid(uid).gid(uid))
    }
}

pub fn printed(command: &mut Command) -> String {
    String::from_utf8(command.output().unwrap().stdout).unwrap()
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.mounts.clear();
        for guest in &self.guests {
            let _ = unmount(guest, UnmountFlags::DETACH);
        }
    }
}
