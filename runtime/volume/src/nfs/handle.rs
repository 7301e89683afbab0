//! File handles, which name a file across renames, forks and restarts with no table to keep.
//!
//! A handle is a version byte, a signature, and the host filesystem's own handle for the file. The signature covers
//! the volume's id, and files never leave their volume. So a guest can name only files that this server found in one
//! of its volumes, although the host's handles reach the whole filesystem.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use aenv_node_api::VolumeId;
use rustix::fs::{OFlags, Stat, fstat};
use rustix::io::Errno;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::xdr::{Result, STALE};
use crate::tree::open_below;

const VERSION: u8 = 1;
const SIGNATURE_LEN: usize = 16;
/// The kernel's own limit. With a network filesystem's, ours pass NFSv3's 64 bytes, which envd does not mind.
const MAX_HOST_HANDLE_LEN: usize = 128;

/// The kernel's `struct file_handle`.
#[repr(C)]
struct HostHandle {
    len: u32,
    kind: i32,
    bytes: [u8; MAX_HOST_HANDLE_LEN],
}

#[derive(Clone, Copy)]
pub struct Key([u8; 32]);

impl Key {
    /// No secret: a forged handle reaches only the filesystem of its export.
    pub const OF_SHARES: Self = Self([0; 32]);

    pub fn load_or_create(path: &Path) -> io::Result<Self> {
        if !path.exists() {
            let draft = path.with_added_extension("new");
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)?;
            file.write_all(&rand::random::<[u8; 32]>())?;
            file.sync_all()?;
            fs::rename(draft, path)?;
        }
        let key = fs::read(path)?.try_into();
        key.map(Self)
            .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not a key of 32 bytes"))
    }
}

/// The start of the SHA-256 of `parts`. With half the hash withheld, a secret first part makes it a signature.
pub fn digest<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let hash = parts.iter().fold(Sha256::new(), |hash, part| {
        hash.chain_update((part.len() as u64).to_be_bytes())
            .chain_update(part)
    });
    let hash = hash.finalize();
    std::array::from_fn(|i| hash[i])
}

/// A volume that a sandbox may reach.
pub struct Export {
    pub id: VolumeId,
    pub root_handle: Vec<u8>,
    /// What a guest knows the filesystem by.
    pub fsid: [u8; 8],
    pub directory: PathBuf,
    root: File,
    key: Key,
}

/// A file in a volume, open with `O_PATH`.
pub struct Node<'a> {
    pub export: &'a Export,
    pub fd: OwnedFd,
    /// As it was when it was opened.
    pub stat: Stat,
}

impl Export {
    pub fn open(id: &VolumeId, dir: &Path, key: &Key) -> io::Result<Self> {
        let explain = |error: io::Error| {
            let needs = "serving it needs root, and a filesystem with file handles, such as ext4, XFS or Btrfs";
            io::Error::new(error.kind(), format!("volume {id}: {error}; {needs}"))
        };
        let root = File::open(dir)
            .map_err(|error| io::Error::new(error.kind(), format!("volume {id}: {error}")))?;
        let fsid = digest(&[id.as_str().as_bytes()]);
        let export = Self {
            id: id.clone(),
            root_handle: Vec::new(),
            fsid,
            directory: dir.to_owned(),
            root,
            key: *key,
        };
        let root_handle = export.handle_of(&export.root).map_err(explain)?;
        export
            .open_signed(&root_handle[1 + SIGNATURE_LEN..])
            .map_err(explain)?;
        Ok(Self {
            root_handle,
            ..export
        })
    }

    fn sign(&self, host_handle: &[u8]) -> [u8; SIGNATURE_LEN] {
        digest(&[&self.key.0, self.id.as_str().as_bytes(), host_handle])
    }

    fn handle_of(&self, fd: impl AsFd) -> io::Result<Vec<u8>> {
        let mut host = HostHandle {
            len: MAX_HOST_HANDLE_LEN as u32,
            kind: 0,
            bytes: [0; MAX_HOST_HANDLE_LEN],
        };
        let fd = fd.as_fd().as_raw_fd();
        let mut mount_id = 0i32;
        // SAFETY: `host` has room for the `len` bytes that it declares, and the other pointers are valid too.
        let result = unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                fd,
                c"".as_ptr(),
                &raw mut host,
                &raw mut mount_id,
                libc::AT_EMPTY_PATH,
            )
        };
        if result != 0 {
            return Err(io::Error::last_os_error());
        }
        let host = [&host.kind.to_be_bytes(), &host.bytes[..host.len as usize]].concat();
        Ok([&[VERSION][..], &self.sign(&host), &host].concat())
    }

    /// Takes only a host handle whose signature has been checked.
    fn open_signed(&self, host_handle: &[u8]) -> io::Result<OwnedFd> {
        let (kind, bytes) = host_handle.split_first_chunk().ok_or(Errno::STALE)?;
        let mut host = HostHandle {
            len: bytes.len() as u32,
            kind: i32::from_be_bytes(*kind),
            bytes: [0; _],
        };
        host.bytes
            .get_mut(..bytes.len())
            .ok_or(Errno::STALE)?
            .copy_from_slice(bytes);
        let flags = libc::O_PATH | libc::O_CLOEXEC;
        // SAFETY: `host` holds the `len` bytes that it declares.
        match unsafe {
            libc::syscall(
                libc::SYS_open_by_handle_at,
                self.root.as_raw_fd(),
                &raw const host,
                flags,
            )
        } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
            fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
        }
    }
}

impl<'a> Node<'a> {
    pub fn open(exports: &'a [Export], handle: &[u8]) -> Result<Self> {
        let signed = handle
            .strip_prefix(&[VERSION])
            .and_then(|rest| rest.split_at_checked(SIGNATURE_LEN));
        let (signature, host_handle) = signed.ok_or(STALE)?;
        let export = exports
            .iter()
            .find(|export| export.sign(host_handle).ct_eq(signature).into())
            .ok_or(STALE)?;
        let node = Self::new(export, export.open_signed(host_handle)?)?;
        // A deleted file can be opened for as long as anything on the host holds it.
        if node.stat.st_nlink == 0 {
            Err(STALE)
        } else {
            Ok(node)
        }
    }

    fn new(export: &'a Export, fd: OwnedFd) -> Result<Self> {
        Ok(Self {
            export,
            stat: fstat(&fd)?,
            fd,
        })
    }

    pub fn child(&self, name: Name) -> Result<Self> {
        Self::new(self.export, open_below(&self.fd, name.0, OFlags::PATH)?)
    }

    pub fn handle(&self) -> Result<Vec<u8>> {
        Ok(self.export.handle_of(&self.fd)?)
    }
}

/// The name of an entry of a directory, which therefore leads nowhere but there.
#[derive(Clone, Copy)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    /// Linux resolves `.` and `..` by itself, and never asks a server for them.
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        if matches!(bytes, b"" | b"." | b"..") || bytes.contains(&b'/') {
            Err(Errno::ACCESS.into())
        } else {
            Ok(Self(bytes))
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }
}
