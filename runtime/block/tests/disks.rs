//! The real server against the real kernel. Most tests run once for each transport.

mod common;

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use aenv_block::{BlockClient, BlockConfig, DiskKind, DiskSpec, Error, Transport};
use aenv_image::LayerId;
use common::{DRIVE, Home, MIB, SIZE, eventually, open_rw, run, spec, text_at};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, unmount};

macro_rules! tests_on {
    ($module:ident, $transport:expr, $needs:literal, [$($test:ident),* $(,)?]) => {
        mod $module {
            $(#[tokio::test]
            #[ignore = $needs]
            async fn $test() {
                let home = super::Home::new($transport);
                super::$test(&home).await;
                home.finish().await;
            })*
        }
    };
}

macro_rules! tests {
    (both: [$($both:ident),* $(,)?], fuse: [$($fuse:ident),* $(,)?], ublk: [$($ublk:ident),* $(,)?] $(,)?) => {
        tests_on!(fuse, aenv_block::Transport::Fuse, "needs root, FUSE and loop devices", [$($both,)* $($fuse),*]);
        tests_on!(ublk, aenv_block::Transport::Ublk, "needs root and ublk", [$($both,)* $($ublk),*]);
    };
}

tests! {
    both: [
        forks_of_a_sealed_drive_are_apart,
        a_seal_under_writes_is_a_moment_in_time,
        a_lost_write_fails_the_next_seal,
        an_image_mounts_as_ext4,
        a_name_used_again_shows_nothing_of_its_past,
        a_drive_outlives_a_killed_server,
        a_write_waits_for_room_on_the_host,
    ],
    fuse: [
        memory_is_one_cached_file_that_a_jail_can_map,
        bad_requests_name_their_cause,
        memory_outlives_a_killed_server,
        what_died_with_its_keeper_is_cleared_away,
        clients_that_race_share_one_server,
    ],
    ublk: [a_drive_outlives_its_keeper_too],
}

async fn forks_of_a_sealed_drive_are_apart(home: &Home) {
    let base = [
        home.layer(&[(0, "lowest"), (MIB, "hidden")]),
        home.layer(&[(MIB, "higher"), (2 * MIB, "doomed")]),
    ];
    let parent = home.attach("parent", &base, DRIVE).await;
    let is_device = parent
        .path
        .metadata()
        .unwrap()
        .file_type()
        .is_block_device();
    assert_eq!(
        (Some(parent.transport), is_device),
        (home.config.transport, parent.transport == Transport::Ublk)
    );
    assert_eq!(
        [0, MIB, SIZE - 64].map(|at| text_at(&parent.path, at)),
        ["lowest", "higher", ""]
    );
    assert_eq!(home.client.seal("parent").await.unwrap(), base);

    let mut file = open_rw(&parent);
    assert_eq!(file.seek(SeekFrom::End(0)).unwrap(), SIZE);
    let large: Vec<u8> = (1..=251).collect::<Vec<u8>>().repeat(12_000);
    file.write_all_at(&large, 40 * MIB + 7).unwrap();
    file.write_all_at(b"LOW", 0).unwrap();
    fallocate(
        &file,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        2 * MIB,
        4096,
    )
    .unwrap();
    let layers = home.client.seal("parent").await.unwrap();
    assert!(layers.len() == 3 && home.store.contains(&layers[2]));
    file.write_all_at(b"parent", 0).unwrap();

    let mut attaching = tokio::task::JoinSet::new();
    for number in 0..8 {
        let client = home.client.clone();
        let spec = spec(&format!("fork{number}"), &layers, DRIVE);
        attaching.spawn(async move { client.attach(spec).await.unwrap() });
    }
    let forks = attaching.join_all().await;
    for fork in &forks {
        assert_eq!(
            [0, MIB, 2 * MIB].map(|at| text_at(&fork.path, at)),
            ["LOWest", "higher", ""]
        );
        open_rw(fork)
            .write_all_at(fork.spec.name.as_bytes(), 3 * MIB)
            .unwrap();
    }
    assert!(
        forks
            .iter()
            .all(|fork| text_at(&fork.path, 3 * MIB) == fork.spec.name)
    );
    assert_eq!(
        [0, 3 * MIB].map(|at| text_at(&parent.path, at)),
        ["parent", ""]
    );
    let mut read = vec![0; large.len()];
    open_rw(&forks[0])
        .read_exact_at(&mut read, 40 * MIB + 7)
        .unwrap();
    assert!(read == large);

    let listed = BlockClient::new(home.config.clone()).list().await.unwrap();
    assert_eq!((listed.len(), &listed[8].spec.layers), (9, &layers));
}

/// Writes the number of each page to it, in order and synced, until told to stop. Gives how many it wrote.
struct Counter {
    written: Arc<AtomicU64>,
    stop: Arc<AtomicBool>,
    thread: std::thread::JoinHandle<()>,
}

impl Counter {
    fn start(file: File) -> Self {
        let written = Arc::new(AtomicU64::new(0));
        let stop = Arc::new(AtomicBool::new(false));
        let count = written.clone();
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            for page in (0..SIZE / 4096).take_while(|_| !stopped.load(Ordering::SeqCst)) {
                file.write_all_at(&(page + 1).to_le_bytes().repeat(512), page * 4096)
                    .unwrap();
                file.sync_data().unwrap();
                count.store(page + 1, Ordering::SeqCst);
            }
        });
        Self {
            written,
            stop,
            thread,
        }
    }

    /// Waits for a few more pages, and gives how many are written by then.
    async fn progress(&self) -> u64 {
        let goal = (self.written.load(Ordering::SeqCst) + 20).min(SIZE / 4096);
        eventually("the writer gets on", || {
            self.written.load(Ordering::SeqCst) >= goal
        })
        .await;
        goal
    }

    fn finish(self) -> u64 {
        self.stop.store(true, Ordering::SeqCst);
        self.thread.join().unwrap();
        self.written.load(Ordering::SeqCst)
    }
}

/// How many pages of a [`Counter`] these layers hold. They must be whole, with no gap.
async fn counted_pages(home: &Home, layers: &[LayerId]) -> u64 {
    let bytes = fs::read(home.attach("count", layers, DiskKind::Memory).await.path).unwrap();
    home.client.detach("count").await.unwrap();
    let count = bytes
        .chunks(4096)
        .zip(1u64..)
        .take_while(|(page, n)| **page == *n.to_le_bytes().repeat(512))
        .count();
    assert!(bytes.chunks(4096).skip(count).all(|page| page == [0; 4096]));
    count as u64
}

async fn a_seal_under_writes_is_a_moment_in_time(home: &Home) {
    let counter = Counter::start(open_rw(&home.attach("busy", &[], DRIVE).await));
    let mut seals = Vec::new();
    for _ in 0..2 {
        seals.push((
            counter.progress().await,
            home.client.seal("busy").await.unwrap(),
        ));
    }
    seals.push((counter.finish(), home.client.seal("busy").await.unwrap()));
    for (acknowledged, layers) in seals {
        assert!(counted_pages(home, &layers).await >= acknowledged);
    }
}

async fn a_lost_write_fails_the_next_seal(home: &Home) {
    let file = open_rw(
        &home
            .attach("small", &[], DiskKind::Drive { quota: Some(8192) })
            .await,
    );
    let write = |offset| {
        file.write_all_at(&[b'x'; 8192], offset)
            .and_then(|()| file.sync_data())
    };
    write(0).unwrap();
    write(0).unwrap();
    // A block device's page cache reports every failure as EIO.
    let expected = if home.config.transport == Some(Transport::Ublk) {
        libc::EIO
    } else {
        libc::ENOSPC
    };
    assert_eq!(write(MIB).unwrap_err().raw_os_error(), Some(expected));
    let Err(aenv_block::Error::Failed(error)) = home.client.seal("small").await else {
        panic!("a drive's own quota must fail the seal, and not as a full host");
    };
    assert!(
        error.contains("was lost") && error.contains("more than its `disk` allows"),
        "{error}"
    );
    assert_eq!(home.client.seal("small").await.unwrap().len(), 1);
}

async fn an_image_mounts_as_ext4(home: &Home) {
    let tree = home.path("tree");
    let raw = home.path("raw");
    let mounted = home.path("mounted");
    let content: Vec<u8> = (1..=251).collect::<Vec<u8>>().repeat(20_000);
    [&tree, &mounted]
        .iter()
        .for_each(|dir| fs::create_dir(dir).unwrap());
    fs::write(tree.join("file"), &content).unwrap();
    run(Command::new("/sbin/mkfs.ext4")
        .args(["-q", "-b", "4096", "-d"])
        .args([&tree, &raw])
        .arg("32M"));
    let image = home
        .attach(
            "image",
            &[home.layer_from(&File::open(raw).unwrap())],
            DiskKind::Image,
        )
        .await;

    assert!(image.path.metadata().unwrap().file_type().is_block_device());
    assert!(
        File::options()
            .write(true)
            .open(&image.path)
            .and_then(|mut file| file.write_all(b"x"))
            .is_err()
    );
    mount(&image.path, &mounted, "ext4", MountFlags::RDONLY, None).unwrap();
    home.kill_server().await;
    assert!(fs::read(mounted.join("file")).unwrap() == content);
    assert_eq!(home.client.get("image").await.unwrap(), image);

    // Another test may get the same device next, but not with the same sequence number.
    let sequence = Path::new("/sys/block")
        .join(image.path.file_name().unwrap())
        .join("diskseq");
    let ours = fs::read(&sequence).unwrap();
    unmount(&mounted, UnmountFlags::empty()).unwrap();
    home.client.detach("image").await.unwrap();
    eventually("the device is released", || {
        !fs::read(&sequence).is_ok_and(|now| now == ours)
    })
    .await;
}

async fn a_name_used_again_shows_nothing_of_its_past(home: &Home) {
    for kind in [DRIVE, DiskKind::Image, DiskKind::Memory] {
        for text in ["first", "second"] {
            let disk = home
                .attach("again", &[home.layer(&[(0, text)])], kind)
                .await;
            assert_eq!(text_at(&disk.path, 0), text);
            home.client.detach("again").await.unwrap();
        }
    }
    assert_eq!(home.client.list().await.unwrap(), []);
    let descriptors = format!("/proc/{}/fd", home.client.info().await.unwrap().pid);
    let targets = || {
        fs::read_dir(&descriptors)
            .unwrap()
            .flatten()
            .flat_map(|entry| fs::read_link(entry.path()))
    };
    eventually("every layer is closed", || {
        targets().all(|path| !path.to_string_lossy().contains("private-"))
    })
    .await;
}

async fn memory_is_one_cached_file_that_a_jail_can_map(home: &Home) {
    let layers = [
        home.layer(&[(0, "base"), (MIB, "base")]),
        home.layer(&[(MIB, "diff")]),
    ];
    let memory = home.attach("memory", &layers, DiskKind::Memory).await;
    let metadata = memory.path.metadata().unwrap();
    assert!(metadata.is_file() && metadata.len() == SIZE);
    assert_eq!(
        home.attach("memory", &layers, DiskKind::Memory)
            .await
            .path
            .metadata()
            .unwrap()
            .ino(),
        metadata.ino()
    );
    assert!(File::options().write(true).open(&memory.path).is_err());

    let jailed = home.path("jailed");
    fs::set_permissions(home.dir.path(), fs::Permissions::from_mode(0o711)).unwrap();
    File::create(&jailed).unwrap();
    mount_bind(&memory.path, &jailed).unwrap();
    home.client.detach("memory").await.unwrap();
    assert!(!memory.path.exists());
    assert_eq!(
        run(Command::new("head")
            .args(["-c", "4"])
            .arg(&jailed)
            .uid(12345)
            .gid(12345)),
        "base"
    );

    let file = File::open(&jailed).unwrap();
    let protection = libc::PROT_READ | libc::PROT_WRITE;
    let len = SIZE as usize;
    // SAFETY: the mapping is new and private, is used only within its length, and is unmapped last.
    unsafe {
        let address = libc::mmap(
            std::ptr::null_mut(),
            len,
            protection,
            libc::MAP_PRIVATE,
            file.as_raw_fd(),
            0,
        );
        assert_ne!(address, libc::MAP_FAILED);
        let mut resident = 0;
        assert_eq!(
            (libc::mincore(address, 1, &mut resident), resident & 1),
            (0, 1),
            "the last reader's page is kept"
        );
        let bytes = std::slice::from_raw_parts_mut(address.cast::<u8>(), len);
        assert_eq!(&bytes[MIB as usize..][..4], b"diff");
        bytes[MIB as usize] = b'X';
        assert_eq!(text_at(&jailed, MIB), "diff");
        libc::munmap(address, len);
    }
    unmount(&jailed, UnmountFlags::DETACH).unwrap();

    let drive = home.attach("drive", &[], DRIVE).await;
    mount_bind(&drive.path, &jailed).unwrap();
    let mut write = Command::new("sh");
    write
        .args(["-c", "printf jail 1<>\"$0\""])
        .arg(&jailed)
        .uid(12345)
        .gid(12345);
    assert!(!write.output().unwrap().status.success());
    std::os::unix::fs::chown(&jailed, Some(12345), None).unwrap();
    run(&mut write);
    assert_eq!(text_at(&drive.path, 0), "jail");
    unmount(&jailed, UnmountFlags::DETACH).unwrap();
}

async fn bad_requests_name_their_cause(home: &Home) {
    let refusal = async |spec| home.client.attach(spec).await.unwrap_err().to_string();
    for name in ["", "../up", ".hidden", "a b"] {
        assert!(
            refusal(spec(name, &[], DRIVE))
                .await
                .contains("cannot name a disk")
        );
    }
    assert!(
        refusal(DiskSpec {
            size: 1000,
            ..spec("odd", &[], DRIVE)
        })
        .await
        .contains("multiple of 512")
    );
    let missing = LayerId::random();
    let damaged = home.layer(&[(0, "x")]);
    fs::write(home.store.path(&damaged), [7; 20_000]).unwrap();
    for layer in [missing, damaged] {
        assert!(
            refusal(spec("broken", std::slice::from_ref(&layer), DRIVE))
                .await
                .contains(layer.as_str())
        );
    }
    home.attach("taken", &[], DiskKind::Memory).await;
    assert_eq!(
        home.client.attach(spec("taken", &[], DRIVE)).await,
        Err(Error::Conflict("taken".into()))
    );
    assert!(
        home.client
            .seal("taken")
            .await
            .unwrap_err()
            .to_string()
            .contains("read-only")
    );
    assert_eq!(
        home.client.seal("absent").await,
        Err(Error::NotFound("absent".into()))
    );
    assert_eq!(home.client.detach("absent").await, Ok(()));

    std::os::unix::fs::symlink(home.config.dir.join("socket"), home.path("socket")).unwrap();
    for (request, cause) in [
        ("{\"version\":2,\"request\":\"new\"}", "version 1"),
        ("junk", "cannot read"),
    ] {
        let mut stream = UnixStream::connect(home.path("socket")).unwrap();
        writeln!(stream, "{request}").unwrap();
        assert!(
            BufReader::new(stream)
                .lines()
                .next()
                .unwrap()
                .unwrap()
                .contains(cause)
        );
    }

    fs::write(home.path("file"), "").unwrap();
    let config = BlockConfig {
        dir: home.path("other"),
        store: home.path("file"),
        ..home.config.clone()
    };
    let error = BlockClient::new(config)
        .info()
        .await
        .unwrap_err()
        .to_string();
    assert!(
        error.contains("did not start") && error.contains("Not a directory"),
        "{error}"
    );
}

async fn memory_outlives_a_killed_server(home: &Home) {
    let memory = home
        .attach("memory", &[home.layer(&[(MIB, "kept")])], DiskKind::Memory)
        .await;
    let file = File::open(&memory.path).unwrap();
    let mut text = [0; 4];
    home.kill_server().await;
    file.read_exact_at(&mut text, MIB).unwrap();
    assert_eq!(&text, b"kept");
    let other = home
        .attach("other", &[home.layer(&[(MIB, "new")])], DiskKind::Memory)
        .await;
    assert_eq!(
        [&memory, &other].map(|disk| text_at(&disk.path, MIB)),
        ["kept", "new"]
    );
}

async fn what_died_with_its_keeper_is_cleared_away(home: &Home) {
    open_rw(&home.attach("drive", &[], DRIVE).await)
        .write_all_at(b"old", 0)
        .unwrap();
    home.attach("image", &[], DiskKind::Image).await;
    home.kill_keeper_and_server().await;
    assert_eq!(home.client.list().await.unwrap(), []);
    assert_eq!(text_at(&home.attach("drive", &[], DRIVE).await.path, 0), "");
}

async fn clients_that_race_share_one_server(home: &Home) {
    assert_eq!(
        (home.client.list().await, home.client.shutdown().await),
        (Ok(Vec::new()), Ok(()))
    );
    assert!(!home.config.dir.exists());
    let [one, two, three] = [(); 3].map(|()| BlockClient::new(home.config.clone()));
    let (one, two, three) = tokio::try_join!(one.info(), two.info(), three.info()).unwrap();
    assert!(one == two && two == three);
    assert_eq!(one.reason.as_deref(), Some("FUSE was asked for"));
}

async fn a_drive_outlives_a_killed_server(home: &Home) {
    let drive = home.attach("drive", &[], DRIVE).await;
    let counter = Counter::start(open_rw(&drive));
    for _ in 0..4 {
        counter.progress().await;
        home.kill_server().await;
        counter.progress().await;
        assert_eq!(home.client.list().await.unwrap()[0].path, drive.path);
        home.client.seal("drive").await.unwrap();
    }
    let written = counter.finish();
    assert_eq!(
        counted_pages(home, &home.client.seal("drive").await.unwrap()).await,
        written
    );
}

async fn a_drive_outlives_its_keeper_too(home: &Home) {
    let drive = home.attach("drive", &[], DRIVE).await;
    let counter = Counter::start(open_rw(&drive));
    counter.progress().await;
    home.kill_keeper_and_server().await;
    home.client.restart_if_dead().await.unwrap();
    counter.progress().await;
    let written = counter.finish();
    assert_eq!(
        counted_pages(home, &home.client.seal("drive").await.unwrap()).await,
        written
    );

    let sequence = Path::new("/sys/block")
        .join(drive.path.file_name().unwrap())
        .join("diskseq");
    let ours = fs::read(&sequence).unwrap();
    home.kill_keeper_and_server().await;
    home.client.shutdown().await.unwrap();
    assert!(!fs::read(&sequence).is_ok_and(|now| now == ours));
}

async fn a_write_waits_for_room_on_the_host(home: &Home) {
    let uppers = home.config.dir.join("uppers");
    let filler = home.config.dir.join("uppers/filler");
    fs::create_dir_all(&uppers).unwrap();
    mount("tmpfs", &uppers, "tmpfs", MountFlags::empty(), c"size=4m").unwrap();
    let drives = [
        home.attach("kept", &[], DRIVE).await,
        home.attach("deleted", &[], DRIVE).await,
    ];
    assert!(fs::write(&filler, vec![0; 4 << 20]).is_err());
    let [kept, deleted] = drives.each_ref().map(open_rw).map(|file| {
        std::thread::spawn(move || {
            file.write_all_at(&[b'x'; 8192], 0)
                .and_then(|()| file.sync_data())
        })
    });
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    assert!(!kept.is_finished() && !deleted.is_finished());

    home.client.detach("deleted").await.unwrap();
    eventually("a detached drive lets its writer go", || {
        deleted.is_finished()
    })
    .await;
    fs::remove_file(filler).unwrap();
    kept.join().unwrap().unwrap();
    assert_eq!(text_at(&drives[0].path, 8190), "xx");
    home.client.detach("kept").await.unwrap();
    unmount(&uppers, UnmountFlags::DETACH).unwrap();
}
