//! Writes one tar member as an inode.

use std::ffi::CString;
use std::io::{self, Read};

use super::disk::{BLOCK, ZEROS};
use super::ext4::directory::FileType;
use super::ext4::{Extent, Filesystem, Ino, Inode};
use super::invalid;
use super::tar_reader::{Attributes, Kind, Time};

const LARGEST_FILE: u64 = u32::MAX as u64 * BLOCK as u64;
/// A shorter target is kept in the inode itself.
const SHORTEST_STORED_TARGET: usize = 60;
const WINDOW: usize = 256 * BLOCK;

/// An inode with one link and no contents. A directory gets its blocks and its count of links when the layer ends.
pub fn blank(format: u32, attributes: &Attributes) -> Inode {
    let mut inode = Inode::default();
    inode.mode = format as u16;
    inode.links = 1;
    inode.extra_size = 32;
    describe(&mut inode, attributes);
    inode
}

/// Creates anything but a hard link. `contents` gives a file's stored bytes.
pub fn create(
    fs: &mut Filesystem,
    kind: &Kind,
    attributes: &Attributes,
    contents: &mut impl Read,
) -> io::Result<(Ino, FileType)> {
    let (file_type, format) = match kind {
        Kind::File { .. } | Kind::HardLink(_) => (FileType::Regular, libc::S_IFREG),
        Kind::Directory => (FileType::Directory, libc::S_IFDIR),
        Kind::Symlink(_) => (FileType::Symlink, libc::S_IFLNK | 0o777),
        Kind::CharacterDevice(..) => (FileType::CharacterDevice, libc::S_IFCHR),
        Kind::BlockDevice(..) => (FileType::BlockDevice, libc::S_IFBLK),
        Kind::Fifo => (FileType::Fifo, libc::S_IFIFO),
    };
    let ino = fs.allocate_inode(file_type == FileType::Directory)?;
    let mut inode = blank(format, attributes);
    match kind {
        Kind::File { size, .. } if *size > LARGEST_FILE => {
            return Err(invalid(format!(
                "a file of {size} bytes is more than ext4 can hold"
            )));
        }
        Kind::File { size, pieces } => {
            let extents = store_pieces(fs, *size, pieces, contents)?;
            fs.set_contents(ino, &mut inode, *size, &extents)?;
        }
        Kind::Symlink(target) => write_target(fs, ino, &mut inode, target)?,
        Kind::CharacterDevice(major, minor) | Kind::BlockDevice(major, minor) => {
            match (major, minor) {
                (..0x100, ..0x100) => inode.block[0] = major << 8 | minor,
                (..0x1000, ..0x10_0000) => {
                    inode.block[1] = (minor & 0xff) | major << 8 | (minor & !0xff) << 12
                }
                _ => return Err(invalid(format!("Linux has no device {major}:{minor}"))),
            }
            fs.write_inode(ino, &inode)?;
        }
        Kind::Directory | Kind::Fifo | Kind::HardLink(_) => fs.write_inode(ino, &inode)?,
    }
    write_xattrs(fs, ino, attributes)?;
    Ok((ino, file_type))
}

/// Replaces the attributes of a directory that is already there.
pub fn update(fs: &mut Filesystem, ino: Ino, attributes: &Attributes) -> io::Result<()> {
    let mut inode = fs.read_inode(ino)?;
    inode.mode &= libc::S_IFMT as u16;
    describe(&mut inode, attributes);
    fs.clear_xattrs(ino, &mut inode)?;
    fs.write_inode(ino, &inode)?;
    write_xattrs(fs, ino, attributes)
}

pub fn read_target(fs: &Filesystem, ino: Ino) -> io::Result<Vec<u8>> {
    let inode = fs.read_inode(ino)?;
    let mut target = match inode.size as usize {
        ..SHORTEST_STORED_TARGET => inode
            .block
            .iter()
            .flat_map(|word| word.to_le_bytes())
            .collect(),
        _ => fs.read_contents(ino)?,
    };
    target.truncate(inode.size as usize);
    Ok(target)
}

fn write_target(fs: &mut Filesystem, ino: Ino, inode: &mut Inode, target: &[u8]) -> io::Result<()> {
    if !(1..BLOCK).contains(&target.len()) || target.contains(&0) {
        return Err(invalid(format!(
            "a symbolic link's target must be 1 to {} bytes, none of them NUL",
            BLOCK - 1
        )));
    }
    let mut block = [0; BLOCK];
    block[..target.len()].copy_from_slice(target);
    if target.len() < SHORTEST_STORED_TARGET {
        inode.block = std::array::from_fn(|word| u32::from_le_bytes(block.as_chunks().0[word]));
        inode.size = target.len() as u32;
        return fs.write_inode(ino, inode);
    }
    let mut extents = Vec::new();
    fs.store(0, &block, &mut extents)?;
    fs.set_contents(ino, inode, target.len() as u64, &extents)
}

fn describe(inode: &mut Inode, attributes: &Attributes) {
    inode.mode |= attributes.mode;
    inode.uid = attributes.uid as u16;
    inode.uid_high = (attributes.uid >> 16) as u16;
    inode.gid = attributes.gid as u16;
    inode.gid_high = (attributes.gid >> 16) as u16;
    (inode.atime, inode.atime_extra) = encode_time(attributes.accessed);
    (inode.mtime, inode.mtime_extra) = encode_time(attributes.modified);
    inode.ctime = inode.mtime;
    inode.ctime_extra = inode.mtime_extra;
}

/// Signed seconds, then nanoseconds above two bits that count wraps. It spans 1901 to 2446, and clamps as Linux does.
fn encode_time(time: Time) -> (u32, u32) {
    let seconds = time
        .seconds
        .clamp(i32::MIN.into(), i64::from(i32::MAX) + (3 << 32));
    let wraps = (seconds - i64::from(seconds as i32)) >> 32;
    (seconds as u32, time.nanoseconds << 2 | wraps as u32)
}

fn write_xattrs(fs: &mut Filesystem, ino: Ino, attributes: &Attributes) -> io::Result<()> {
    let kept = attributes.xattrs.iter().filter(|(name, _)| is_kept(name));
    let checked = kept.map(|(name, value)| match CString::new(name.clone()) {
        Ok(text) if name.len() <= 255 && (!name.starts_with(b"system.") || is_acl(value)) => {
            Ok((text, value.clone()))
        }
        _ => Err(invalid(format!(
            "the extended attribute \"{}\" is malformed",
            name.escape_ascii()
        ))),
    });
    let xattrs = checked.collect::<io::Result<Vec<_>>>()?;
    if xattrs.is_empty() {
        Ok(())
    } else {
        fs.set_xattrs(ino, &xattrs)
    }
}

/// Leaves out what Linux has no namespace for, the building host's SELinux labels, and what would steer the overlayfs
/// that a container's root is made of.
fn is_kept(name: &[u8]) -> bool {
    let is_under = |prefix: &str| name.len() > prefix.len() && name.starts_with(prefix.as_bytes());
    match name {
        b"system.posix_acl_access" | b"system.posix_acl_default" => true,
        b"security.selinux" => false,
        _ => {
            (is_under("user.") || is_under("security.") || is_under("trusted."))
                && !is_under("trusted.overlay.")
        }
    }
}

/// Version 2, then entries of a tag, permissions and an id. The library converts it without checking the tags.
fn is_acl(value: &[u8]) -> bool {
    value
        .strip_prefix(&2u32.to_le_bytes())
        .is_some_and(|entries| {
            let is_entry = |entry: &[u8]| {
                matches!(
                    entry,
                    [0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x20, 0, _, _, _, _, _, _]
                )
            };
            !entries.is_empty() && entries.chunks(8).all(is_entry)
        })
}

/// Copies a file through a window of whole blocks, which jumps over the holes between pieces.
fn store_pieces(
    fs: &mut Filesystem,
    size: u64,
    pieces: &[(u64, u64)],
    contents: &mut impl Read,
) -> io::Result<Vec<Extent>> {
    let mut extents = Vec::new();
    let mut window = vec![0; size.min(WINDOW as u64).next_multiple_of(BLOCK as u64) as usize];
    let mut start = 0;
    let mut filled = 0;
    for &(mut offset, length) in pieces {
        let end = offset + length;
        while offset < end {
            if offset - start >= window.len() as u64 {
                drain(
                    fs,
                    start,
                    &mut window[..usize::next_multiple_of(filled, BLOCK)],
                    &mut extents,
                )?;
                start = offset - offset % BLOCK as u64;
            }
            let from = (offset - start) as usize;
            filled = (end - start).min(window.len() as u64) as usize;
            contents.read_exact(&mut window[from..filled])?;
            offset = start + filled as u64;
        }
    }
    drain(
        fs,
        start,
        &mut window[..filled.next_multiple_of(BLOCK)],
        &mut extents,
    )?;
    Ok(extents)
}

/// Stores the blocks that are not all zeros, and clears the window.
fn drain(
    fs: &mut Filesystem,
    offset: u64,
    window: &mut [u8],
    extents: &mut Vec<Extent>,
) -> io::Result<()> {
    let is_hole: Vec<bool> = window.chunks(BLOCK).map(|block| block == ZEROS).collect();
    let mut first = 0;
    for run in is_hole.chunk_by(|left, right| left == right) {
        if !run[0] {
            let blocks = &mut window[first * BLOCK..(first + run.len()) * BLOCK];
            fs.store(offset / BLOCK as u64 + first as u64, blocks, extents)?;
            blocks
                .chunks_mut(BLOCK)
                .for_each(|block| block.copy_from_slice(&ZEROS));
        }
        first += run.len();
    }
    Ok(())
}
