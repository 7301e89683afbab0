//! What any client must be able to do.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use aenv_node_api::VolumeId;

use crate::fixture::{Client, Fixture};

pub fn everyday_tools_work_on_a_mount(client: Client) {
    let nfs = Fixture::new(client);
    let printed = nfs.shell(
        1000,
        "mkdir -p a/b && echo hello > a/b/f && echo again >> a/b/f && ln a/b/f hard && ln -s a/b/f soft && mv a c
         readlink soft; cat hard; chmod 750 hard; truncate -s 3 hard; touch -d @1000000000 hard
         stat -c '%h %a %s %Y %u:%g' c/b/f; touch -h -d @7 soft; stat -c %Y soft; mkfifo pipe; stat -c %F pipe
         printf '#!/bin/sh\\necho ran' > run; chmod +x run; ./run; (set -C; echo > once; echo > once) 2>&- || echo refused
         rmdir c; rm -r c soft pipe run; ls -a; stat -f -c %l .",
    );
    let expected = "a/b/f\nhello\nagain\n2 750 3 1000000000 1000:1000\n7\nfifo\nran\nrefused\n\
                    rmdir: failed to remove 'c': Directory not empty\n.\n..\nhard\nonce\n255\n";
    assert_eq!(printed, expected);
    let once = nfs.host.join("once").metadata().unwrap();
    assert_eq!((once.uid(), once.mode()), (1000, 0o100644));

    let large: Vec<u8> = (1..=251).collect::<Vec<u8>>().repeat(20_000);
    fs::write(nfs.guests[0].join("up"), &large).unwrap();
    fs::copy(nfs.host.join("up"), nfs.host.join("down")).unwrap();
    assert!(fs::read(nfs.guests[0].join("down")).unwrap() == large);

    let names: Vec<_> = (0..1500).map(|number| format!("{number:060}")).collect();
    fs::create_dir(nfs.host.join("many")).unwrap();
    names
        .iter()
        .for_each(|name| fs::write(nfs.host.join("many").join(name), "").unwrap());
    assert!(nfs.shell(0, "ls many").lines().eq(&names));
}

pub fn users_have_their_own_rights_and_no_guest_makes_a_device(client: Client) {
    let nfs = Fixture::new(client);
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
    let refused = nfs.mount(0, &VolumeId::random()).err().unwrap();
    assert_eq!(refused.kind(), std::io::ErrorKind::PermissionDenied);
}

pub fn an_open_file_outlives_a_rename_a_restart_and_a_change_of_sandbox(client: Client) {
    let mut nfs = Fixture::new(client);
    let file = File::create(nfs.guests[0].join("log")).unwrap();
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

    assert!(!nfs.guests[0].join("new").exists());
    for text in ["made on the host", "and replaced there"] {
        fs::write(nfs.host.join("draft"), text).unwrap();
        fs::rename(nfs.host.join("draft"), nfs.host.join("new")).unwrap();
        assert_eq!(fs::read_to_string(nfs.guests[0].join("new")).unwrap(), text);
    }
}
