//! Making layers out of a guest's memory, and keeping stacks short. What is not `async` blocks.

use std::fs::{self, File};
use std::io::{self, BufWriter};

use aenv_image::{LayerId, LayerStore};
use aenv_overlaybd::{Layer, layer_from_sparse_file, merge};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// Each layer is an open file in the block server, and keeps data that later ones hide. Past the most, all but the
/// lowest few are merged: those are a template's, which are large and widely shared.
const MOST_PRIVATE: usize = 32;
const LEFT_APART: usize = 16;
const BUFFER_BYTES: usize = 256 << 10;

/// Layers that can stand for the lowest `count` of a stack.
#[derive(Clone, Serialize, Deserialize)]
pub struct Merged {
    pub count: usize,
    pub layers: Vec<LayerId>,
}

/// A disk goes on using all its layers, but a snapshot gets a short stack. `merged` remembers the last merge.
pub async fn for_snapshot(
    store: &LayerStore,
    disk: &[LayerId],
    merged: &mut Option<Merged>,
) -> Vec<LayerId> {
    let stack = match merged {
        Some(Merged { count, layers }) => layers
            .iter()
            .chain(disk.iter().skip(*count))
            .cloned()
            .collect(),
        None => disk.to_vec(),
    };
    let store = store.clone();
    let long = stack.clone();
    match tokio::task::spawn_blocking(move || shorten(&store, &long))
        .await
        .unwrap_or_else(|error| Err(error.into()))
    {
        Ok(Some(layers)) => merged
            .insert(Merged {
                count: disk.len(),
                layers,
            })
            .layers
            .clone(),
        Ok(None) => stack,
        Err(error) => {
            tracing::warn!("a snapshot keeps a long stack of layers: {error:#}");
            stack
        }
    }
}

/// The size of the disk that a stack was last written as.
pub fn virtual_size(store: &LayerStore, layers: &[LayerId]) -> Result<u64> {
    layers
        .last()
        .map_or(Ok(0), |top| Ok(open(store, top)?.info().virtual_size))
}

/// How much data a stack shows.
pub fn data_bytes(store: &LayerStore, layers: &[LayerId]) -> Result<u64> {
    Ok(store
        .stack(layers)?
        .data_ranges()
        .map(|range| range.end - range.start)
        .sum())
}

pub fn from_memory_file(store: &LayerStore, memory: &File) -> Result<LayerId> {
    write(store, |out| layer_from_sparse_file(memory, out)).context("storing the sandbox's memory")
}

/// A shorter stack with the same bytes, if this one is too long. Only its top layer is new.
pub fn shorten(store: &LayerStore, layers: &[LayerId]) -> Result<Option<Vec<LayerId>>> {
    let shared = layers.iter().take_while(|layer| layer.is_shared()).count();
    if layers.len() - shared <= MOST_PRIVATE {
        return Ok(None);
    }
    let (kept, rest) = layers.split_at(shared + LEFT_APART);
    let rest = rest
        .iter()
        .map(|layer| open(store, layer))
        .collect::<Result<Vec<_>>>()?;
    let merged = write(store, |out| merge(&rest, out)).context("merging the sandbox's layers")?;
    Ok(Some(kept.iter().cloned().chain([merged]).collect()))
}

fn open(store: &LayerStore, layer: &LayerId) -> Result<Layer> {
    store
        .open(layer)
        .and_then(Layer::open)
        .with_context(|| format!("layer {layer}"))
}

fn write(
    store: &LayerStore,
    fill: impl FnOnce(BufWriter<File>) -> io::Result<BufWriter<File>>,
) -> io::Result<LayerId> {
    let path = store.staging_path();
    let filled =
        File::create_new(&path).and_then(|file| fill(BufWriter::with_capacity(BUFFER_BYTES, file)));
    filled
        .and_then(|_| store.adopt(&path))
        .inspect_err(|_| _ = fs::remove_file(&path))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use aenv_overlaybd::{RangeRead, Stack};

    use super::*;

    const PAGE: u64 = 4096;

    #[test]
    fn a_long_stack_of_diffs_is_shortened_and_reads_the_same() {
        let home = tempfile::tempdir().unwrap();
        let store = LayerStore::new(home.path()).unwrap();
        let mut layers = Vec::new();
        let mut expected = vec![0; 40 * PAGE as usize];
        for round in 0..=MOST_PRIVATE as u64 {
            assert_eq!(shorten(&store, &layers).unwrap(), None);
            let diff = tempfile::tempfile().unwrap();
            diff.set_len(expected.len() as u64).unwrap();
            // Each writes a page of its own, and zeroes an earlier one's.
            for (page, byte) in [(round / 2, 0), (round + 1, round as u8 + 1)] {
                diff.write_all_at(&[byte; PAGE as usize], page * PAGE)
                    .unwrap();
                expected[(page * PAGE) as usize..][..PAGE as usize].fill(byte);
            }
            layers.push(from_memory_file(&store, &diff).unwrap());
        }
        let shorter = shorten(&store, &layers).unwrap().unwrap();
        assert_eq!(
            (shorter.len(), &shorter[..LEFT_APART]),
            (LEFT_APART + 1, &layers[..LEFT_APART])
        );
        let mut bytes = vec![1; expected.len()];
        Stack::new(shorter.iter().map(|layer| open(&store, layer).unwrap()))
            .read_exact_at(&mut bytes, 0)
            .unwrap();
        assert!(bytes == expected);
    }
}
