//! The server process: its start, its socket and its end.

mod disks;
mod keeper;
pub(crate) mod record;
mod stacks;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use aenv_image::LayerStore;
use parking_lot::RwLock;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, setsid};
use serde::Serialize;

use self::disks::Disks;
use self::keeper::Keeper;
use crate::backing::LostWrite;
use crate::protocol::{MAX_REQUEST_BYTES, Message, Request, SOCKET, SocketAddress, VERSION};
use crate::{Context, Error, Transport, throttle};

const DEADLINE: Duration = Duration::from_secs(60);

/// Runs the block server. [`BlockClient`](crate::BlockClient) supplies the arguments.
pub fn block_server_main(args: Vec<OsString>) -> ExitCode {
    let usage = || Err(io::Error::other("usage: DIR STORE auto|ublk|fuse"));
    let served = match &args[..] {
        [dir, store, transport] => match transport.to_str() {
            Some("auto") => serve(dir.as_ref(), store.as_ref(), None),
            Some("ublk") => serve(dir.as_ref(), store.as_ref(), Some(Transport::Ublk)),
            Some("fuse") => serve(dir.as_ref(), store.as_ref(), Some(Transport::Fuse)),
            _ => usage(),
        },
        _ => usage(),
    };
    served
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

struct Server {
    socket: PathBuf,
    keeper: Arc<Keeper>,
    /// Shutdown takes the write side, so it waits for the requests under way and admits no more.
    disks: RwLock<Disks>,
}

fn serve(dir: &Path, store: &Path, transport: Option<Transport>) -> io::Result<()> {
    let dir = dir.canonicalize().context(dir.display())?;
    let store = std::path::absolute(store)?;
    // Leaves the starter's session, so that its terminal and its Ctrl-C do not reach the disks.
    let _ = setsid();
    std::env::set_current_dir("/")?;
    let most_files = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: most_files,
            maximum: most_files,
        },
    );

    let address = SocketAddress::in_dir(&dir)?;
    let Some(_lock) = become_only_server(&dir, &address)? else {
        return Ok(());
    };
    let keeper = Arc::new(Keeper::fork_servers(&dir.join(SOCKET))?);
    throttle::take_up_limit(&dir);
    let disks = Disks::open(&dir, LayerStore::new(store)?, transport, keeper.clone())?;
    if let Some(reason) = disks.info().reason {
        eprintln!("serving disks through FUSE: {reason}");
    }

    // Renamed into place, since a missing socket tells clients that there is nothing to clear away.
    let socket = dir.join(SOCKET);
    let draft = address.path().with_extension("new");
    let _ = fs::remove_file(&draft);
    let listener = UnixListener::bind(&draft).context(socket.display())?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o600))?;
    fs::rename(draft, &socket)?;

    let server = Arc::new(Server {
        socket,
        keeper,
        disks: RwLock::new(disks),
    });
    loop {
        let server = server.clone();
        let answer = |(stream, _)| thread::Builder::new().spawn(move || server.answer(&stream));
        if let Err(error) = listener.accept().and_then(answer) {
            // Short of descriptors or threads. The disks must keep working meanwhile.
            eprintln!("accepting a request: {error}");
            thread::sleep(Duration::from_secs(1));
        }
    }
}

/// Gives the lock that a server holds while it lives, or nothing if another is already answering.
fn become_only_server(dir: &Path, address: &SocketAddress) -> io::Result<Option<File>> {
    let lock = File::create(dir.join("lock"))?;
    let deadline = Instant::now() + DEADLINE;
    while lock.try_lock().is_err() {
        if UnixStream::connect(address.path()).is_ok() {
            return Ok(None);
        }
        if Instant::now() > deadline {
            return Err(io::Error::other(format!(
                "another block server holds {} and does not answer",
                dir.display()
            )));
        }
        thread::sleep(Duration::from_millis(5));
    }
    Ok(Some(lock))
}

impl Server {
    fn answer(&self, stream: &UnixStream) -> io::Result<()> {
        stream.set_read_timeout(Some(DEADLINE))?;
        stream.set_write_timeout(Some(DEADLINE))?;
        let mut line = Vec::new();
        BufReader::new(stream.take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line)?;
        throttle::take_up_limit(&self.socket.with_file_name(""));
        let disks = || self.disks.read();
        match parse(&line) {
            Err(error) => reply::<()>(stream, Err(error)),
            Ok(Request::Info) => reply(stream, Ok(disks().info())),
            Ok(Request::Attach(spec)) => reply(stream, disks().attach(spec)),
            Ok(Request::Get { name }) => reply(stream, disks().get(&name)),
            Ok(Request::Seal {
                name,
                flush_error,
                is_host_full,
            }) => {
                let lost_in_flush = flush_error.map(|cause| LostWrite {
                    cause,
                    is_host_full,
                });
                reply(stream, disks().seal(&name, lost_in_flush))
            }
            Ok(Request::List) => reply(stream, Ok(disks().list())),
            Ok(Request::Detach { name }) => {
                disks().detach(&name);
                reply(stream, Ok(()))
            }
            Ok(Request::Shutdown) => {
                let disks = self.disks.write();
                let stopped = disks
                    .shutdown()
                    .and_then(|()| fs::remove_file(&self.socket));
                let _ = reply(stream, stopped.map_err(Error::from));
                // The client reads to the end of the stream, which thus comes only as the keeper goes.
                let _ = self.keeper.hold(stream.as_fd());
                std::process::exit(0)
            }
        }
    }
}

fn parse(line: &[u8]) -> Result<Request, Error> {
    let malformed =
        |error| Error::Invalid(format!("the block server cannot read the request: {error}"));
    let message: Message<serde_json::Value> = serde_json::from_slice(line).map_err(malformed)?;
    if message.version != VERSION {
        return Err(Error::Unavailable(format!(
            "it speaks version {VERSION} of the protocol, not {}; shut it down with the aenv that started it",
            message.version
        )));
    }
    serde_json::from_value(message.request).map_err(malformed)
}

fn reply<T: Serialize>(mut stream: &UnixStream, result: Result<T, Error>) -> io::Result<()> {
    let mut line = serde_json::to_vec(&result)?;
    line.push(b'\n');
    stream.write_all(&line)
}
