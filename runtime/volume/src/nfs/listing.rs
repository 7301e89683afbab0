//! READDIR and READDIRPLUS.

use std::mem::MaybeUninit;

use aenv_wire::volume::MAX_IO_BYTES;
use rustix::fs::{OFlags, RawDir, SeekFrom, seek};

use super::attributes::WriteAttributes;
use super::handle::Name;
use super::procedures::Call;
use super::xdr::{Result, TOO_SMALL};
use crate::tree::open_below;

/// The end of the list, and whether it is the end of the directory.
const TAIL_BYTES: usize = 8;

/// Cookies are the host filesystem's own positions, which stay valid while names come and go.
pub fn list(call: &mut Call, with_details: bool) -> Result<()> {
    let dir = call.node()?;
    let cookie = call.args.u64()?;
    let _verifier = call.args.u64()?;
    if with_details {
        let _bytes_of_names = call.args.u32()?;
    }
    let limit = call.out.0.len() + call.args.u32()?.min(MAX_IO_BYTES) as usize;

    let opened = open_below(&dir.fd, ".", OFlags::DIRECTORY)?;
    seek(&opened, SeekFrom::Start(cookie))?;
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut entries = RawDir::new(opened, &mut buffer);
    let first_entry = call.out.attributes_after(&dir).u64(0).0.len();
    let is_whole = call.caller.act(|| {
        while let Some(entry) = entries.next().transpose()? {
            let start = call.out.0.len();
            let name = entry.file_name().to_bytes();
            call.out
                .bool(true)
                .u64(entry.ino())
                .bytes(name)
                .u64(entry.next_entry_cookie());
            if with_details {
                match Name::new(name)
                    .and_then(|name| dir.child(name))
                    .and_then(|child| Ok((child.handle()?, child)))
                {
                    Ok((handle, child)) => call
                        .out
                        .bool(true)
                        .attributes(&child)
                        .bool(true)
                        .bytes(&handle),
                    Err(_) => call.out.bool(false).bool(false),
                };
            }
            if call.out.0.len() + TAIL_BYTES > limit {
                call.out.0.truncate(start);
                return if start == first_entry {
                    Err(TOO_SMALL)
                } else {
                    Ok(false)
                };
            }
        }
        Ok(true)
    })?;
    call.out.bool(false).bool(is_whole);
    Ok(())
}
