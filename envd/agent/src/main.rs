//! The static init and agent that runs inside every sandbox.
//!
//! envd is pid 1 and is part of every memory snapshot. So it has one thread at rest, keeps few descriptors, and must
//! never panic: the sandbox ends with it.

mod agent;
mod blocking;
mod boot;
mod clock;
mod error;
mod files;
mod http;
mod init;
mod listener;
mod metrics;
mod modules;
mod process;
mod quiesce;
mod readiness;
mod reserved_blocks;
mod routes;
mod server;
mod tunnel;
mod users;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::rc::Rc;

use nix::sys::signal::{self, SigHandler, Signal};
use nix::sys::stat::{Mode, umask};

use crate::agent::Agent;
use crate::init::Kernel;
use crate::listener::{Address, Listener};

const USAGE: &str = "usage: envd --listen unix:PATH|vsock:PORT [--root DEVICE [--disk-mib N]]";

struct Options {
    listen: Address,
    /// Given only in a microVM, where envd starts from an initramfs and owns the kernel.
    root: Option<PathBuf>,
    disk_mib: Option<u64>,
}

impl Options {
    fn parse(mut args: impl Iterator<Item = String>) -> Option<Self> {
        let mut listen = None;
        let mut root = None;
        let mut disk_mib = None;
        while let Some(flag) = args.next() {
            match flag.as_str() {
                "--listen" => listen = Some(Address::parse(&args.next()?)?),
                "--root" => root = Some(args.next()?.into()),
                "--disk-mib" => disk_mib = Some(args.next()?.parse().ok()?),
                // The kernel hands init every word of its command line that it does not know.
                _ if !flag.starts_with('-') && is_init() => {}
                _ => return None,
            }
        }
        Some(Self {
            listen: listen?,
            root,
            disk_mib,
        })
    }
}

fn main() -> ExitCode {
    let Some(options) = Options::parse(std::env::args().skip(1)) else {
        log(USAGE);
        return ExitCode::from(2);
    };
    if let Err(error) = run(options) {
        log(error);
    }
    ExitCode::FAILURE
}

fn run(options: Options) -> io::Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    if let Some(device) = &options.root {
        boot::boot(device, options.disk_mib)?;
    }
    let kernel = options.root.is_some().then(Kernel::default);
    reset_signals();
    // SAFETY: no other thread exists yet. One arena keeps short-lived threads from leaving mappings behind.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    if is_init() {
        // Refused in a user namespace. Commands raise their own score, which protects envd there too.
        let _ = std::fs::write("/proc/self/oom_score_adj", "-1000");
    }

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .enable_time()
        .build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let agent = Rc::new(Agent::new(kernel));
        process::reap_children(agent.clone())?;
        server::serve(agent, Listener::bind(&options.listen)?).await;
        Ok(())
    })
}

/// Commands would inherit whatever envd's parent ignored.
fn reset_signals() {
    for signal in Signal::iterator().filter(|signal| *signal != Signal::SIGPIPE) {
        // SAFETY: the default action runs no code of ours.
        let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
    }
}

fn is_init() -> bool {
    std::process::id() == 1
}

/// Unlike `eprintln!`, this survives a closed console.
fn log(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "envd: {message}");
}
