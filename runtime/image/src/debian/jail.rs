//! Where mmdebstrap runs. Whoever chooses the packages chooses the scripts, so they get no more than a container has.
//!
//! Its root is an unprivileged user of the host. It sees the host's programs and settings as any such user would, what it
//! is given, and one folder to write in.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::process::Command;

use crate::debian_keyring;

pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// These two are paths inside the jail.
pub const KEYS: &str = "/given/keys";
const AUTHORITIES: &str = "/given/authorities.pem";
const HOSTS_KEYS: &str = "/etc/apt/trusted.gpg.d";
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "no_proxy"];
/// The host's id of the jail's root. The range is above those of containers and microVMs.
const ROOT: u32 = 0x7200_0000;
const IDS: u32 = 1 << 16;

pub struct Jail {
    folder: PathBuf,
    /// The file that `SSL_CERT_FILE` names, as a path inside.
    pub authorities: Option<&'static str>,
}

impl Jail {
    /// Makes `folder`, which the caller removes afterwards.
    pub fn lay_out(folder: PathBuf) -> io::Result<Self> {
        DirBuilder::new().mode(0o700).create(&folder)?;
        for name in ["root", "work", "given", "given/bin", "given/keys"] {
            fs::create_dir(folder.join(name))?;
            fs::set_permissions(folder.join(name), Permissions::from_mode(0o755))?;
        }
        std::os::unix::fs::chown(folder.join("work"), Some(ROOT), Some(ROOT))?;
        let give = |inside: &str, bytes: &[u8]| {
            let path = folder.join(inside.trim_start_matches('/'));
            fs::write(&path, bytes)?;
            fs::set_permissions(path, Permissions::from_mode(0o755))
        };
        for name in ["apt-get", "chroot"] {
            give(&format!("/given/bin/{name}"), include_bytes!("offline.sh"))?;
        }
        give(&format!("{KEYS}/aenv-debian.gpg"), &debian_keyring())?;
        // A mirror of one's own may be signed by any key that the host's apt trusts.
        for file in fs::read_dir(HOSTS_KEYS).into_iter().flatten().flatten() {
            if file.path().is_file() {
                let inside = format!("{KEYS}/{}", file.file_name().display());
                give(&inside, &fs::read(file.path())?)?;
            }
        }
        let authorities = std::env::var_os("SSL_CERT_FILE").and_then(|file| fs::read(file).ok());
        if let Some(bytes) = &authorities {
            give(AUTHORITIES, bytes)?;
        }
        Ok(Self {
            folder,
            authorities: authorities.map(|_| AUTHORITIES),
        })
    }

    /// However it ends, it leaves no process and no mount.
    pub fn command(&self, program: &str) -> io::Result<Command> {
        let mut command = Command::new("setpriv");
        command
            .args(["--pdeathsig=KILL", "unshare", "--mount", "--pid"])
            .args(["--fork", "--kill-child", "sh", "-c"])
            .args([include_str!("enter.sh"), "jail", program])
            .env_clear()
            .env("PATH", format!("/given/bin:{SEARCH_PATH}"))
            .env("TMPDIR", "/work")
            .current_dir(&self.folder)
            .stdin(user_namespace()?)
            .kill_on_drop(true);
        for name in PROXY_VARIABLES {
            let value = std::env::var_os(name).or_else(|| std::env::var_os(name.to_uppercase()));
            command.envs(value.map(|value| (name, value)));
        }
        let filter = aenv_seccomp::Filter::default();
        let prepare = move || {
            // SAFETY: it takes no pointer.
            unsafe { libc::umask(0o022) };
            filter.install()
        };
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(prepare) };
        Ok(command)
    }
}

/// The host's root may map any ids, so this needs nothing in `/etc/subuid`.
fn user_namespace() -> io::Result<File> {
    let mut command = std::process::Command::new("cat");
    command.env("PATH", SEARCH_PATH).stdin(Stdio::piped());
    // SAFETY: it takes no pointer.
    let unshare = || match unsafe { libc::unshare(libc::CLONE_NEWUSER) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    // SAFETY: it only makes a system call.
    let mut member = unsafe { command.pre_exec(unshare) }.spawn()?;
    let process = Path::new("/proc").join(member.id().to_string());
    let namespace = ["uid_map", "gid_map"]
        .iter()
        .try_for_each(|map| fs::write(process.join(map), format!("0 {ROOT} {IDS}")))
        .and_then(|()| File::open(process.join("ns/user")));
    member.kill()?;
    member.wait()?;
    namespace
}
