//! The parts of the kernel's ublk interface (`linux/ublk_cmd.h`) that the server uses.

const fn request(direction: u32, number: u32, size: u32) -> u32 {
    (direction << 30) | (size << 16) | ((b'u' as u32) << 8) | number
}

const READS: u32 = 2;
const READS_AND_WRITES: u32 = 3;

pub const GET_DEV_INFO: u32 = request(READS, 0x02, 32);
pub const ADD_DEV: u32 = request(READS_AND_WRITES, 0x04, 32);
pub const DEL_DEV: u32 = request(READS_AND_WRITES, 0x05, 32);
pub const START_DEV: u32 = request(READS_AND_WRITES, 0x06, 32);
pub const STOP_DEV: u32 = request(READS_AND_WRITES, 0x07, 32);
pub const SET_PARAMS: u32 = request(READS_AND_WRITES, 0x08, 32);
pub const START_USER_RECOVERY: u32 = request(READS_AND_WRITES, 0x10, 32);
pub const END_USER_RECOVERY: u32 = request(READS_AND_WRITES, 0x11, 32);
pub const GET_FEATURES: u32 = request(READS, 0x13, 32);
pub const DEL_DEV_ASYNC: u32 = request(READS, 0x14, 32);
pub const FETCH_REQ: u32 = request(READS_AND_WRITES, 0x20, 16);
pub const COMMIT_AND_FETCH_REQ: u32 = request(READS_AND_WRITES, 0x21, 16);

pub const F_USER_RECOVERY: u64 = 1 << 3;
pub const F_USER_RECOVERY_REISSUE: u64 = 1 << 4;
pub const F_CMD_IOCTL_ENCODE: u64 = 1 << 6;
pub const F_USER_COPY: u64 = 1 << 7;
pub const F_NO_AUTO_PART_SCAN: u64 = 1 << 18;

pub const OP_READ: u8 = 0;
pub const OP_WRITE: u8 = 1;
pub const OP_FLUSH: u8 = 2;
pub const OP_DISCARD: u8 = 3;
pub const OP_WRITE_ZEROES: u8 = 5;

pub const PARAM_BASIC: u32 = 1;
pub const PARAM_DISCARD: u32 = 2;
pub const ATTR_READ_ONLY: u32 = 1;

/// Where the data of a request in the first queue is, in the character device.
pub fn data_position(tag: u16) -> u64 {
    0x8000_0000 + (u64::from(tag) << 25)
}

/// A struct that the kernel may overwrite.
///
/// # Safety
/// Every pattern of bytes must be a value of the type.
pub unsafe trait Plain: Copy {}

// SAFETY: it has no bytes.
unsafe impl Plain for () {}
// SAFETY: it is an integer.
unsafe impl Plain for u64 {}
// SAFETY: it holds only integers.
unsafe impl Plain for DeviceInfo {}
// SAFETY: it holds only integers.
unsafe impl Plain for Params {}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct DeviceInfo {
    pub queues: u16,
    pub queue_depth: u16,
    pub state: u16,
    pub pad0: u16,
    pub max_io_bytes: u32,
    pub id: u32,
    pub server_pid: i32,
    pub pad1: u32,
    pub flags: u64,
    /// The kernel only keeps this for the server.
    pub server_flags: u64,
    pub owner: [u32; 2],
    pub reserved: [u64; 2],
}

/// `ublk_params` as far as its basic and discard parts.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Params {
    pub len: u32,
    pub types: u32,
    pub attrs: u32,
    pub logical_block_shift: u8,
    pub physical_block_shift: u8,
    pub optimal_io_shift: u8,
    pub minimal_io_shift: u8,
    pub max_sectors: u32,
    pub chunk_sectors: u32,
    pub sectors: u64,
    pub virt_boundary_mask: u64,
    pub discard_alignment: u32,
    pub discard_granularity: u32,
    pub max_discard_sectors: u32,
    pub max_write_zeroes_sectors: u32,
    pub max_discard_segments: u16,
    pub reserved: [u16; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct IoDescriptor {
    pub op_and_flags: u32,
    pub sectors: u32,
    pub start_sector: u64,
    pub address: u64,
}

const _: () = assert!(
    size_of::<DeviceInfo>() == 64 && size_of::<Params>() == 64 && size_of::<IoDescriptor>() == 24
);

/// `ublksrv_ctrl_cmd`, about a whole device.
pub fn control_command(id: u32, address: u64, len: u16, data: u64) -> [u8; 80] {
    let mut command = [0; 80];
    command[0..4].copy_from_slice(&id.to_ne_bytes());
    command[4..6].copy_from_slice(&u16::MAX.to_ne_bytes());
    command[6..8].copy_from_slice(&len.to_ne_bytes());
    command[8..16].copy_from_slice(&address.to_ne_bytes());
    command[16..24].copy_from_slice(&data.to_ne_bytes());
    command
}

/// `ublksrv_io_cmd`, for the first queue.
pub fn io_command(tag: u16, result: i32) -> [u8; 16] {
    let mut command = [0; 16];
    command[2..4].copy_from_slice(&tag.to_ne_bytes());
    command[4..8].copy_from_slice(&result.to_ne_bytes());
    command
}
