//! The guest's kernel.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The drivers of a microVM's devices, and FUSE for its volumes.
pub const BOOT_MODULES: [&str; 6] = [
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "vmw_vsock_virtio_transport",
    "virtio_balloon",
    "fuse",
];

/// What Docker needs for its files and its networks. Only a guest with `nesting` has them.
pub const NESTING_MODULES: [&str; 27] = [
    "crc32c_generic",
    "overlay",
    "veth",
    "tun",
    "bridge",
    "br_netfilter",
    "nf_conntrack",
    "nf_conntrack_netlink",
    "nf_nat",
    "nf_tables",
    "nft_compat",
    "nft_chain_nat",
    "nft_ct",
    "nft_nat",
    "nft_masq",
    "iptable_filter",
    "iptable_nat",
    "iptable_raw",
    "xt_addrtype",
    "xt_comment",
    "xt_conntrack",
    "xt_mark",
    "xt_MASQUERADE",
    "xt_multiport",
    "xt_nat",
    "xt_set",
    "xt_tcpudp",
];

const NOTE_SEGMENT: u32 = 4;
const MOST_NOTE_BYTES: u64 = 1 << 16;

#[derive(Clone, Debug)]
pub struct Kernel {
    pub(crate) path: PathBuf,
    id: String,
}

impl Kernel {
    /// `path` is an uncompressed ELF image.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)
            .with_context(|| format!("cannot open the guest kernel {}", path.display()))?;
        let notes = notes(&file).ok().with_context(|| {
            format!(
                "{} is not an uncompressed x86-64 kernel: give a vmlinux, not a vmlinuz",
                path.display()
            )
        })?;
        Ok(Self {
            path: path.to_owned(),
            id: crate::digest(&notes),
        })
    }

    /// Differs for each build of a kernel.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// The folder of the `.ko` files that a kernel needs, if it needs any. They are loaded in the order of their
    /// names.
    pub fn modules_of(kernel: &Path) -> PathBuf {
        kernel.with_added_extension("modules")
    }

    /// Those that are loaded after the others, in a guest with `nesting`.
    pub fn nesting_modules_of(kernel: &Path) -> PathBuf {
        Self::modules_of(kernel).join("nesting")
    }
}

/// The notes hold the linker's build id, which spares reading tens of megabytes.
fn notes(file: &File) -> io::Result<Vec<u8>> {
    let number = |at: u64, len: usize| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes[..len], at)
            .map(|()| u64::from_le_bytes(bytes))
    };
    let is_elf_for_x86_64 =
        number(0, 5)?.to_le_bytes().starts_with(b"\x7fELF\x02") && number(0x12, 2)? == 62;
    if is_elf_for_x86_64 {
        let table = number(0x20, 4)?;
        let entry_len = number(0x36, 2)?;
        for entry in (0..number(0x38, 2)?).map(|index| table + index * entry_len) {
            if number(entry, 4)? == u64::from(NOTE_SEGMENT) {
                let mut notes = vec![0; number(entry + 0x20, 8)?.min(MOST_NOTE_BYTES) as usize];
                return file
                    .read_exact_at(&mut notes, number(entry + 8, 8)?)
                    .map(|()| notes);
            }
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn elf(notes: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; 0x100];
        bytes[..5].copy_from_slice(b"\x7fELF\x02");
        for (at, value) in [
            (0x12, 62),
            (0x20, 0x40),
            (0x36, 0x38),
            (0x38, 2),
            (0x78, 4),
            (0x81, 1),
        ] {
            bytes[at] = value;
        }
        bytes[0x98] = notes.len() as u8;
        [&bytes, notes].concat()
    }

    #[test]
    fn a_kernel_is_known_by_its_notes_and_other_files_are_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let open = |bytes: &[u8]| {
            std::fs::write(&file, bytes)
                .map(|()| Kernel::open(file.path()))
                .unwrap()
        };
        assert_ne!(
            open(&elf(b"one")).unwrap().id(),
            open(&elf(b"two")).unwrap().id()
        );
        for bytes in [&b""[..], &[b'M'; 4096], &elf(b"cut short")[..0x104]] {
            assert!(
                open(bytes)
                    .unwrap_err()
                    .to_string()
                    .contains("give a vmlinux")
            );
        }
    }
}
