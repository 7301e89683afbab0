//! Serves the Dockerfile and the context, which is read from its tar in place.
//!
//! The protocol is fsutil's: we list every entry in order, BuildKit asks for files by their place in that list, and each
//! file's data ends with an empty packet.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use buildkit_proto::fsutil::types::packet::PacketType;
use buildkit_proto::fsutil::types::{Packet, Stat};
use buildkit_proto::moby::filesync::v1::file_sync_server::FileSync;
use tar::EntryType;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{Error, Result};

/// The bits of Go's `FileMode`.
const DIRECTORY: u32 = 1 << 31;
const SYMLINK: u32 = 1 << 27;
const SPECIAL_BITS: [(u32, u32); 3] = [(0o4000, 1 << 23), (0o2000, 1 << 22), (0o1000, 1 << 20)];
const PACKET_BYTES: u64 = 256 << 10;

type Sender = mpsc::Sender<Result<Packet, Status>>;

pub struct Files {
    dockerfile: Arc<[Entry]>,
    context: Arc<[Entry]>,
}

struct Entry {
    stat: Stat,
    data: Data,
}

enum Data {
    None,
    Text(String),
    InTar(Arc<File>, u64),
}

impl Files {
    pub async fn open(context: PathBuf, dockerfile: String) -> Result<Self> {
        let context = tokio::task::spawn_blocking(move || list(&context))
            .await
            .map_err(io::Error::other)?;
        let context =
            context.map_err(|error| Error::Build(format!("cannot read the context: {error}")))?;
        let stat = Stat {
            path: "Dockerfile".into(),
            mode: 0o644,
            size: dockerfile.len() as i64,
            ..Stat::default()
        };
        Ok(Self {
            dockerfile: [Entry {
                stat,
                data: Data::Text(dockerfile),
            }]
            .into(),
            context: context.into(),
        })
    }
}

/// Sorted by component, with every parent present, as BuildKit demands.
fn list(tar: &Path) -> io::Result<Vec<Entry>> {
    let file = Arc::new(File::open(tar)?);
    // The tar has no times, and some tools refuse files from 1970. BuildKit's cache ignores them.
    let mod_time = SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs() as i64
        * 1_000_000_000;
    let mut entries = BTreeMap::new();
    for member in tar::Archive::new(&*file).entries_with_seek()? {
        let member = member?;
        let mut names = Vec::new();
        for component in member.path()?.components() {
            match component {
                Component::Normal(name) => names.push(text(name.as_ref())?),
                Component::CurDir | Component::RootDir => {}
                _ => return Err(io::Error::other("a path in it leads outside")),
            }
        }
        let mode = member.header().mode()?;
        let special = SPECIAL_BITS
            .iter()
            .filter(|(unix, _)| mode & unix != 0)
            .map(|(_, go)| go)
            .sum::<u32>();
        let mut stat = Stat {
            path: names.join("/"),
            mode: mode & 0o777 | special,
            mod_time,
            ..Stat::default()
        };
        let mut data = Data::None;
        match member.header().entry_type() {
            _ if names.is_empty() => continue,
            EntryType::Directory => stat.mode |= DIRECTORY,
            EntryType::Symlink => {
                stat.mode |= SYMLINK;
                stat.linkname = text(&member.link_name()?.unwrap_or_default())?;
            }
            EntryType::Regular => {
                stat.size = member.size() as i64;
                data = Data::InTar(file.clone(), member.raw_file_position());
            }
            _ => continue,
        }
        for parent in (1..names.len()).map(|depth| &names[..depth]) {
            if !entries.contains_key(parent) {
                let stat = Stat {
                    path: parent.join("/"),
                    mode: DIRECTORY | 0o755,
                    mod_time,
                    ..Stat::default()
                };
                entries.insert(
                    parent.to_vec(),
                    Entry {
                        stat,
                        data: Data::None,
                    },
                );
            }
        }
        entries.insert(names, Entry { stat, data });
    }
    Ok(entries.into_values().collect())
}

fn text(path: &Path) -> io::Result<String> {
    let refused = || {
        io::Error::other(format!(
            "{path:?} is not UTF-8: rename it, or put it in .dockerignore"
        ))
    };
    path.to_str().map(str::to_owned).ok_or_else(refused)
}

#[tonic::async_trait]
impl FileSync for Files {
    type DiffCopyStream = ReceiverStream<Result<Packet, Status>>;
    type TarStreamStream = Self::DiffCopyStream;

    async fn diff_copy(
        &self,
        request: Request<Streaming<Packet>>,
    ) -> Result<Response<Self::DiffCopyStream>, Status> {
        let values = |key| {
            request
                .metadata()
                .get_all(key)
                .iter()
                .filter_map(|it| it.to_str().ok())
                .collect::<Vec<_>>()
        };
        let entries = match values("dir-name")[..] {
            ["dockerfile"] => self.dockerfile.clone(),
            // It has been applied already, and a Dockerfile's own ignore file may have overruled it.
            ["context"] if values("followpaths") == [".dockerignore"] => Arc::default(),
            ["context"] => self.context.clone(),
            _ => return Err(Status::not_found("there is no such context")),
        };
        let (sender, packets) = mpsc::channel(16);
        tokio::spawn(async move {
            if let Err(error) = transfer(entries, request.into_inner(), &sender).await {
                let _ = sender
                    .send(Err(Status::internal(format!(
                        "cannot send the context: {error}"
                    ))))
                    .await;
            }
        });
        Ok(Response::new(ReceiverStream::new(packets)))
    }

    async fn tar_stream(
        &self,
        _: Request<Streaming<Packet>>,
    ) -> Result<Response<Self::TarStreamStream>, Status> {
        Err(Status::unimplemented("use DiffCopy"))
    }
}

async fn transfer(
    entries: Arc<[Entry]>,
    mut requests: Streaming<Packet>,
    sender: &Sender,
) -> io::Result<()> {
    let (queue, mut wanted) = mpsc::unbounded_channel();
    // Requests are taken as they come: BuildKit stops reading the list while it cannot send one.
    let receive = async move {
        while let Some(packet) = requests.message().await.map_err(io::Error::other)? {
            match packet.r#type() {
                PacketType::PacketReq => drop(queue.send(packet.id)),
                PacketType::PacketErr => {
                    return Err(io::Error::other(String::from_utf8_lossy(&packet.data)));
                }
                PacketType::PacketFin => break,
                _ => {}
            }
        }
        Ok(requests)
    };
    let sender = sender.clone();
    let send = tokio::task::spawn_blocking(move || {
        let send = |kind: PacketType, packet| {
            let sent = sender.blocking_send(Ok(Packet {
                r#type: kind.into(),
                ..packet
            }));
            sent.map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe))
        };
        for stat in entries
            .iter()
            .map(|entry| Some(entry.stat.clone()))
            .chain([None])
        {
            send(
                PacketType::PacketStat,
                Packet {
                    stat,
                    ..Packet::default()
                },
            )?;
        }
        while let Some(id) = wanted.blocking_recv() {
            let entry = entries
                .get(id as usize)
                .ok_or_else(|| io::Error::other("BuildKit asked for no file"))?;
            for offset in (0..entry.stat.size as u64).step_by(PACKET_BYTES as usize) {
                send(
                    PacketType::PacketData,
                    Packet {
                        id,
                        data: entry.read(offset)?,
                        ..Packet::default()
                    },
                )?;
            }
            send(
                PacketType::PacketData,
                Packet {
                    id,
                    ..Packet::default()
                },
            )?;
        }
        send(PacketType::PacketFin, Packet::default())
    });
    tokio::try_join!(receive, async { send.await? }).map(drop)
}

impl Entry {
    fn read(&self, offset: u64) -> io::Result<Vec<u8>> {
        let length = (self.stat.size as u64 - offset).min(PACKET_BYTES) as usize;
        let mut bytes = vec![0; length];
        match &self.data {
            Data::None => {}
            Data::Text(text) => {
                bytes.copy_from_slice(&text.as_bytes()[offset as usize..][..length])
            }
            Data::InTar(file, start) => file.read_exact_at(&mut bytes, start + offset)?,
        }
        Ok(bytes)
    }
}
