//! The NFS server against Linux's own client, over loopback in namespaces of the test's own.

use std::ffi::CString;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_node_api::{SandboxId, VolumeId};
use aenv_volume::{NFS_PORT, Nfs, nfs_mount};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tokio::runtime::Runtime;

struct Fixture {
    home: tempfile::TempDir,
    volume: VolumeId,
    /// The volume as the host has it, and as the guest does.
    host: PathBuf,
    guest: PathBuf,
    server: Option<Runtime>,
}

impl Fixture {
    fn new() -> Self {
        // SAFETY: the table of descriptors is not among what is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWNET) }
            .expect("this test needs root");
        assert!(
            has_nfs_client(),
            "this test needs a kernel with an NFSv3 client"
        );
        mount_change(
            "/",
            MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
        )
        .unwrap();
        assert!(
            Command::new("ip")
                .args(["link", "set", "lo", "up"])
                .status()
                .unwrap()
                .success()
        );

        let home = tempfile::tempdir().unwrap();
        let host = home.path().join("host");
        let guest = home.path().join("guest");
        for (dir, mode) in [(&*host, 0o777), (&guest, 0o755), (home.path(), 0o711)] {
            fs::create_dir_all(dir).unwrap();
            fs::set_permissions(dir, fs::Permissions::from_mode(mode)).unwrap();
        }
        let mut fixture = Self {
            home,
            volume: VolumeId::random(),
            host,
            guest,
            server: None,
        };
        fixture.start_server();
        fixture.mount(&fixture.volume).unwrap();
        fixture
    }

    /// A new server, to which the caller is a new sandbox, as it is after a fork.
    fn start_server(&mut self) {
        self.server = None;
        let nfs = Nfs::open(&self.home.path().join("key")).unwrap();
        let sandbox = SandboxId::random();
        nfs.export(&sandbox, &[(self.volume.clone(), self.host.clone())])
            .unwrap();
        let server = Runtime::new().unwrap();
        let listener = server
            .block_on(tokio::net::TcpListener::bind((
                Ipv4Addr::LOCALHOST,
                NFS_PORT,
            )))
            .unwrap();
        server.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let nfs = nfs.clone();
                let sandbox = sandbox.clone();
                tokio::spawn(async move { nfs.serve(stream, sandbox).await });
            }
        });
        self.server = Some(server);
    }

    fn mount(&self, volume: &VolumeId) -> rustix::io::Result<()> {
        let wanted = nfs_mount(Ipv4Addr::LOCALHOST, volume, self.guest.to_str().unwrap());
        // A hard mount would hang a failing test for ever.
        let options = CString::new(wanted.options.replace("hard", "soft")).unwrap();
        mount(
            wanted.source,
            wanted.path,
            "nfs",
            MountFlags::empty(),
            options.as_c_str(),
        )
    }

    /// Runs a script in the mount as a user, and gives all that it printed.
    fn shell(&self, uid: u32, script: &str) -> String {
        let mut command = Command::new("sh");
        command
            .args(["-c", &format!("exec 2>&1; umask 022; {script}")])
            .env("LC_ALL", "C");
        String::from_utf8(
            command
                .current_dir(&self.guest)
                .uid(uid)
                .gid(uid)
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = unmount(&self.guest, UnmountFlags::DETACH);
    }
}

fn has_nfs_client() -> bool {
    let is_loaded = || Path::new("/sys/module/nfsv3").exists();
    is_loaded()
        || Command::new("modprobe")
            .arg("nfsv3")
            .output()
            .is_ok_and(|output| output.status.success())
}

#[test]
#[ignore = "needs root and a kernel with an NFSv3 client"]
fn everyday_tools_work_on_a_mount() {
    let nfs = Fixture::new();
    let printed = nfs.shell(
        1000,
        "mkdir -p a/b && echo hello > a/b/f && echo again >> a/b/f && ln a/b/f hard && ln -s a/b/f soft && mv a c
         readlink soft; cat hard; chmod 750 hard; truncate -s 3 hard; touch -d @1000000000 hard
         stat -c '%h %a %s %Y %u:%g' c/b/f; touch -h -d @7 soft; stat -c %Y soft; mkfifo pipe; stat -c %F pipe
         printf '#!/bin/sh\\necho ran' > run; chmod +x run; ./run; (set -C; echo > once; echo > once) 2>&- || echo refused
         rmdir c; rm -r c soft pipe run; ls -a; stat -f -c '%T %l' .",
    );
    let expected = "a/b/f\nhello\nagain\n2 750 3 1000000000 1000:1000\n7\nfifo\nran\nrefused\n\
                    rmdir: failed to remove 'c': Directory not empty\n.\n..\nhard\nonce\nnfs 255\n";
    assert_eq!(printed, expected);
    let once = nfs.host.join("once").metadata().unwrap();
    assert_eq!((once.uid(), once.mode()), (1000, 0o100644));

    let large: Vec<u8> = (1..=251).collect::<Vec<u8>>().repeat(20_000);
    fs::write(nfs.guest.join("up"), &large).unwrap();
    fs::copy(nfs.host.join("up"), nfs.host.join("down")).unwrap();
    assert!(fs::read(nfs.guest.join("down")).unwrap() == large);

    let names: Vec<_> = (0..1500).map(|number| format!("{number:060}")).collect();
    fs::create_dir(nfs.host.join("many")).unwrap();
    names
        .iter()
        .for_each(|name| fs::write(nfs.host.join("many").join(name), "").unwrap());
    assert!(nfs.shell(0, "ls many").lines().eq(&names));
}

#[test]
#[ignore = "needs root and a kernel with an NFSv3 client"]
fn users_have_their_own_rights_and_no_guest_makes_a_device() {
    let nfs = Fixture::new();
    let setup = "mkdir closed; mkdir -m 2777 team; chgrp 50 team; echo s > secret; chmod 600 secret
                 echo x > open; chmod 4777 open; mknod null c 1 3";
    assert_eq!(
        nfs.shell(0, setup),
        "mknod: null: Operation not permitted\n"
    );
    for denied in [
        "cat secret",
        "echo > secret",
        "touch closed/f",
        "chmod 666 secret",
        "chown 1000 secret",
    ] {
        let printed = nfs.shell(1000, denied);
        assert!(
            printed.contains("Permission denied") || printed.contains("not permitted"),
            "{denied}: {printed}"
        );
    }
    let allowed =
        "mkdir team/d; stat -c '%a %u:%g' team/d; echo y > open; umask 777; echo z > sealed";
    assert_eq!(nfs.shell(1000, allowed), "2755 1000:50\n");
    assert_eq!(nfs.host.join("open").metadata().unwrap().mode(), 0o100777);
    assert_eq!(fs::read_to_string(nfs.host.join("sealed")).unwrap(), "z\n");
    assert_eq!(
        nfs.mount(&VolumeId::random()),
        Err(rustix::io::Errno::ACCESS)
    );
}

#[test]
#[ignore = "needs root and a kernel with an NFSv3 client"]
fn an_open_file_outlives_a_rename_a_restart_and_a_change_of_sandbox() {
    let mut nfs = Fixture::new();
    let file = File::create(nfs.guest.join("log")).unwrap();
    file.write_all_at(b"before ", 0)
        .and_then(|()| file.sync_all())
        .unwrap();
    fs::rename(nfs.host.join("log"), nfs.host.join("moved")).unwrap();
    nfs.start_server();
    file.write_all_at(b"after", 7)
        .and_then(|()| file.sync_all())
        .unwrap();
    assert_eq!(
        fs::read_to_string(nfs.host.join("moved")).unwrap(),
        "before after"
    );

    assert!(!nfs.guest.join("new").exists());
    for text in ["made on the host", "and replaced there"] {
        fs::write(nfs.host.join("draft"), text).unwrap();
        fs::rename(nfs.host.join("draft"), nfs.host.join("new")).unwrap();
        assert_eq!(fs::read_to_string(nfs.guest.join("new")).unwrap(), text);
    }
}
