//! The async client, which finds the block server or starts it.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_image::LayerId;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::Mutex;

use crate::backing::LostWrite;
use crate::protocol::{Message, Request, SOCKET, SocketAddress, VERSION};
use crate::{Attached, Context, DiskSpec, Error, ServerInfo, Transport};

const DEADLINE: Duration = Duration::from_secs(120);
const LOG: &str = "log";

#[derive(Clone, Debug)]
pub struct BlockConfig {
    /// The server's own folder: its socket, log, mount point and uppers. On the same filesystem as `store`.
    pub dir: PathBuf,
    /// What `LayerStore::new` takes.
    pub store: PathBuf,
    /// The command that reaches [`block_server_main`](crate::block_server_main).
    pub helper: Vec<OsString>,
    /// `None` takes ublk where it is safe and FUSE elsewhere. A server that already runs keeps its choice.
    pub transport: Option<Transport>,
}

/// Cheap to clone.
#[derive(Clone, Debug)]
pub struct BlockClient {
    config: Arc<BlockConfig>,
    starting: Arc<Mutex<()>>,
}

impl Attached {
    /// Whether the host's kernel holds writes to it back, in its page cache.
    pub fn is_cached(&self) -> bool {
        self.transport == Transport::Ublk
    }

    /// Hands the server what the host's kernel holds back.
    pub async fn flush(&self) -> io::Result<()> {
        if !self.is_cached() {
            return Ok(());
        }
        // The server must not do this itself: killed while waiting on its own device, it could never exit.
        let path = self.path.clone();
        let flush = tokio::task::spawn_blocking(|| File::open(path)?.sync_data());
        within_deadline(async { flush.await? }).await
    }
}

impl BlockClient {
    /// Does nothing yet: the first call that needs the server finds or starts it.
    pub fn new(config: BlockConfig) -> Self {
        Self {
            config: Arc::new(config),
            starting: Arc::default(),
        }
    }

    pub async fn info(&self) -> Result<ServerInfo, Error> {
        self.call(Request::Info).await
    }

    /// Attaching the same spec again gives the same path and inode. It is not counted: one detach ends it.
    pub async fn attach(&self, spec: DiskSpec) -> Result<Attached, Error> {
        self.call(Request::Attach(spec)).await
    }

    /// What a drive's writes since its last seal take on the host. It blocks.
    pub fn written_bytes(&self, name: &str) -> io::Result<u64> {
        crate::server::record::written_bytes(&self.config.dir, name)
    }

    pub async fn get(&self, name: &str) -> Result<Attached, Error> {
        self.call(Request::Get { name: name.into() }).await
    }

    /// Makes what was written to a drive since its last seal a layer in the store, and gives all the drive's
    /// layers, lowest first. They are unchanged if nothing was written. The new layer is not yet synced.
    ///
    /// If a write has failed since the last call, this one reports it instead.
    pub async fn seal(&self, name: &str) -> Result<Vec<LayerId>, Error> {
        let flushed = self.get(name).await?.flush().await;
        let lost = flushed.as_ref().err().map(LostWrite::from);
        let is_host_full = lost.as_ref().is_some_and(|lost| lost.is_host_full);
        self.call(Request::Seal {
            name: name.into(),
            flush_error: lost.map(|lost| lost.cause),
            is_host_full,
        })
        .await
    }

    /// Drops a disk, with whatever was not sealed. Succeeds if there is no such disk.
    ///
    /// Unmount or close it first. Only a [`DiskKind::Memory`](crate::DiskKind::Memory) file is sure to keep working
    /// for those who still have it open, mapped or bind-mounted.
    pub async fn detach(&self, name: &str) -> Result<(), Error> {
        if self.is_stopped() {
            Ok(())
        } else {
            self.call(Request::Detach { name: name.into() }).await
        }
    }

    /// Replaces a server that has died. It starts none where none ran.
    pub async fn restart_if_dead(&self) -> Result<(), Error> {
        if self.is_stopped() {
            Ok(())
        } else {
            self.info().await.map(drop)
        }
    }

    /// Sorted by name.
    pub async fn list(&self) -> Result<Vec<Attached>, Error> {
        if self.is_stopped() {
            Ok(Vec::new())
        } else {
            self.call(Request::List).await
        }
    }

    /// Detaches everything and ends the server, leaving no mount or device. Succeeds if none runs.
    pub async fn shutdown(&self) -> Result<(), Error> {
        if self.is_stopped() {
            Ok(())
        } else {
            self.call(Request::Shutdown).await
        }
    }

    /// A server that crashed leaves its socket, and disks that the next one must recover or clear away.
    fn is_stopped(&self) -> bool {
        !self.config.dir.join(SOCKET).exists()
    }

    async fn call<T: DeserializeOwned>(&self, request: Request) -> Result<T, Error> {
        let exchange = async {
            let mut line = serde_json::to_vec(&Message {
                version: VERSION,
                request,
            })?;
            line.push(b'\n');
            let mut stream = self.connect_or_start().await?;
            stream.write_all(&line).await?;
            line.clear();
            if stream.read_to_end(&mut line).await? == 0 {
                return Err(io::Error::other("it ended without answering"));
            }
            Ok(serde_json::from_slice(&line)?)
        };
        let log = || self.config.dir.join(LOG);
        within_deadline(exchange)
            .await
            .map_err(|error| match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    Error::Full(format!("the block server: {error}"))
                }
                _ => Error::Unavailable(format!("{error} (see {})", log().display())),
            })?
    }

    async fn connect(&self) -> io::Result<UnixStream> {
        let address = SocketAddress::in_dir(&self.config.dir)?;
        UnixStream::connect(address.path()).await
    }

    async fn connect_or_start(&self) -> io::Result<UnixStream> {
        if let Ok(stream) = self.connect().await {
            return Ok(stream);
        }
        let _starting = self.starting.lock().await;
        if let Ok(stream) = self.connect().await {
            return Ok(stream);
        }
        let mut server = self.spawn_server()?;
        loop {
            // Asked first, since a server also exits when another has won the race to start.
            let exit = server.try_wait()?;
            match (self.connect().await, exit) {
                (Ok(stream), _) => {
                    tokio::spawn(async move { server.wait().await });
                    return Ok(stream);
                }
                (Err(_), Some(status)) => {
                    let log = fs::read_to_string(self.config.dir.join(LOG)).unwrap_or_default();
                    let cause = log.lines().next_back().unwrap_or_default();
                    // A server that never listened can only report in its log.
                    let is_full = cause.contains("No space left on device");
                    let kind = if is_full {
                        io::ErrorKind::StorageFull
                    } else {
                        io::ErrorKind::Other
                    };
                    return Err(io::Error::new(
                        kind,
                        format!("it did not start ({status}): {cause}"),
                    ));
                }
                (Err(_), None) => tokio::time::sleep(Duration::from_millis(2)).await,
            }
        }
    }

    fn spawn_server(&self) -> io::Result<tokio::process::Child> {
        let BlockConfig {
            dir,
            store,
            helper,
            transport,
        } = &*self.config;
        let (program, prefix) = helper
            .split_first()
            .ok_or_else(|| io::Error::other("its command is empty"))?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .context(dir.display())?;
        let log = File::options()
            .create(true)
            .append(true)
            .open(dir.join(LOG))?;
        let transport = match transport {
            None => "auto",
            Some(Transport::Ublk) => "ublk",
            Some(Transport::Fuse) => "fuse",
        };
        let mut command = tokio::process::Command::new(program);
        command.args(prefix).args([dir, store]).arg(transport);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()
            .context(program.display())
    }
}

async fn within_deadline<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| {
        io::Error::new(
            io::ErrorKind::TimedOut,
            format!("no answer in {} s", DEADLINE.as_secs()),
        )
    };
    tokio::time::timeout(DEADLINE, work).await.map_err(late)?
}
