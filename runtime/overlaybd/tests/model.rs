//! Seeded property tests: stacks, uppers and ZFiles against a plain byte array, and against damage.

use std::io::{ErrorKind, Write};
use std::sync::Arc;

use aenv_overlaybd::{
    Compression, Disk, Layer, LayerInfo, LayerWriter, RangeRead, Stack, Upper, ZFile, ZFileOptions,
    ZFileWriter, merge,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const SIZE: usize = 96 << 10;

/// Short, and half the time whole sectors.
fn some_range(rng: &mut StdRng, size: usize) -> std::ops::Range<usize> {
    let unit = if rng.random() { 512 } else { 1 };
    let start = rng.random_range(0..=size) / unit * unit;
    start..size.min(start + rng.random_range(0..20_000) / unit * unit)
}

fn some_bytes(rng: &mut StdRng, len: usize) -> Vec<u8> {
    let phrase: Vec<u8> = (0..rng.random_range(1..200))
        .map(|_| rng.random())
        .collect();
    if rng.random_ratio(1, 6) {
        vec![0; len]
    } else {
        phrase.repeat(len / phrase.len() + 1)[..len].to_vec()
    }
}

fn compressed(rng: &mut StdRng, bytes: &[u8], checksums: bool) -> Vec<u8> {
    let compression = if rng.random() {
        Compression::Lz4
    } else {
        Compression::Zstd
    };
    let options = ZFileOptions {
        compression,
        block_size: 1 << rng.random_range(9..17),
        checksums,
    };
    let mut writer = ZFileWriter::new(Vec::new(), options).unwrap();
    writer.write_all(bytes).unwrap();
    writer.finish().unwrap()
}

/// A layer over the first half of the disk, applied to `model` too.
fn some_layer(rng: &mut StdRng, model: &mut [u8]) -> Vec<u8> {
    let mut writer = LayerWriter::new(Vec::new(), LayerInfo::new(SIZE as u64 / 2)).unwrap();
    for slot in (0..SIZE / 2).step_by(8192) {
        let start = slot + 512 * rng.random_range(0..4);
        let len = 512 * rng.random_range(0..13);
        let bytes = some_bytes(rng, len);
        writer.write(start as u64, &bytes).unwrap();
        model[start..start + len].copy_from_slice(&bytes);
    }
    writer.finish().unwrap()
}

fn contents(source: &dyn RangeRead) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0xee; source.len().min(4 * SIZE as u64) as usize];
    source.read_exact_at(&mut bytes, 0).map(|()| bytes)
}

#[test]
fn a_disk_behaves_as_a_byte_array() {
    for seed in 0..40 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let dir = tempfile::tempdir().unwrap();
        let mut model = vec![0; SIZE];
        let mut layers: Vec<_> = (0..seed % 4)
            .map(|_| Layer::open(Arc::new(some_layer(rng, &mut model))).unwrap())
            .collect();
        let new_upper =
            |step: usize| Upper::create(dir.path().join(step.to_string()), SIZE as u64).unwrap();
        let mut disk = Disk::new(Stack::new(layers.clone()), new_upper(0));
        let mut snapshots = Vec::new();

        for step in 1..300 {
            let range = some_range(rng, SIZE);
            let offset = range.start as u64;
            match rng.random_range(0..100) {
                0..50 => {
                    let bytes = some_bytes(rng, range.len());
                    disk.write_all_at(&bytes, offset).unwrap();
                    model[range].copy_from_slice(&bytes);
                }
                50..70 => {
                    disk.zero(offset, range.len() as u64).unwrap();
                    model[range].fill(0);
                }
                70..74 => {
                    let path = disk.upper_path();
                    disk.seal(new_upper(step)).unwrap();
                    layers.push(Layer::open_path(path).unwrap());
                    snapshots.push((layers.clone(), model.clone()));
                }
                74..80 => {
                    if rng.random() && !layers.is_empty() {
                        let first = rng.random_range(0..layers.len());
                        let which = first..=rng.random_range(first..layers.len());
                        let plain = merge(&layers[which.clone()], Vec::new()).unwrap();
                        let bytes = if rng.random() {
                            compressed(rng, &plain, true)
                        } else {
                            plain
                        };
                        layers.splice(which, [Layer::open(Arc::new(bytes)).unwrap()]);
                    }
                    disk = Disk::new(
                        Stack::new(layers.clone()),
                        Upper::open(disk.upper_path()).unwrap(),
                    );
                }
                _ => {
                    let mut bytes = vec![0xee; range.len()];
                    disk.read_exact_at(&mut bytes, offset).unwrap();
                    assert!(bytes == model[range], "seed {seed}, step {step}");
                }
            }
            assert!(
                disk.upper_path().metadata().unwrap().len() <= 4096 + SIZE as u64,
                "seed {seed}, step {step}"
            );
        }

        layers.push(disk.into_layer().unwrap());
        snapshots.push((layers, model));
        for (layers, expected) in snapshots {
            assert!(
                contents(&Stack::new(layers)).unwrap() == expected,
                "seed {seed}"
            );
        }
    }
}

#[test]
fn a_zfile_reads_as_what_was_written() {
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let len = [0, 1, 65536, rng.random_range(0..SIZE)][seed.min(3) as usize];
        let bytes = some_bytes(rng, len);
        let zfile = ZFile::open(Arc::new(compressed(rng, &bytes, seed % 2 == 0))).unwrap();
        assert!(contents(&zfile).unwrap() == bytes, "seed {seed}");
        for _ in 0..20 {
            let range = some_range(rng, len);
            let mut read = vec![0xee; range.len()];
            zfile.read_exact_at(&mut read, range.start as u64).unwrap();
            assert!(read == bytes[range], "seed {seed}");
        }
        assert_eq!(
            zfile
                .read_exact_at(&mut [0], len as u64)
                .unwrap_err()
                .kind(),
            ErrorKind::UnexpectedEof
        );
    }
}

/// Damages `bytes`, mostly in the fields of the trailer, which is `trailer` bytes long, and in the index before it.
fn damage(rng: &mut StdRng, bytes: &mut Vec<u8>, trailer: usize) {
    let end = bytes.len() - trailer;
    let at = match rng.random_range(0..5) {
        0 => return bytes.truncate(rng.random_range(0..bytes.len())),
        1 => rng.random_range(0..bytes.len() - 8),
        2 => end - trailer + rng.random_range(0..trailer.min(160)),
        3 => end - rng.random_range(0..32),
        _ => end + rng.random_range(24..96),
    };
    match rng.random_range(0..3) {
        0 => bytes[at..at + 8].fill(0xff),
        1 => bytes[at..at + 8].copy_from_slice(&rng.random::<u64>().to_le_bytes()),
        _ => bytes[at] ^= 1 << rng.random_range(0..8),
    }
}

#[test]
fn damage_never_panics_and_never_passes_checksums() {
    let mut refused = [0; 3];
    for seed in 0..3000 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut model = vec![0; SIZE / 2];
        let plain = some_layer(rng, &mut model);
        let form = seed as usize % 3;
        let mut bytes = if form == 0 {
            plain
        } else {
            compressed(rng, &plain, form == 2)
        };
        if form == 1 {
            // Without its digest flag, as older tools write it, nothing guards the trailer's fields.
            let flags = bytes.len() - 512 + 32;
            bytes[flags] &= !(1 << 4);
        }
        damage(rng, &mut bytes, if form == 0 { 4096 } else { 512 });
        match Layer::open(Arc::new(bytes)).and_then(|layer| contents(&Stack::new([layer]))) {
            Ok(read) => assert!(form != 2 || read == model, "seed {seed}"),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::InvalidData, "seed {seed}: {error}");
                refused[form] += 1;
            }
        }
    }
    assert!(refused.iter().all(|&count| count > 300), "{refused:?}");
}
