//! Lets libext2fs read and write a [`Disk`].

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int, c_void};
use std::io;

use super::ffi::{self, Code, IoChannel, IoManager};
use crate::convert::disk::Disk;

/// A disk, and the cause of its last failure, which the library can only report as a number.
pub struct Device {
    pub disk: RefCell<Disk>,
    pub failure: Cell<Option<io::Error>>,
}

thread_local! {
    /// The library gives `open` only a name, so the device reaches it this way.
    static OPENING: Cell<*const Device> = const { Cell::new(std::ptr::null()) };
}

pub const MANAGER: &IoManager = &IoManager {
    magic: ffi::MAGIC_IO_MANAGER,
    name: c"overlaybd".as_ptr(),
    open,
    close,
    set_block_size,
    read,
    write,
    flush,
    absent: [0; 22],
};

/// Chooses the device of the next channel that this thread opens. It must outlive that channel, and not move.
pub fn select(device: &Device) {
    OPENING.set(device);
}

unsafe extern "C" fn open(
    _name: *const c_char,
    _flags: c_int,
    opened: *mut *mut IoChannel,
) -> Code {
    // SAFETY: every field is an integer or a raw pointer, for which zero is valid.
    let mut channel: Box<IoChannel> = Box::new(unsafe { std::mem::zeroed() });
    channel.magic = ffi::MAGIC_IO_CHANNEL;
    channel.manager = MANAGER;
    channel.name = MANAGER.name;
    channel.block_size = 1024;
    channel.references = 1;
    channel.private_data = OPENING.get().cast_mut().cast();
    // SAFETY: the library passes the place for the result.
    unsafe { opened.write(Box::into_raw(channel)) };
    0
}

unsafe extern "C" fn close(channel: *mut IoChannel) -> Code {
    // SAFETY: the channel came from `open`, and the library does not use it after its last reference goes.
    unsafe {
        (*channel).references -= 1;
        if (*channel).references == 0 {
            drop(Box::from_raw(channel));
        }
    }
    0
}

unsafe extern "C" fn set_block_size(channel: *mut IoChannel, size: c_int) -> Code {
    // SAFETY: the channel came from `open`.
    unsafe { (*channel).block_size = size };
    0
}

unsafe extern "C" fn flush(_channel: *mut IoChannel) -> Code {
    0
}

unsafe extern "C" fn read(
    channel: *mut IoChannel,
    block: u64,
    count: c_int,
    data: *mut c_void,
) -> Code {
    // SAFETY: the channel came from `open`, and the library's buffer holds the bytes that it asks for.
    unsafe {
        transfer(channel, block, count, |disk, offset, length| {
            data.write_bytes(0, length);
            disk.read(offset, std::slice::from_raw_parts_mut(data.cast(), length))
        })
    }
}

unsafe extern "C" fn write(
    channel: *mut IoChannel,
    block: u64,
    count: c_int,
    data: *const c_void,
) -> Code {
    // SAFETY: the channel came from `open`, and the library's buffer holds the bytes that it writes.
    unsafe {
        transfer(channel, block, count, |disk, offset, length| {
            disk.write_metadata(offset, std::slice::from_raw_parts(data.cast(), length))
        })
    }
}

/// # Safety
/// `channel` came from `open`, and its device is alive.
unsafe fn transfer(
    channel: *mut IoChannel,
    block: u64,
    count: c_int,
    action: impl FnOnce(&mut Disk, u64, usize) -> io::Result<()>,
) -> Code {
    // SAFETY: the caller's promise.
    let (device, block_size) = unsafe {
        (
            &*(*channel).private_data.cast::<Device>(),
            (*channel).block_size as usize,
        )
    };
    // A negative count is a number of bytes.
    let length = count.unsigned_abs() as usize * if count < 0 { 1 } else { block_size };
    match action(
        &mut device.disk.borrow_mut(),
        block * block_size as u64,
        length,
    ) {
        Ok(()) => 0,
        Err(error) => {
            device.failure.set(Some(error));
            ffi::ET_SHORT_READ
        }
    }
}
