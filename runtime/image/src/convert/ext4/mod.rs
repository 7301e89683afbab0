//! A safe handle on one ext4 filesystem: inodes, blocks and extended attributes, but not names.
//!
//! The UUID, the hash seed and the clock are fixed, so the same calls give the same bytes.

#![allow(unsafe_code)]

mod channel;
pub mod directory;
mod ffi;

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_int, c_void};
use std::io;
use std::ptr::null_mut;
use std::rc::Rc;

use self::channel::{Device, MANAGER};
use self::ffi::*;
pub use self::ffi::{Extent, Ino, Inode};
use super::disk::{BLOCK, Disk};

pub const ROOT: Ino = 2;
const FIRST_FREE_INODE: Ino = 11;

const UUID: [u8; 16] = *b"\x8f\x3a\x61\xc2\x5d\x07\x4e\x19\xa6\x4b\xd0\x72\x9e\x15\xc8\x33";
const HASH_SEED: [u32; 4] = [0x6c1f_93a7, 0x2be4_0d58, 0xd97a_41c6, 0x05b8_e27f];
/// Zero would tell the library to read the real clock.
const NOW: u32 = 1;
const JOURNAL_BLOCKS: u32 = 16384;
const LONGEST_EXTENT: u64 = 32768;
const EXTENTS_FLAG: u32 = 0x80000;

/// `ext_attr`, `dir_index`. With no `resize_inode`, the kernel turns on `meta_bg` when it grows.
const COMPATIBLE_FEATURES: u32 = 0x8 | 0x20;
/// `filetype`, `extent`, `flex_bg`.
const INCOMPATIBLE_FEATURES: u32 = 0x2 | 0x40 | 0x200;
/// `sparse_super`, `large_file`, `huge_file`, `uninit_bg`, `dir_nlink`, `extra_isize`.
const READ_ONLY_FEATURES: u32 = 0x1 | 0x2 | 0x8 | 0x10 | 0x20 | 0x40;
const UNSIGNED_HASHES: u32 = 0x2;
const ERRORS_REMOUNT_READ_ONLY: u16 = 2;
const MOUNT_WITH_XATTRS_AND_ACLS: u32 = 0x4 | 0x8;

pub struct Filesystem {
    /// Null until the library has opened the filesystem.
    raw: *mut Filsys,
    device: Rc<Device>,
    /// Searches go on from the last result, so that filling the filesystem takes linear time.
    next_block: u64,
    last_inode: Ino,
}

impl Filesystem {
    /// Makes a filesystem on a disk of zeros. The caller writes the root directory, whose inode is allocated.
    pub fn create(disk: Disk) -> io::Result<Self> {
        let mut fs = Self::attach(disk);
        // SAFETY: the superblock holds only integers. The library returns a valid handle or an error, on which we stop.
        unsafe {
            let mut wanted: Superblock = std::mem::zeroed();
            wanted.blocks_count = (crate::FILESYSTEM_BYTES / BLOCK as u64) as u32;
            wanted.inodes_count = wanted.blocks_count / 4;
            wanted.log_block_size = 2;
            wanted.revision = 1;
            wanted.inode_size = size_of::<Inode>() as u16;
            wanted.log_groups_per_flex = 4;
            wanted.compatible_features = COMPATIBLE_FEATURES;
            wanted.incompatible_features = INCOMPATIBLE_FEATURES;
            wanted.read_only_features = READ_ONLY_FEATURES;
            let code = ext2fs_initialize(
                c"image".as_ptr(),
                FLAG_RW | FLAG_64BITS,
                &mut wanted,
                MANAGER,
                &mut fs.raw,
            );
            fs.check(code)?;

            (*fs.raw).now = NOW.into();
            let superblock = &mut *(*fs.raw).superblock;
            superblock.made_at = NOW;
            superblock.last_check = NOW;
            superblock.max_mount_count = -1;
            superblock.uuid = UUID;
            superblock.hash_seed = HASH_SEED;
            superblock.hash_version = HASH_HALF_MD4;
            superblock.flags = UNSIGNED_HASHES;
            superblock.errors = ERRORS_REMOUNT_READ_ONLY;
            superblock.default_mount_options = MOUNT_WITH_XATTRS_AND_ACLS;

            fs.check(ext2fs_allocate_tables(fs.raw))?;
            // The disk reads as zeros, and saying so spares every sandbox the kernel's background zeroing.
            for group in 0..(*fs.raw).group_count {
                ext2fs_bg_flags_set(fs.raw, group, BG_INODE_ZEROED);
                ext2fs_group_desc_csum_set(fs.raw, group);
            }
            for ino in 1..FIRST_FREE_INODE {
                ext2fs_inode_alloc_stats2(fs.raw, ino, 1, (ino == ROOT).into());
            }
            let flags = MKJOURNAL_LAZYINIT | MKJOURNAL_NO_MNT_CHECK;
            fs.check(ext2fs_add_journal_inode2(
                fs.raw,
                JOURNAL_BLOCKS,
                u64::MAX,
                flags,
            ))?;
        }
        Ok(fs)
    }

    /// Opens a filesystem that [`Filesystem::create`] made.
    pub fn open(disk: Disk) -> io::Result<Self> {
        let mut fs = Self::attach(disk);
        let flags = FLAG_RW | FLAG_64BITS | FLAG_MASTER_SB_ONLY;
        // SAFETY: the library returns a valid handle or an error, on which we stop.
        unsafe {
            let code = ext2fs_open(c"image".as_ptr(), flags, 0, 0, MANAGER, &mut fs.raw);
            fs.check(code)?;
            (*fs.raw).now = NOW.into();
            fs.check(ext2fs_read_bitmaps(fs.raw))?;
        }
        Ok(fs)
    }

    fn attach(disk: Disk) -> Self {
        let device = Rc::new(Device {
            disk: RefCell::new(disk),
            failure: Cell::new(None),
        });
        channel::select(&device);
        // SAFETY: it only registers the library's messages.
        unsafe { initialize_ext2_error_table() };
        Self {
            raw: null_mut(),
            device,
            next_block: 0,
            last_inode: ROOT,
        }
    }

    /// Writes out everything that the library holds, and gives the disk back.
    pub fn close(self) -> io::Result<Disk> {
        // SAFETY: the handle is open.
        unsafe {
            (*self.raw).flags |= FLAG_DIRTY;
            self.check(ext2fs_write_bitmaps(self.raw))?;
            self.check(ext2fs_flush(self.raw))?;
        }
        let device = Rc::clone(&self.device);
        drop(self);
        Ok(Rc::into_inner(device)
            .expect("only the filesystem shared its device")
            .disk
            .into_inner())
    }

    pub fn allocate_inode(&mut self, is_directory: bool) -> io::Result<Ino> {
        let mut ino = 0;
        // SAFETY: the handle is open, and a null map means the filesystem's own.
        unsafe {
            self.check(ext2fs_new_inode(
                self.raw,
                self.last_inode,
                0,
                null_mut(),
                &mut ino,
            ))?;
            ext2fs_inode_alloc_stats2(self.raw, ino, 1, is_directory.into());
        }
        self.last_inode = ino;
        Ok(ino)
    }

    /// Frees an inode and all that it holds.
    pub fn free_inode(&mut self, ino: Ino) -> io::Result<()> {
        let mut inode = self.read_inode(ino)?;
        self.clear_xattrs(ino, &mut inode)?;
        self.free_blocks(ino, &mut inode)?;
        let is_directory = u32::from(inode.mode) & libc::S_IFMT == libc::S_IFDIR;
        // SAFETY: the handle is open, and the inode was just read, so its number is in range.
        unsafe { ext2fs_inode_alloc_stats2(self.raw, ino, -1, is_directory.into()) };
        self.write_inode(ino, &Inode::default())
    }

    pub fn read_inode(&self, ino: Ino) -> io::Result<Inode> {
        let mut inode = Inode::default();
        // SAFETY: the handle is open, and the size is the buffer's.
        self.check(unsafe {
            ext2fs_read_inode_full(self.raw, ino, &mut inode, size_of::<Inode>() as c_int)
        })?;
        Ok(inode)
    }

    pub fn write_inode(&mut self, ino: Ino, inode: &Inode) -> io::Result<()> {
        // SAFETY: the handle is open, and the size is the buffer's.
        self.check(unsafe {
            ext2fs_write_inode_full(self.raw, ino, inode, size_of::<Inode>() as c_int)
        })
    }

    /// Stores whole blocks that belong at block `logical` of a file, and adds where they went to `extents`.
    pub fn store(
        &mut self,
        mut logical: u64,
        mut blocks: &[u8],
        extents: &mut Vec<Extent>,
    ) -> io::Result<()> {
        while !blocks.is_empty() {
            let wanted = LONGEST_EXTENT.min((blocks.len() / BLOCK) as u64);
            let mut physical = 0;
            let mut length = 0;
            // SAFETY: the handle is open, and a null map means the filesystem's own.
            unsafe {
                let goal = self.next_block;
                self.check(ext2fs_new_range(
                    self.raw,
                    0,
                    goal,
                    wanted,
                    null_mut(),
                    &mut physical,
                    &mut length,
                ))?;
                ext2fs_block_alloc_stats_range(self.raw, physical, length as u32, 1);
            }
            self.next_block = physical + length;
            let (now, later) = blocks.split_at(length as usize * BLOCK);
            self.device.disk.borrow_mut().write_data(physical, now)?;
            match extents.last_mut() {
                Some(last)
                    if last.physical + u64::from(last.length) == physical
                        && last.logical + u64::from(last.length) == logical
                        && u64::from(last.length) + length <= LONGEST_EXTENT =>
                {
                    last.length += length as u32;
                }
                _ => extents.push(Extent {
                    physical,
                    logical,
                    length: length as u32,
                    flags: 0,
                }),
            }
            logical += length;
            blocks = later;
        }
        Ok(())
    }

    /// Gives an inode that has no blocks these extents, which are in order, and this size. It also writes the inode.
    pub fn set_contents(
        &mut self,
        ino: Ino,
        inode: &mut Inode,
        size: u64,
        extents: &[Extent],
    ) -> io::Result<()> {
        inode.size = size as u32;
        inode.size_high = (size >> 32) as u32;
        inode.sectors +=
            extents.iter().map(|extent| extent.length).sum::<u32>() * (BLOCK / 512) as u32;
        let mut handle = null_mut();
        // SAFETY: the filesystem is open, and `inode`, which the handle points into, outlives the handle.
        unsafe {
            self.check(ext2fs_extent_open2(self.raw, ino, inode, &mut handle))?;
            let inserted = extents.iter().try_for_each(|extent| {
                self.check(ext2fs_extent_insert(handle, EXTENT_INSERT_AFTER, extent))?;
                self.check(ext2fs_extent_fix_parents(handle))
            });
            ext2fs_extent_free(handle);
            inserted?;
        }
        self.write_inode(ino, inode)
    }

    /// The blocks of a directory or a long symbolic link, which have no holes.
    pub fn read_contents(&self, ino: Ino) -> io::Result<Vec<u8>> {
        let mut contents = Vec::new();
        for (_, physical) in self
            .blocks(ino)?
            .into_iter()
            .filter(|(logical, _)| *logical >= 0)
        {
            let start = contents.len();
            contents.resize(start + BLOCK, 0);
            self.device
                .disk
                .borrow()
                .read(physical * BLOCK as u64, &mut contents[start..])?;
        }
        Ok(contents)
    }

    /// Frees an inode's blocks. The caller writes the inode.
    pub fn free_blocks(&mut self, ino: Ino, inode: &mut Inode) -> io::Result<()> {
        if inode.flags & EXTENTS_FLAG == 0 {
            return Ok(());
        }
        let blocks = self.blocks(ino)?;
        for run in blocks.chunk_by(|(_, left), (_, right)| left + 1 == *right) {
            // SAFETY: the handle is open, and the library checks the range.
            unsafe { ext2fs_block_alloc_stats_range(self.raw, run[0].1, run.len() as u32, -1) };
        }
        inode.sectors -= (blocks.len() * (BLOCK / 512)) as u32;
        inode.flags &= !EXTENTS_FLAG;
        inode.block = [0; 15];
        Ok(())
    }

    /// Logical and physical numbers, in order. Blocks of the extent tree have a negative logical number.
    fn blocks(&self, ino: Ino) -> io::Result<Vec<(i64, u64)>> {
        unsafe extern "C" fn visit(
            _: *mut Filsys,
            at: *mut u64,
            logical: i64,
            _: u64,
            _: c_int,
            all: *mut c_void,
        ) -> c_int {
            // SAFETY: `all` is the vector below, and the library passes a pointer to a block's number.
            unsafe { (*all.cast::<Vec<(i64, u64)>>()).push((logical, *at)) };
            0
        }
        let mut blocks: Vec<(i64, u64)> = Vec::new();
        let all = (&raw mut blocks).cast();
        // SAFETY: the handle is open, and the vector outlives the call.
        self.check(unsafe {
            ext2fs_block_iterate3(self.raw, ino, BLOCK_FLAG_READ_ONLY, null_mut(), visit, all)
        })?;
        Ok(blocks)
    }

    /// Sets the extended attributes of an inode that has been written and has none.
    pub fn set_xattrs(&mut self, ino: Ino, xattrs: &[(CString, Vec<u8>)]) -> io::Result<()> {
        let mut handle = null_mut();
        // SAFETY: the filesystem is open, and the library copies each name and value.
        unsafe {
            self.check(ext2fs_xattrs_open(self.raw, ino, &mut handle))?;
            let written = xattrs.iter().try_for_each(|(name, value)| {
                self.check(ext2fs_xattr_set(
                    handle,
                    name.as_ptr(),
                    value.as_ptr(),
                    value.len(),
                ))
                .map_err(|error| {
                    io::Error::new(
                        error.kind(),
                        format!("extended attribute {name:?}: {error}"),
                    )
                })
            });
            ext2fs_xattrs_close(&mut handle);
            written
        }
    }

    /// Drops an inode's extended attributes. The caller writes the inode.
    pub fn clear_xattrs(&mut self, ino: Ino, inode: &mut Inode) -> io::Result<()> {
        inode.inline_xattrs = [0; 24];
        // SAFETY: the handle is open, and the inode is a whole one.
        self.check(unsafe { ext2fs_free_ext_attr(self.raw, ino, inode) })
    }

    /// Anything that the library refuses is the layer's fault. A failure of the disk keeps its own kind.
    fn check(&self, code: Code) -> io::Result<()> {
        if code == 0 {
            return Ok(());
        }
        Err(self.device.failure.take().unwrap_or_else(|| {
            // SAFETY: the library returns a string for every code.
            let message = unsafe { CStr::from_ptr(error_message(code)) };
            super::invalid(message.to_string_lossy())
        }))
    }
}

impl Drop for Filesystem {
    fn drop(&mut self) {
        if !self.raw.is_null() {
            // SAFETY: the handle is open and is never used again. The device is dropped after it.
            unsafe { ext2fs_free(self.raw) };
        }
    }
}

/// The hash by which a directory's index finds a name.
fn name_hash(name: &[u8]) -> u32 {
    let mut hash = 0;
    let mut minor = 0;
    let seed = HASH_SEED;
    // SAFETY: the length is the name's, and the call fails only for an unknown version.
    unsafe {
        ext2fs_dirhash(
            HASH_HALF_MD4_UNSIGNED,
            name.as_ptr(),
            name.len() as c_int,
            seed.as_ptr(),
            &mut hash,
            &mut minor,
        )
    };
    hash
}
