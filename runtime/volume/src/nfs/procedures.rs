//! The procedures of NFSv3. Each reads its arguments and, if it succeeds, writes what follows the status.
//!
//! The guest checks a user's right to read or write a file when it is opened, by asking ACCESS. So READ and WRITE
//! do not check again, and an open file keeps working when its mode changes.

use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use aenv_node_api::SandboxId;
use aenv_wire::volume::{APPEND, LOCK, MAX_IO_BYTES, RECLAIMED};
use rustix::fs::{self, Access, AtFlags, CWD, FileType, Mode, OFlags, Timespec};
use rustix::io::Errno;

use super::attributes::{Changes, WriteAttributes, times_of};
use super::caller::Caller;
use super::handle::{Export, Name, Node, digest};
use super::listing::list;
use super::locks::{self, Held, Reclaims};
use super::xdr::{Failure, NOT_SYNC, Reader, Result, Writer};
use crate::tree::{path_of, reopen_file, type_of};

/// What one sandbox's call may use.
pub struct Session {
    pub sandbox: SandboxId,
    pub exports: Arc<[Export]>,
    pub write_verifier: [u8; 8],
    pub locks: Arc<Held>,
    pub reclaims: Arc<Reclaims>,
}

pub struct Call<'a> {
    pub session: &'a Session,
    pub caller: &'a Caller,
    pub args: Reader<'a>,
    pub out: &'a mut Writer,
}

type Procedure = fn(&mut Call) -> Result<()>;

/// A procedure, and how many optional attributes its reply leaves out when it fails.
pub fn find(number: u32) -> Option<(Procedure, usize)> {
    Some(match number {
        1 => (get_attributes, 0),
        2 => (set_attributes, 2),
        3 => (look_up, 1),
        4 => (access, 1),
        5 => (read_link, 1),
        6 => (read, 1),
        7 => (write, 2),
        8 => (create, 2),
        9 => (make_directory, 2),
        10 => (make_symlink, 2),
        11 => (make_node, 2),
        12 => (|call| remove(call, AtFlags::empty()), 2),
        13 => (|call| remove(call, AtFlags::REMOVEDIR), 2),
        14 => (rename, 4),
        15 => (link, 3),
        16 => (|call| list(call, false), 1),
        17 => (|call| list(call, true), 1),
        18 => (filesystem_usage, 1),
        19 => (filesystem_limits, 1),
        20 => (path_limits, 1),
        21 => (commit, 2),
        APPEND => (append, 0),
        LOCK => (locks::lock, 0),
        RECLAIMED => (locks::reclaimed, 0),
        _ => return None,
    })
}

impl<'a> Call<'a> {
    pub fn node(&mut self) -> Result<Node<'a>> {
        Node::open(&self.session.exports, self.args.bytes()?)
    }

    /// A directory, and a name in it.
    fn place(&mut self) -> Result<(Node<'a>, Name<'a>)> {
        Ok((self.node()?, Name::new(self.args.bytes()?)?))
    }

    /// Finishes a procedure that has made `name`. Setting the mode again undoes the server's umask.
    fn made(&mut self, dir: &Node, name: Name, changes: Changes) -> Result<()> {
        let child = dir.child(name)?;
        changes.apply(&child, self.caller)?;
        let is_setgid_directory =
            type_of(&child.stat) == FileType::Directory && child.stat.st_mode & libc::S_ISGID != 0;
        // A directory inherits the setgid bit, which a caller outside the group cannot set again.
        if let Some(mode) = changes.mode.filter(|_| is_setgid_directory) {
            fs::chmod(
                path_of(&child.fd),
                Mode::from_raw_mode(mode & 0o7777) | Mode::SGID,
            )?;
        }
        self.out
            .bool(true)
            .bytes(&child.handle()?)
            .attributes_after(&child)
            .change(dir);
        Ok(())
    }
}

fn get_attributes(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    call.out.attributes(&node);
    Ok(())
}

fn set_attributes(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    let changes = Changes::decode(&mut call.args)?;
    let unless_changed_since = call
        .args
        .optional(|args| Result::Ok([args.u32()?, args.u32()?]))?;
    if unless_changed_since.is_some_and(|time| time != times_of(&node.stat)[2]) {
        return Err(NOT_SYNC);
    }
    changes.apply(&node, call.caller)?;
    call.out.change(&node);
    Ok(())
}

fn look_up(call: &mut Call) -> Result<()> {
    let (dir, name) = call.place()?;
    let child = call.caller.act(|| dir.child(name))?;
    call.out
        .bytes(&child.handle()?)
        .bool(true)
        .attributes(&child)
        .bool(true)
        .attributes(&dir);
    Ok(())
}

fn may(node: &Node, access: Access) -> rustix::io::Result<()> {
    fs::accessat(CWD, path_of(&node.fd), access, AtFlags::EACCESS)
}

fn access(call: &mut Call) -> Result<()> {
    const READ: u32 = 0x01;
    const LOOKUP: u32 = 0x02;
    const MODIFY_AND_EXTEND: u32 = 0x0c;
    const DELETE: u32 = 0x10;
    const EXECUTE: u32 = 0x20;
    let node = call.node()?;
    let asked = call.args.u32()?;
    let rights = match type_of(&node.stat) {
        FileType::Directory => [READ, MODIFY_AND_EXTEND | DELETE, LOOKUP],
        _ => [READ, MODIFY_AND_EXTEND, EXECUTE],
    };
    let rights = [Access::READ_OK, Access::WRITE_OK, Access::EXEC_OK]
        .into_iter()
        .zip(rights);
    let held = rights
        .filter(|(access, _)| may(&node, *access).is_ok())
        .map(|(_, bits)| bits);
    let held = call.caller.act(|| Result::Ok(held.sum::<u32>()))?;
    call.out.bool(true).attributes(&node).u32(asked & held);
    Ok(())
}

fn read_link(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    let target = fs::readlinkat(&node.fd, "", [])?;
    call.out
        .bool(true)
        .attributes(&node)
        .bytes(target.as_bytes());
    Ok(())
}

fn read(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    let offset = call.args.u64()?;
    let count = call.args.u32()?;
    let mut data = vec![0; count.min(MAX_IO_BYTES) as usize];
    let len = reopen_file(&node.fd, OFlags::RDONLY)?.read_at(&mut data, offset)?;
    let is_end = len < data.len() || offset + len as u64 >= node.stat.st_size as u64;
    call.out
        .bool(true)
        .attributes(&node)
        .u32(len as u32)
        .bool(is_end)
        .bytes(&data[..len]);
    Ok(())
}

fn write(call: &mut Call) -> Result<()> {
    const UNSTABLE: u32 = 0;
    const FILE_SYNC: u32 = 2;
    let node = call.node()?;
    let offset = call.args.u64()?;
    let _count = call.args.u32()?;
    let stability = call.args.u32()?.min(FILE_SYNC);
    let data = call.args.bytes()?;
    let file = reopen_file(&node.fd, OFlags::WRONLY)?;
    // As the caller, so that the write clears a setuid bit.
    call.caller.act(|| file.write_all_at(data, offset))?;
    if stability != UNSTABLE {
        file.sync_all()?;
    }
    call.out
        .change(&node)
        .u32(data.len() as u32)
        .u32(stability)
        .raw(&call.session.write_verifier);
    Ok(())
}

fn append(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    let data = call.args.bytes()?;
    let mut file = reopen_file(&node.fd, OFlags::WRONLY | OFlags::APPEND)?;
    let written = call.caller.act(|| file.write(data))?;
    call.out.u32(written as u32);
    Ok(())
}

fn commit(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    reopen_file(&node.fd, OFlags::RDONLY)?.sync_all()?;
    call.out.change(&node).raw(&call.session.write_verifier);
    Ok(())
}

fn create(call: &mut Call) -> Result<()> {
    const UNCHECKED: u32 = 0;
    const EXCLUSIVE: u32 = 2;
    let (dir, name) = call.place()?;
    let how = call.args.u32()?;
    let changes = if how == EXCLUSIVE {
        mark_of_creator(call)?
    } else {
        Changes::decode(&mut call.args)?
    };
    let created = call.caller.act(|| {
        fs::mknodat(
            &dir.fd,
            name.bytes(),
            FileType::RegularFile,
            private_mode(),
            0,
        )
    });
    if created != Err(Errno::EXIST.into()) {
        return created.and_then(|()| call.made(&dir, name, changes));
    }

    let old = dir.child(name)?;
    let mark = [changes.accessed, changes.modified].map(|time| time.map(|time| time.tv_sec));
    let is_retry = how == EXCLUSIVE && mark == [Some(old.stat.st_atime), Some(old.stat.st_mtime)];
    if type_of(&old.stat) != FileType::RegularFile || !(how == UNCHECKED || is_retry) {
        return created;
    }
    if changes.size.is_some() {
        call.caller.act(|| may(&old, Access::WRITE_OK))?;
    }
    call.made(
        &dir,
        name,
        Changes {
            size: changes.size,
            ..Changes::default()
        },
    )
}

/// An exclusive create leaves a mark in the file's times, by which a retry is told from a rival. A guest makes its
/// mark of its clock and a pid, which forks have in common, so the sandbox's id is mixed in.
fn mark_of_creator(call: &mut Call) -> Result<Changes> {
    let mark = u64::from_be_bytes(digest(&[
        call.session.sandbox.as_str().as_bytes(),
        &call.args.array::<8>()?,
    ]));
    let [accessed, modified] = [mark, mark >> 32].map(|half| {
        Some(Timespec {
            tv_sec: half as i64 & 0x7fff_ffff,
            tv_nsec: 0,
        })
    });
    Ok(Changes {
        accessed,
        modified,
        ..Changes::default()
    })
}

/// What a new file has until it gets the mode that the guest asked for.
fn private_mode() -> Mode {
    Mode::RUSR | Mode::WUSR
}

fn make_directory(call: &mut Call) -> Result<()> {
    let (dir, name) = call.place()?;
    let changes = Changes::decode(&mut call.args)?;
    call.caller.act(|| {
        fs::mkdirat(
            &dir.fd,
            name.bytes(),
            Mode::from_raw_mode(changes.mode.unwrap_or(0o700) & 0o1777),
        )
    })?;
    call.made(&dir, name, changes)
}

fn make_symlink(call: &mut Call) -> Result<()> {
    let (dir, name) = call.place()?;
    let changes = Changes::decode(&mut call.args)?;
    let target = call.args.bytes()?;
    call.caller
        .act(|| fs::symlinkat(target, &dir.fd, name.bytes()))?;
    call.made(&dir, name, changes)
}

/// Makes sockets and FIFOs, but no device: that would be the host's.
fn make_node(call: &mut Call) -> Result<()> {
    let (dir, name) = call.place()?;
    let kind = match call.args.u32()? {
        6 => FileType::Socket,
        7 => FileType::Fifo,
        _ => return Err(Errno::PERM.into()),
    };
    let changes = Changes::decode(&mut call.args)?;
    call.caller
        .act(|| fs::mknodat(&dir.fd, name.bytes(), kind, private_mode(), 0))?;
    call.made(&dir, name, changes)
}

fn remove(call: &mut Call, flags: AtFlags) -> Result<()> {
    let (dir, name) = call.place()?;
    call.caller
        .act(|| fs::unlinkat(&dir.fd, name.bytes(), flags))?;
    call.out.change(&dir);
    Ok(())
}

/// A file that moved to another volume could still be reached with its old handle.
fn check_same_volume(one: &Node, other: &Node) -> Result<()> {
    if one.export.id == other.export.id {
        Ok(())
    } else {
        Err(Failure::from(Errno::XDEV))
    }
}

fn rename(call: &mut Call) -> Result<()> {
    let (from, old_name) = call.place()?;
    let (to, new_name) = call.place()?;
    check_same_volume(&from, &to)?;
    call.caller
        .act(|| fs::renameat(&from.fd, old_name.bytes(), &to.fd, new_name.bytes()))?;
    call.out.change(&from).change(&to);
    Ok(())
}

fn link(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    let (dir, name) = call.place()?;
    check_same_volume(&node, &dir)?;
    // This follows the link in /proc and no further, even if the file is itself a link.
    call.caller.act(|| {
        fs::linkat(
            CWD,
            path_of(&node.fd),
            &dir.fd,
            name.bytes(),
            AtFlags::SYMLINK_FOLLOW,
        )
    })?;
    call.out.attributes_after(&node).change(&dir);
    Ok(())
}

fn filesystem_usage(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    let usage = fs::fstatvfs(&node.fd)?;
    let [total, free, available] =
        [usage.f_blocks, usage.f_bfree, usage.f_bavail].map(|count| count * usage.f_frsize);
    call.out
        .bool(true)
        .attributes(&node)
        .u64(total)
        .u64(free)
        .u64(available);
    call.out
        .u64(usage.f_files)
        .u64(usage.f_ffree)
        .u64(usage.f_favail)
        .u32(0);
    Ok(())
}

fn filesystem_limits(call: &mut Call) -> Result<()> {
    /// Hard links, symbolic links, the same limits everywhere, and times that can be set.
    const PROPERTIES: u32 = 0x1b;
    const LISTING_BYTES: u32 = 64 << 10;
    let node = call.node()?;
    let most_best_and_unit = [MAX_IO_BYTES, MAX_IO_BYTES, 4096];
    call.out
        .bool(true)
        .attributes(&node)
        .words(&most_best_and_unit)
        .words(&most_best_and_unit)
        .u32(LISTING_BYTES);
    let largest_file = i64::MAX as u64;
    let finest_time = [0, 1];
    call.out
        .u64(largest_file)
        .words(&finest_time)
        .u32(PROPERTIES);
    Ok(())
}

fn path_limits(call: &mut Call) -> Result<()> {
    let node = call.node()?;
    let most_links = 65_000;
    let longest_name = 255;
    let refuses_long_names = true;
    let only_root_chowns = true;
    let ignores_case = false;
    let keeps_case = true;
    call.out
        .bool(true)
        .attributes(&node)
        .words(&[most_links, longest_name]);
    call.out
        .bool(refuses_long_names)
        .bool(only_root_chowns)
        .bool(ignores_case)
        .bool(keeps_case);
    Ok(())
}
