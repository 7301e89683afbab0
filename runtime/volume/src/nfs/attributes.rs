//! A file's attributes: reporting them, and changing them.

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT,
    Uid,
};

use super::caller::{Caller, read_id};
use super::handle::Node;
use super::xdr::{Failure, Reader, Result, Writer};
use crate::tree::{path_of, reopen_file, type_of};

pub trait WriteAttributes {
    /// `fattr3`, as the file was when it was opened.
    fn attributes(&mut self, node: &Node) -> &mut Self;
    /// `post_op_attr`, as the file is now.
    fn attributes_after(&mut self, node: &Node) -> &mut Self;
    /// `wcc_data`.
    fn change(&mut self, node: &Node) -> &mut Self;
    fn stat(&mut self, stat: &Stat, fsid: [u8; 8]) -> &mut Self;
}

impl WriteAttributes for Writer {
    fn attributes(&mut self, node: &Node) -> &mut Self {
        self.stat(&node.stat, node.export.fsid)
    }

    fn attributes_after(&mut self, node: &Node) -> &mut Self {
        match fs::fstat(&node.fd) {
            Ok(stat) => self.bool(true).stat(&stat, node.export.fsid),
            Err(_) => self.bool(false),
        }
    }

    /// A directory's earlier state is withheld: a guest would take it as proof that nobody else changed
    /// the directory meanwhile, and go on trusting its list of names.
    fn change(&mut self, node: &Node) -> &mut Self {
        let before = &node.stat;
        if type_of(before) == FileType::Directory {
            self.bool(false);
        } else {
            self.bool(true)
                .u64(before.st_size as u64)
                .words(&times_of(before).as_flattened()[2..]);
        }
        self.attributes_after(node)
    }

    fn stat(&mut self, stat: &Stat, fsid: [u8; 8]) -> &mut Self {
        let kind = match type_of(stat) {
            FileType::RegularFile | FileType::Unknown => 1,
            FileType::Directory => 2,
            FileType::BlockDevice => 3,
            FileType::CharacterDevice => 4,
            FileType::Symlink => 5,
            FileType::Socket => 6,
            FileType::Fifo => 7,
        };
        self.words(&[
            kind,
            stat.st_mode & 0o7777,
            stat.st_nlink as _,
            stat.st_uid,
            stat.st_gid,
        ]);
        self.u64(stat.st_size as u64)
            .u64(stat.st_blocks as u64 * 512)
            .words(&[0, 0])
            .raw(&fsid)
            .u64(stat.st_ino);
        self.words(times_of(stat).as_flattened())
    }
}

/// The seconds and nanoseconds of the last access, modification and change.
pub fn times_of(stat: &Stat) -> [[u32; 2]; 3] {
    [
        (stat.st_atime, stat.st_atime_nsec),
        (stat.st_mtime, stat.st_mtime_nsec),
        (stat.st_ctime, stat.st_ctime_nsec),
    ]
    .map(|(seconds, nanos)| [seconds.clamp(0, u32::MAX.into()) as u32, nanos as u32])
}

/// `sattr3`: what is absent stays as it is.
#[derive(Default)]
pub struct Changes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub accessed: Option<Timespec>,
    pub modified: Option<Timespec>,
}

impl Changes {
    pub fn decode(args: &mut Reader) -> Result<Self> {
        Ok(Self {
            mode: args.optional(Reader::u32)?,
            uid: args.optional(read_id)?,
            gid: args.optional(read_id)?,
            size: args.optional(Reader::u64)?,
            accessed: read_time(args)?,
            modified: read_time(args)?,
        })
    }

    pub fn apply(&self, node: &Node, caller: &Caller) -> Result<()> {
        // As with a write, the guest checked this when the file was opened.
        let resized = self
            .size
            .map(|size| reopen_file(&node.fd, OFlags::WRONLY).map(|file| (file, size)))
            .transpose()?;
        // Truncating sets the time anyway, and setting it outright is only for the owner.
        let modified = self
            .modified
            .filter(|time| resized.is_none() || time.tv_nsec != UTIME_NOW);
        caller.act(|| {
            if let Some((file, size)) = resized {
                fs::ftruncate(file, size)?;
            }
            if self.uid.or(self.gid).is_some() {
                fs::chownat(
                    &node.fd,
                    "",
                    self.uid.map(Uid::from_raw),
                    self.gid.map(Gid::from_raw),
                    AtFlags::EMPTY_PATH,
                )?;
            }
            if let Some(mode) = self
                .mode
                .filter(|_| type_of(&node.stat) != FileType::Symlink)
            {
                fs::chmod(path_of(&node.fd), Mode::from_raw_mode(mode & 0o7777))?;
            }
            let [last_access, last_modification] = [self.accessed, modified].map(|time| {
                time.unwrap_or(Timespec {
                    tv_sec: 0,
                    tv_nsec: UTIME_OMIT,
                })
            });
            fs::utimensat(
                &node.fd,
                "",
                &Timestamps {
                    last_access,
                    last_modification,
                },
                AtFlags::EMPTY_PATH,
            )
        })
    }
}

fn read_time(args: &mut Reader) -> Result<Option<Timespec>> {
    match args.u32()? {
        0 => Ok(None),
        1 => Ok(Some(Timespec {
            tv_sec: 0,
            tv_nsec: UTIME_NOW,
        })),
        2 => Ok(Some(Timespec {
            tv_sec: args.u32()?.into(),
            tv_nsec: args.u32()?.into(),
        })),
        _ => Err(Failure::Garbage),
    }
}
