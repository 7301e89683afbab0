//! Writing a sealed layer in one pass.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::extent::{Extent, push_joined};
use crate::lsmt::{HEADER_LEN, Header, check_sectors, write_index_and_trailer};
use crate::range::check_range;
use crate::{Layer, LayerInfo, RangeRead, Stack, invalid};

const PAGE: usize = 4096;
const COPY_CHUNK: u64 = 1 << 20;

/// Streams a layer to `W`, which need not seek. The same calls give the same bytes.
///
/// Ranges are whole sectors and come in rising order. Those never mentioned show the layers below.
pub struct LayerWriter<W> {
    out: W,
    info: LayerInfo,
    extents: Vec<Extent>,
    written: u64,
}

impl<W: Write> LayerWriter<W> {
    pub fn new(mut out: W, info: LayerInfo) -> io::Result<Self> {
        out.write_all(&Header::leading(info)?.encode())?;
        Ok(Self {
            out,
            info,
            extents: Vec::new(),
            written: HEADER_LEN,
        })
    }

    /// Puts `data` at `offset` of the disk. Pages of zeroes hide what is below them but take no room.
    pub fn write(&mut self, mut offset: u64, mut data: &[u8]) -> io::Result<()> {
        self.check(offset, data.len() as u64)?;
        let is_zero = |page: &[u8]| page == &[0; PAGE][..page.len()];
        while let Some(first) = data.chunks(PAGE).next() {
            let zeroes = is_zero(first);
            let len = data
                .chunks(PAGE)
                .take_while(|page| is_zero(page) == zeroes)
                .map(<[u8]>::len)
                .sum();
            let (run, rest) = data.split_at(len);
            let extent = Extent {
                start: offset,
                end: offset + len as u64,
                stored_at: (!zeroes).then_some(self.written),
            };
            if !zeroes {
                self.out.write_all(run)?;
                self.written += extent.len();
            }
            push_joined(&mut self.extents, extent);
            offset = extent.end;
            data = rest;
        }
        Ok(())
    }

    /// Makes a range read as zeroes, whatever is below it.
    pub fn zero(&mut self, offset: u64, len: u64) -> io::Result<()> {
        self.check(offset, len)?;
        if len > 0 {
            push_joined(
                &mut self.extents,
                Extent {
                    start: offset,
                    end: offset + len,
                    stored_at: None,
                },
            );
        }
        Ok(())
    }

    /// Writes the index and the trailer, and flushes.
    pub fn finish(mut self) -> io::Result<W> {
        write_index_and_trailer(&mut self.out, self.info, self.extents, self.written)?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn check(&self, offset: u64, len: u64) -> io::Result<()> {
        check_sectors(offset, len)?;
        check_range(offset, len, self.info.virtual_size)?;
        match self.extents.last() {
            Some(last) if offset < last.end => Err(invalid(format!(
                "a layer is written in rising order, but {offset} came after {}",
                last.end
            ))),
            _ => Ok(()),
        }
    }

    fn copy(
        &mut self,
        range: Range<u64>,
        buf: &mut Vec<u8>,
        read: impl Fn(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        for offset in range.clone().step_by(COPY_CHUNK as usize) {
            let len = (range.end - offset).min(COPY_CHUNK) as usize;
            if buf.len() < len {
                *buf = vec![0; COPY_CHUNK as usize];
            }
            read(&mut buf[..len], offset)?;
            self.write(offset, &buf[..len])?;
        }
        Ok(())
    }
}

/// Writes a layer as large as `file`, in which the file's holes show the layers below and all else, written zeroes
/// included, hides them. That is what a Firecracker Diff snapshot means. It moves the file's cursor.
pub fn layer_from_sparse_file<W: Write>(file: &File, out: W) -> io::Result<W> {
    let mut writer = LayerWriter::new(out, LayerInfo::new(file.metadata()?.len()))?;
    let mut end = 0;
    let mut buf = Vec::new();
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return writer.finish(),
            found => found?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        writer.copy(start..end, &mut buf, |buf, offset| {
            file.read_exact_at(buf, offset)
        })?;
    }
}

/// Writes one layer that can replace `layers` (lowest first) anywhere in a stack.
///
/// Its data is in disk order with nothing unused, so merging a single sealed upper compacts it.
pub fn merge<W: Write>(layers: &[Layer], out: W) -> io::Result<W> {
    let stack = Stack::new(layers.iter().cloned());
    let size = stack.len().next_multiple_of(crate::SECTOR);
    let stack = stack.with_size(size);
    let mut writer = LayerWriter::new(out, LayerInfo::new(size))?;
    let mut buf = Vec::new();
    for extent in stack.index.iter().map(|visible| visible.extent) {
        match extent.stored_at {
            Some(_) => writer.copy(extent.start..extent.end, &mut buf, |buf, at| {
                stack.read_exact_at(buf, at)
            })?,
            None => writer.zero(extent.start, extent.len())?,
        }
    }
    writer.finish()
}
