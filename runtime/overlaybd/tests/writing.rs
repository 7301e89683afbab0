//! Uppers and the layer writer: room, quotas, crashes and refusals.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::FileExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use aenv_overlaybd::{
    Disk, Layer, LayerInfo, LayerWriter, RangeRead, Stack, Upper, layer_from_sparse_file,
};

const PAGE: u64 = 4096;

fn page(byte: u8) -> [u8; PAGE as usize] {
    [byte; PAGE as usize]
}

fn page_at(disk: &Disk, number: u64) -> [u8; PAGE as usize] {
    let mut bytes = page(0xee);
    disk.read_exact_at(&mut bytes, number * PAGE).unwrap();
    bytes
}

#[test]
fn a_quota_refuses_only_what_needs_new_room() {
    let dir = tempfile::tempdir().unwrap();
    let upper = Upper::create(dir.path().join("upper"), 1 << 30)
        .unwrap()
        .with_quota(Some(2 * PAGE));
    let disk = Disk::new(Stack::default(), upper);
    disk.write_all_at(&[page(1), page(2)].concat(), 0).unwrap();
    let refusal = disk
        .write_all_at(&[page(3), page(3)].concat(), PAGE)
        .unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::QuotaExceeded);
    assert_eq!((page_at(&disk, 1), page_at(&disk, 2)), (page(2), page(0)));

    disk.write_all_at(&page(4), PAGE).unwrap();
    disk.zero(0, PAGE).unwrap();
    disk.write_all_at(&page(5), 9 * PAGE).unwrap();
    assert_eq!(
        [0, 1, 9].map(|number| page_at(&disk, number)),
        [page(0), page(4), page(5)]
    );
    assert_eq!(disk.upper_bytes(), 2 * PAGE);
}

#[test]
fn churn_grows_no_file_and_leaves_no_discarded_data() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("upper");
    let disk = Disk::new(Stack::default(), Upper::create(&path, 1 << 30).unwrap());
    disk.write_all_at(&page(b's'), 0).unwrap();
    disk.write_all_at(&page(1), 100 * PAGE).unwrap();
    for round in 0..6000 {
        disk.zero(round % 50 * PAGE, PAGE).unwrap();
        disk.write_all_at(&page(b's'), (round + 1) % 50 * PAGE)
            .unwrap();
    }
    let total: u64 = fs::read_dir(&dir)
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().len())
        .sum();
    assert!(total < 80 << 10, "{total} bytes");

    let disk = Disk::new(Stack::default(), Upper::open(&path).unwrap());
    assert_eq!(
        [0, 1, 100].map(|number| page_at(&disk, number)),
        [page(b's'), page(0), page(1)]
    );
    disk.zero(0, PAGE).unwrap();
    assert_eq!(disk.into_layer().unwrap().data_bytes(), PAGE);
    assert!(
        !fs::read(&path)
            .unwrap()
            .windows(4)
            .any(|bytes| bytes == b"ssss")
    );
    assert_eq!(
        Upper::open(&path).err().unwrap().kind(),
        ErrorKind::NotFound
    );
}

#[test]
fn acknowledged_writes_survive_sigkill() {
    const NAME: &str = "acknowledged_writes_survive_sigkill";
    const PAGES: u64 = 1 << 18;
    let place = |count: u64| count * 7919 % PAGES;
    if let Some(path) = std::env::var_os(NAME) {
        let disk = Disk::new(Stack::default(), Upper::create(path, PAGES * PAGE).unwrap());
        for count in 0..PAGES {
            disk.write_all_at(&page(count as u8 | 1), place(count) * PAGE)
                .unwrap();
            eprintln!("{count}");
        }
        return;
    }

    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("upper");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([NAME, "--nocapture"])
        .env(NAME, &path)
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut writer = command.spawn().unwrap();
    let mut lines = BufReader::new(writer.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert_eq!(lines.nth(5000).unwrap(), "5000");
    writer.kill().unwrap();
    writer.wait().unwrap();

    let disk = Disk::new(Stack::default(), Upper::open(&path).unwrap());
    for count in 0..=5000 + lines.count() as u64 {
        assert!(
            page_at(&disk, place(count)) == page(count as u8 | 1),
            "write {count}"
        );
    }
}

#[test]
fn holes_of_a_sparse_file_show_what_is_below_and_zeroes_hide_it() {
    let mut below = LayerWriter::new(Vec::new(), LayerInfo::new(4 * PAGE)).unwrap();
    below.write(0, &page(1).repeat(4)).unwrap();
    let file = tempfile::tempfile().unwrap();
    file.set_len(5 * PAGE).unwrap();
    file.write_all_at(&[page(0), page(2)].concat(), PAGE)
        .unwrap();

    let files = [
        below.finish().unwrap(),
        layer_from_sparse_file(&file, Vec::new()).unwrap(),
    ];
    assert_eq!(files[1], layer_from_sparse_file(&file, Vec::new()).unwrap());
    let stack = Stack::new(files.map(|bytes| Layer::open(Arc::new(bytes)).unwrap()));
    let mut bytes = vec![0xee; stack.len() as usize];
    stack.read_exact_at(&mut bytes, 0).unwrap();
    assert!(bytes == [1, 0, 2, 1, 0].map(page).concat());
    assert_eq!(stack.layers()[1].data_bytes(), PAGE);
}

#[test]
fn ranges_longer_than_an_index_entry_are_kept_whole() {
    let data: Vec<u8> = (1..=251).collect::<Vec<u8>>().repeat(80 << 9);
    let mut writer = LayerWriter::new(Vec::new(), LayerInfo::new(1 << 40)).unwrap();
    writer.write(512, &data).unwrap();
    writer.zero(1 << 30, 1 << 35).unwrap();
    let stack = Stack::new([Layer::open(Arc::new(writer.finish().unwrap())).unwrap()]);
    let mut read = vec![0; data.len()];
    stack.read_exact_at(&mut read, 512).unwrap();
    assert!(read == data);
    assert!(
        stack
            .data_ranges()
            .eq(std::iter::once(512..512 + data.len() as u64))
    );
}

#[test]
fn the_writer_refuses_ranges_that_no_layer_can_hold() {
    assert!(LayerWriter::new(Vec::new(), LayerInfo::new(1000)).is_err());
    let mut writer = LayerWriter::new(Vec::new(), LayerInfo::new(4 * PAGE)).unwrap();
    writer.write(PAGE, &page(1)).unwrap();
    assert!(
        writer
            .write(0, &page(1))
            .unwrap_err()
            .to_string()
            .contains("rising order")
    );
    assert!(
        writer
            .write(2 * PAGE + 1, &page(1))
            .unwrap_err()
            .to_string()
            .contains("whole sectors")
    );
    assert!(
        writer
            .zero(3 * PAGE, 2 * PAGE)
            .unwrap_err()
            .to_string()
            .contains("past the end")
    );
}
