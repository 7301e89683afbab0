//! A file's attributes, as the server writes and reads them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aenv_wire::xdr::{Garbage, Reader, Writer};
use fuser::{FileAttr, FileType, INodeNo, TimeOrNow};

/// `fattr3`. The inode's number is the host's.
pub fn read(reply: &mut Reader) -> Result<FileAttr, Garbage> {
    let kind = match reply.u32()? {
        2 => FileType::Directory,
        3 => FileType::BlockDevice,
        4 => FileType::CharDevice,
        5 => FileType::Symlink,
        6 => FileType::Socket,
        7 => FileType::NamedPipe,
        _ => FileType::RegularFile,
    };
    let perm = reply.u32()? as u16;
    let nlink = reply.u32()?;
    let uid = reply.u32()?;
    let gid = reply.u32()?;
    let size = reply.u64()?;
    let blocks = reply.u64()? / 512;
    let _device_and_filesystem = reply.array::<16>()?;
    Ok(FileAttr {
        ino: INodeNo(reply.u64()?),
        atime: read_time(reply)?,
        mtime: read_time(reply)?,
        ctime: read_time(reply)?,
        crtime: UNIX_EPOCH,
        size,
        blocks,
        kind,
        perm,
        nlink,
        uid,
        gid,
        rdev: 0,
        // Programs size their buffers by it, and each write is a call.
        blksize: 128 << 10,
        flags: 0,
    })
}

/// `post_op_attr`, which the server leaves out only if the file could not be examined.
pub fn read_present(reply: &mut Reader) -> Result<FileAttr, Garbage> {
    reply.optional(read)?.ok_or(Garbage)
}

/// `wcc_data`, of which only the later state is kept.
pub fn read_change(reply: &mut Reader) -> Result<FileAttr, Garbage> {
    reply.optional(Reader::array::<24>)?;
    read_present(reply)
}

fn read_time(reply: &mut Reader) -> Result<SystemTime, Garbage> {
    Ok(UNIX_EPOCH + Duration::new(reply.u32()?.into(), reply.u32()?))
}

/// `sattr3`: what is absent stays as it is.
#[derive(Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<TimeOrNow>,
    pub modified: Option<TimeOrNow>,
}

impl Changes {
    pub fn of_mode(mode: u32) -> Self {
        Self {
            mode: Some(mode & 0o7777),
            ..Self::default()
        }
    }

    pub fn write(&self, out: &mut Writer) {
        for word in [self.mode, self.uid, self.gid] {
            out.bool(word.is_some()).words(word.as_slice());
        }
        out.bool(self.size.is_some());
        if let Some(size) = self.size {
            out.u64(size);
        }
        for time in [self.accessed, self.modified] {
            match time {
                None => out.u32(0),
                Some(TimeOrNow::Now) => out.u32(1),
                Some(TimeOrNow::SpecificTime(time)) => {
                    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
                    let seconds = since.as_secs().try_into().unwrap_or(u32::MAX);
                    out.words(&[2, seconds, since.subsec_nanos()])
                }
            };
        }
    }
}
