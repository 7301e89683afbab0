//! A layer that the reference tools wrote: `baselayers/ext4_64.tar.gz` of containerd/overlaybd.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::Arc;

use aenv_overlaybd::{Compression, Layer, RangeRead, Stack, ZFile, ZFileOptions, merge};
use sha2::{Digest, Sha256};

const MIB: u64 = 1 << 20;
const FIRST_16_MIB: &str = "b118c5f512a231756e6d332175c037b92cfa8d1c8dfcd3cb327c777046aa1c77";

fn reference() -> Arc<dyn RangeRead> {
    let path = std::env::var_os("AENV_TEST_OVERLAYBD_LAYER")
        .expect("AENV_TEST_OVERLAYBD_LAYER is not set");
    let file = File::open(path).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(file));
    let mut bytes = Vec::new();
    archive
        .entries()
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .read_to_end(&mut bytes)
        .unwrap();
    Arc::new(bytes)
}

fn sha256(source: &dyn RangeRead, len: u64) -> String {
    let mut hash = Sha256::new();
    let mut buf = vec![0; MIB as usize];
    for offset in (0..len).step_by(MIB as usize) {
        let chunk = &mut buf[..(len - offset).min(MIB) as usize];
        source.read_exact_at(chunk, offset).unwrap();
        hash.update(chunk);
    }
    hex::encode(hash.finalize())
}

#[test]
#[ignore = "needs overlaybd's ext4_64.tar.gz in the file that AENV_TEST_OVERLAYBD_LAYER names"]
fn its_zfile_decompresses() {
    let source = reference();
    let zfile = ZFile::open(source).unwrap();
    assert_eq!(
        zfile.options(),
        ZFileOptions {
            compression: Compression::Lz4,
            block_size: 4096,
            checksums: true
        }
    );
    assert_eq!(zfile.len(), 541_937_664);
    assert_eq!(
        sha256(&zfile, zfile.len()),
        "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7"
    );
}

#[test]
#[ignore = "needs overlaybd's ext4_64.tar.gz in the file that AENV_TEST_OVERLAYBD_LAYER names"]
fn its_index_has_zeroed_entries_and_padding() {
    let source = reference();
    let zfile = ZFile::open(source.clone()).unwrap();
    let mut fields = [0; 16];
    zfile
        .read_exact_at(&mut fields, zfile.len() - 4096 + 32)
        .unwrap();
    let fields = u128::from_le_bytes(fields);
    let mut index = vec![0; (fields >> 64) as usize * 16];
    zfile.read_exact_at(&mut index, fields as u64).unwrap();

    let entries: Vec<_> = index
        .as_chunks()
        .0
        .iter()
        .map(|entry| u128::from_le_bytes(*entry))
        .collect();
    let (padding, real): (Vec<u128>, Vec<u128>) = entries
        .iter()
        .partition(|entry| !**entry & ((1 << 50) - 1) == 0);
    let (zeroed, data): (Vec<u128>, Vec<u128>) =
        real.iter().partition(|entry| (**entry >> 119) & 1 == 1);
    assert_eq!(
        (entries.len(), zeroed.len(), padding.len()),
        (8448, 8209, 125)
    );
    let sectors: u128 = data.iter().map(|entry| (entry >> 50) & 0x3fff).sum();
    assert_eq!(
        Layer::open(source).unwrap().data_bytes(),
        sectors as u64 * 512
    );
}

#[test]
#[ignore = "needs overlaybd's ext4_64.tar.gz in the file that AENV_TEST_OVERLAYBD_LAYER names"]
fn its_disk_is_a_clean_ext4_and_survives_rewriting() {
    let source = reference();
    let layer = Layer::open(source).unwrap();
    let original = Stack::new([layer.clone()]);
    let rewritten =
        Stack::new([Layer::open(Arc::new(merge(&[layer], Vec::new()).unwrap())).unwrap()]);
    for disk in [&original, &rewritten] {
        assert_eq!(disk.len(), 64 << 30);
        assert_eq!(sha256(disk, 16 * MIB), FIRST_16_MIB);
        let mut uuid = [0; 16];
        disk.read_exact_at(&mut uuid, 1024 + 0x68).unwrap();
        assert_eq!(hex::encode(uuid), "3d8b79fe5d5f40cea25b45f392bdf32b");
    }

    let image = tempfile::NamedTempFile::new().unwrap();
    image.as_file().set_len(rewritten.len()).unwrap();
    for range in rewritten.data_ranges() {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        rewritten.read_exact_at(&mut bytes, range.start).unwrap();
        image.as_file().write_all_at(&bytes, range.start).unwrap();
    }
    let output = Command::new("/sbin/e2fsck")
        .arg("-fn")
        .arg(image.path())
        .output()
        .expect("this test needs e2fsck");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stdout)
    );
}
