//! The part of libext2fs that we call. These layouts are its stable ABI (`libext2fs.so.2`).

use std::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};

pub type Code = c_long;
pub type Ino = u32;

pub const MAGIC_IO_CHANNEL: Code = 2133571333;
pub const MAGIC_IO_MANAGER: Code = 2133571335;
pub const ET_SHORT_READ: Code = 2133571364;

pub const FLAG_RW: c_int = 0x01;
pub const FLAG_DIRTY: c_int = 0x04;
pub const FLAG_MASTER_SB_ONLY: c_int = 0x200;
pub const FLAG_64BITS: c_int = 0x20000;
pub const MKJOURNAL_LAZYINIT: c_int = 0x2;
pub const MKJOURNAL_NO_MNT_CHECK: c_int = 0x4;
pub const BG_INODE_ZEROED: u16 = 0x4;
pub const EXTENT_INSERT_AFTER: c_int = 0x1;
pub const BLOCK_FLAG_READ_ONLY: c_int = 0x8;
pub const HASH_HALF_MD4: u8 = 1;
pub const HASH_HALF_MD4_UNSIGNED: c_int = 4;

/// The leading fields of `struct struct_ext2_filsys`, which only the library allocates.
#[repr(C)]
pub struct Filsys {
    _magic: Code,
    _io: *mut IoChannel,
    pub flags: c_int,
    _device_name: *mut c_char,
    pub superblock: *mut Superblock,
    _block_and_fragment_size: [c_uint; 2],
    pub group_count: u32,
    _descriptor_blocks: c_ulong,
    _descriptors: *mut c_void,
    _inode_blocks_per_group: c_uint,
    _maps_hooks_and_lists: [*mut c_void; 9],
    _stride: u32,
    _original_superblock_and_image_header: [*mut c_void; 2],
    _umask: u32,
    pub now: libc::time_t,
}

/// `struct ext2_super_block`. A field that we leave to the library is named for its offset.
#[repr(C)]
pub struct Superblock {
    pub inodes_count: u32,
    pub blocks_count: u32,
    _0x08: [u8; 0x10],
    pub log_block_size: u32,
    _0x1c: [u8; 0x1a],
    pub max_mount_count: i16,
    _0x38: [u8; 4],
    pub errors: u16,
    _0x3e: [u8; 2],
    pub last_check: u32,
    _0x44: [u8; 8],
    pub revision: u32,
    _0x50: [u8; 8],
    pub inode_size: u16,
    _0x5a: [u8; 2],
    pub compatible_features: u32,
    pub incompatible_features: u32,
    pub read_only_features: u32,
    pub uuid: [u8; 16],
    _0x78: [u8; 0x74],
    pub hash_seed: [u32; 4],
    pub hash_version: u8,
    _0xfd: [u8; 3],
    pub default_mount_options: u32,
    _0x104: [u8; 4],
    pub made_at: u32,
    _0x10c: [u8; 0x54],
    pub flags: u32,
    _0x164: [u8; 0x10],
    pub log_groups_per_flex: u8,
    _0x175: [u8; 0x28b],
}

/// `struct ext2_inode_large`, and the room for extended attributes that follows it.
#[repr(C)]
#[derive(Clone, Default)]
pub struct Inode {
    pub mode: u16,
    pub uid: u16,
    pub size: u32,
    pub atime: u32,
    pub ctime: u32,
    pub mtime: u32,
    _dtime: u32,
    pub gid: u16,
    pub links: u16,
    /// In sectors of 512 bytes.
    pub sectors: u32,
    pub flags: u32,
    _version: u32,
    pub block: [u32; 15],
    _generation: u32,
    _xattr_block: u32,
    pub size_high: u32,
    _fragment: u32,
    _high_halves: [u16; 2],
    pub uid_high: u16,
    pub gid_high: u16,
    _checksum: u32,
    pub extra_size: u16,
    _checksum_high: u16,
    pub ctime_extra: u32,
    pub mtime_extra: u32,
    pub atime_extra: u32,
    _later_fields: [u32; 4],
    pub inline_xattrs: [u32; 24],
}

const _: () = assert!(size_of::<Superblock>() == 1024 && size_of::<Inode>() == 256);
const _: () = assert!(
    cfg!(target_endian = "little"),
    "on-disk structures are filled in the host's byte order"
);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Extent {
    pub physical: u64,
    pub logical: u64,
    pub length: u32,
    pub flags: u32,
}

#[repr(C)]
pub struct IoChannel {
    pub magic: Code,
    pub manager: *const IoManager,
    pub name: *const c_char,
    pub block_size: c_int,
    _error_hooks: [*mut c_void; 2],
    pub references: c_int,
    _flags: c_int,
    _reserved: [c_long; 14],
    pub private_data: *mut c_void,
    _app_data: *mut c_void,
    _align: c_int,
}

pub type ReadBlocks = unsafe extern "C" fn(*mut IoChannel, u64, c_int, *mut c_void) -> Code;
pub type WriteBlocks = unsafe extern "C" fn(*mut IoChannel, u64, c_int, *const c_void) -> Code;

#[repr(C)]
pub struct IoManager {
    pub magic: Code,
    pub name: *const c_char,
    pub open: unsafe extern "C" fn(*const c_char, c_int, *mut *mut IoChannel) -> Code,
    pub close: unsafe extern "C" fn(*mut IoChannel) -> Code,
    pub set_block_size: unsafe extern "C" fn(*mut IoChannel, c_int) -> Code,
    pub read: ReadBlocks,
    pub write: WriteBlocks,
    pub flush: unsafe extern "C" fn(*mut IoChannel) -> Code,
    /// Optional operations and reserved space. Without `read_blk64` the library calls `read`.
    pub absent: [usize; 22],
}

pub type BlockVisitor =
    unsafe extern "C" fn(*mut Filsys, *mut u64, i64, u64, c_int, *mut c_void) -> c_int;

#[link(name = "ext2fs", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {
    pub fn initialize_ext2_error_table();
    pub fn ext2fs_initialize(
        name: *const c_char,
        flags: c_int,
        parameters: *mut Superblock,
        manager: *const IoManager,
        fs: *mut *mut Filsys,
    ) -> Code;
    pub fn ext2fs_open(
        name: *const c_char,
        flags: c_int,
        superblock: c_int,
        block_size: c_uint,
        manager: *const IoManager,
        fs: *mut *mut Filsys,
    ) -> Code;
    pub fn ext2fs_allocate_tables(fs: *mut Filsys) -> Code;
    pub fn ext2fs_add_journal_inode2(fs: *mut Filsys, blocks: u32, goal: u64, flags: c_int)
    -> Code;
    pub fn ext2fs_bg_flags_set(fs: *mut Filsys, group: u32, flags: u16);
    pub fn ext2fs_group_desc_csum_set(fs: *mut Filsys, group: u32);
    pub fn ext2fs_read_bitmaps(fs: *mut Filsys) -> Code;
    pub fn ext2fs_write_bitmaps(fs: *mut Filsys) -> Code;
    pub fn ext2fs_flush(fs: *mut Filsys) -> Code;
    pub fn ext2fs_free(fs: *mut Filsys);

    pub fn ext2fs_new_inode(
        fs: *mut Filsys,
        near: Ino,
        mode: c_int,
        map: *mut c_void,
        ino: *mut Ino,
    ) -> Code;
    pub fn ext2fs_inode_alloc_stats2(fs: *mut Filsys, ino: Ino, in_use: c_int, is_directory: c_int);
    pub fn ext2fs_read_inode_full(
        fs: *mut Filsys,
        ino: Ino,
        inode: *mut Inode,
        size: c_int,
    ) -> Code;
    pub fn ext2fs_write_inode_full(
        fs: *mut Filsys,
        ino: Ino,
        inode: *const Inode,
        size: c_int,
    ) -> Code;

    pub fn ext2fs_new_range(
        fs: *mut Filsys,
        flags: c_int,
        goal: u64,
        wanted: u64,
        map: *mut c_void,
        start: *mut u64,
        length: *mut u64,
    ) -> Code;
    pub fn ext2fs_block_alloc_stats_range(fs: *mut Filsys, start: u64, length: u32, in_use: c_int);
    pub fn ext2fs_block_iterate3(
        fs: *mut Filsys,
        ino: Ino,
        flags: c_int,
        scratch: *mut c_char,
        visitor: BlockVisitor,
        data: *mut c_void,
    ) -> Code;

    pub fn ext2fs_extent_open2(
        fs: *mut Filsys,
        ino: Ino,
        inode: *mut Inode,
        handle: *mut *mut c_void,
    ) -> Code;
    pub fn ext2fs_extent_insert(handle: *mut c_void, flags: c_int, extent: *const Extent) -> Code;
    pub fn ext2fs_extent_fix_parents(handle: *mut c_void) -> Code;
    pub fn ext2fs_extent_free(handle: *mut c_void);

    pub fn ext2fs_xattrs_open(fs: *mut Filsys, ino: Ino, handle: *mut *mut c_void) -> Code;
    pub fn ext2fs_xattr_set(
        handle: *mut c_void,
        name: *const c_char,
        value: *const u8,
        length: usize,
    ) -> Code;
    pub fn ext2fs_xattrs_close(handle: *mut *mut c_void) -> Code;
    pub fn ext2fs_free_ext_attr(fs: *mut Filsys, ino: Ino, inode: *mut Inode) -> Code;

    pub fn ext2fs_dirhash(
        version: c_int,
        name: *const u8,
        length: c_int,
        seed: *const u32,
        hash: *mut u32,
        minor_hash: *mut u32,
    ) -> Code;
}

#[link(name = "com_err", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {
    pub fn error_message(code: Code) -> *const c_char;
}
