//! The blocks of a directory, written whole. Adding names one at a time through the library rescans the directory for
//! each, and leaves it without an index.

use std::io;

use super::ffi::HASH_HALF_MD4;
use super::{BLOCK, Ino, name_hash};
use crate::convert::invalid;

/// The flag of an inode whose blocks hold a hash index.
pub const INDEX_FLAG: u32 = 0x1000;

const ENTRY_HEADER: usize = 8;
const DOTS: usize = 24;
const ROOT_SLOTS: usize = (BLOCK - DOTS - 8) / 8;
const NODE_SLOTS: usize = (BLOCK - ENTRY_HEADER) / 8;

/// A file's type, by its number in a directory entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileType {
    Regular = 1,
    Directory,
    CharacterDevice,
    BlockDevice,
    Fifo,
    Socket,
    Symlink,
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub name: &'a [u8],
    pub ino: Ino,
    pub file_type: FileType,
}

impl Entry<'_> {
    fn length(&self) -> usize {
        (ENTRY_HEADER + self.name.len()).next_multiple_of(4)
    }
}

/// Every entry but `.` and `..`. An index hides in the padding of entries, so it needs no handling.
pub fn decode(mut blocks: &[u8]) -> io::Result<Vec<Entry<'_>>> {
    use FileType::*;
    let damaged = || io::Error::other("a directory of a lower layer is damaged");
    let mut entries = Vec::new();
    while let Some(&[a, b, c, d, low, high, name_length, file_type]) = blocks.first_chunk() {
        let length = usize::from(u16::from_le_bytes([low, high]));
        let (record, rest) = blocks.split_at_checked(length).ok_or_else(damaged)?;
        let name = record
            .get(ENTRY_HEADER..ENTRY_HEADER + usize::from(name_length))
            .ok_or_else(damaged)?;
        let ino = u32::from_le_bytes([a, b, c, d]);
        if ino != 0 && name != b"." && name != b".." {
            let known = [
                Regular,
                Directory,
                CharacterDevice,
                BlockDevice,
                Fifo,
                Socket,
                Symlink,
            ];
            let file_type = known
                .into_iter()
                .find(|known| *known as u8 == file_type)
                .ok_or_else(damaged)?;
            entries.push(Entry {
                name,
                ino,
                file_type,
            });
        }
        blocks = rest;
    }
    Ok(entries)
}

/// One block if the entries fit. Otherwise an indexed directory: the root, the leaves, then any inner nodes.
pub fn encode(ino: Ino, parent: Ino, entries: &[Entry]) -> io::Result<Vec<u8>> {
    let dots = [(&b"."[..], ino), (b"..", parent)].map(|(name, ino)| Entry {
        name,
        ino,
        file_type: FileType::Directory,
    });
    if DOTS + entries.iter().map(Entry::length).sum::<usize>() <= BLOCK {
        return Ok(block_of(dots.iter().chain(entries)));
    }

    let mut hashed: Vec<_> = entries
        .iter()
        .map(|entry| (name_hash(entry.name), entry))
        .collect();
    hashed.sort_by_key(|(hash, _)| *hash);
    let mut blocks = block_of(&dots);
    let mut slots = Vec::new();
    let mut start = 0;
    while start < hashed.len() {
        let mut used = 0;
        let fitting = hashed[start..].iter().take_while(|(_, entry)| {
            used += entry.length();
            used <= BLOCK
        });
        let end = start + fitting.count();
        // The lowest bit says that names with this hash began in the leaf before.
        let continued = start > 0 && hashed[start - 1].0 == hashed[start].0;
        slots.push((
            hashed[start].0 | u32::from(continued),
            (blocks.len() / BLOCK) as u32,
        ));
        blocks.extend(block_of(hashed[start..end].iter().map(|(_, entry)| *entry)));
        start = end;
    }

    let has_nodes = slots.len() > ROOT_SLOTS;
    if has_nodes {
        for leaves in std::mem::take(&mut slots).chunks(NODE_SLOTS) {
            let mut node = [0; BLOCK];
            node[4..6].copy_from_slice(&(BLOCK as u16).to_le_bytes());
            write_slots(&mut node[ENTRY_HEADER..], leaves);
            slots.push((leaves[0].0, (blocks.len() / BLOCK) as u32));
            blocks.extend(node);
        }
    }
    if slots.len() > ROOT_SLOTS {
        return Err(invalid(format!(
            "a directory of {} names is more than ext4 can hold",
            entries.len()
        )));
    }
    blocks[DOTS + 4..DOTS + 7].copy_from_slice(&[HASH_HALF_MD4, 8, has_nodes.into()]);
    write_slots(&mut blocks[DOTS + 8..BLOCK], &slots);
    Ok(blocks)
}

/// The last entry stretches to the end of the block.
fn block_of<'a>(entries: impl IntoIterator<Item = &'a Entry<'a>>) -> Vec<u8> {
    let mut block = Vec::with_capacity(BLOCK);
    let mut last = 0;
    for entry in entries {
        last = block.len();
        block.extend_from_slice(&entry.ino.to_le_bytes());
        block.extend_from_slice(&(entry.length() as u16).to_le_bytes());
        block.extend_from_slice(&[entry.name.len() as u8, entry.file_type as u8]);
        block.extend_from_slice(entry.name);
        block.resize(last + entry.length(), 0);
    }
    block[last + 4..last + 6].copy_from_slice(&((BLOCK - last) as u16).to_le_bytes());
    let mut padded = vec![0; BLOCK];
    padded[..block.len()].copy_from_slice(&block);
    padded
}

/// Pairs of a hash and a block. In place of its hash, the first holds the capacity and the count.
fn write_slots(area: &mut [u8], slots: &[(u32, u32)]) {
    let capacity = (area.len() / 8) as u16;
    for (place, (hash, block)) in area.chunks_exact_mut(8).zip(slots) {
        place[..4].copy_from_slice(&hash.to_le_bytes());
        place[4..].copy_from_slice(&block.to_le_bytes());
    }
    area[..2].copy_from_slice(&capacity.to_le_bytes());
    area[2..4].copy_from_slice(&(slots.len() as u16).to_le_bytes());
}
