//! Layers seen as one disk.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::extent::Extent;
use crate::range::check_range;
use crate::{Layer, RangeRead};

/// An extent that no higher layer hides.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Visible {
    pub extent: Extent,
    layer: usize,
}

/// Layers with one merged index, so that a read costs the same however many there are. Clones share the index.
///
/// As a [`RangeRead`] it is the disk. Whatever no layer covers reads as zeroes.
#[derive(Clone, Debug, Default)]
pub struct Stack {
    layers: Arc<[Layer]>,
    pub(crate) index: Arc<[Visible]>,
    size: u64,
}

impl Stack {
    /// Lowest layer first. The disk is as large as the largest of them says.
    pub fn new(layers: impl IntoIterator<Item = Layer>) -> Self {
        let layers: Arc<[Layer]> = layers.into_iter().collect();
        let size = layers
            .iter()
            .map(|layer| layer.info.virtual_size)
            .max()
            .unwrap_or(0);
        Self {
            index: merged_index(&layers, 0..layers.len()).into(),
            layers,
            size,
        }
    }

    /// The same layers as a disk of another size.
    pub fn with_size(self, size: u64) -> Self {
        Self { size, ..self }
    }

    /// This stack with one more layer on top.
    pub fn with_layer(&self, layer: Layer) -> Self {
        let size = self.size.max(layer.info.virtual_size);
        let layers: Arc<[Layer]> = self.layers.iter().cloned().chain([layer]).collect();
        let top = merged_index(&layers, self.layers.len()..layers.len());
        Self {
            index: overlay(&self.index, &top).into(),
            layers,
            size,
        }
    }

    pub fn layers(&self) -> &[Layer] {
        &self.layers
    }

    /// The ranges that hold data, in order. Everything else is zeroes.
    pub fn data_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.index
            .iter()
            .filter(|visible| {
                visible.extent.stored_at.is_some() && visible.extent.start < self.size
            })
            .map(|visible| visible.extent.start..visible.extent.end.min(self.size))
    }
}

impl RangeRead for Stack {
    fn len(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(offset, buf.len() as u64, self.size)?;
        let end = offset + buf.len() as u64;
        let first = self
            .index
            .partition_point(|visible| visible.extent.end <= offset);
        let mut filled = 0;
        for visible in self.index[first..]
            .iter()
            .take_while(|visible| visible.extent.start < end)
        {
            let part = visible.extent.clip(offset..end);
            let Some(stored_at) = part.stored_at else {
                continue;
            };
            let place = part.in_buffer(offset);
            buf[filled..place.start].fill(0);
            filled = place.end;
            self.layers[visible.layer]
                .source
                .read_exact_at(&mut buf[place], stored_at)?;
        }
        buf[filled..].fill(0);
        Ok(())
    }
}

/// Merges by halves, which keeps a chain of hundreds of layers from being quadratic.
fn merged_index(layers: &[Layer], which: Range<usize>) -> Vec<Visible> {
    match which.len() {
        0 => Vec::new(),
        1 => layers[which.start]
            .extents
            .iter()
            .map(|&extent| Visible {
                extent,
                layer: which.start,
            })
            .collect(),
        count => {
            let middle = which.start + count / 2;
            overlay(
                &merged_index(layers, which.start..middle),
                &merged_index(layers, middle..which.end),
            )
        }
    }
}

/// All of `top`, and what shows of `bottom` through its gaps.
fn overlay(mut bottom: &[Visible], top: &[Visible]) -> Vec<Visible> {
    let mut merged = Vec::with_capacity(bottom.len() + top.len());
    let mut gap_start = 0;
    for above in top.iter().map(Some).chain([None]) {
        let gap_end = above.map_or(u64::MAX, |above| above.extent.start);
        if gap_start < gap_end {
            bottom = &bottom[bottom.partition_point(|below| below.extent.end <= gap_start)..];
            let showing = bottom
                .iter()
                .take_while(|below| below.extent.start < gap_end);
            merged.extend(showing.map(|below| Visible {
                extent: below.extent.clip(gap_start..gap_end),
                ..*below
            }));
        }
        if let Some(above) = above {
            merged.push(*above);
            gap_start = above.extent.end;
        }
    }
    merged
}
