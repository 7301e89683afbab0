//! Files and folders as blobs. The bytes depend only on names, contents and permissions.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures::Stream;
use tar::{EntryType, Header};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::ignore::{Ignore, Verdict};
use crate::Digest;
use crate::content::Content;
use crate::digest::Hasher;

const CHUNK: usize = 256 * 1024;
/// A copied folder's name in its tar, so that its own name is no part of the digest.
const FOLDER: &str = "folder";

/// A blob that can be sent. It is read from the caller's files again, and never held in memory.
#[derive(Clone, Debug)]
pub struct Upload {
    pub size: u64,
    packing: Packing,
}

impl Upload {
    pub fn path(&self) -> &Path {
        &self.packing.path
    }

    /// Must be called within a tokio runtime.
    pub fn stream(&self) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static + use<> {
        let (sender, receiver) = mpsc::channel(4);
        let packing = self.packing.clone();
        tokio::task::spawn_blocking(move || {
            let mut writer = BufWriter::with_capacity(CHUNK, ChannelWriter(sender.clone()));
            if let Err(error) = packing.write(&mut writer).and_then(|()| writer.flush()) {
                let _ = sender.blocking_send(Err(error));
            }
        });
        ReceiverStream::new(receiver)
    }
}

struct ChannelWriter(mpsc::Sender<io::Result<Bytes>>);

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// How one blob is made.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Packing {
    path: PathBuf,
    shape: Shape,
    ignore_file: Option<PathBuf>,
    exclude: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Shape {
    Raw,
    Item,
    Contents,
    /// As `Contents`, with links to files followed: some tools link their blobs.
    Layout,
}

impl Packing {
    pub fn of(content: Content) -> Self {
        let path = content.path().to_owned();
        let usual = path.join(".dockerignore");
        let (shape, ignore_file, exclude) = match content {
            Content::File(_) => (Shape::Raw, None, Vec::new()),
            Content::Layout(_) => (Shape::Layout, None, Vec::new()),
            Content::Copy { exclude, .. } => (Shape::Item, Some(usual), exclude.to_vec()),
            Content::Context { dockerfile, .. } => {
                let own = dockerfile.with_added_extension("dockerignore");
                (
                    Shape::Contents,
                    Some(if own.is_file() { own } else { usual }),
                    Vec::new(),
                )
            }
        };
        Self {
            path,
            shape,
            ignore_file,
            exclude,
        }
    }

    pub fn measure(&self) -> io::Result<(Digest, Upload)> {
        let mut hasher = Hasher::default();
        self.write(&mut hasher)?;
        let upload = Upload {
            size: hasher.size,
            packing: self.clone(),
        };
        Ok((hasher.finish(), upload))
    }

    /// Its patterns, and that it can be opened.
    pub fn check(&self) -> io::Result<()> {
        let path = &self.path;
        if !path.is_file() && !path.is_dir() {
            return Err(naming(path)(io::Error::other(
                "it is neither a file nor a folder",
            )));
        }
        File::open(path).map_err(naming(path))?;
        self.ignore().map(drop)
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let path = &self.path;
        let metadata = fs::metadata(path).map_err(naming(path))?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(naming(path)(io::Error::other(
                "it is neither a file nor a folder",
            )));
        }
        if self.shape == Shape::Raw {
            return File::open(path)
                .and_then(|mut file| io::copy(&mut file, out))
                .map(drop)
                .map_err(naming(path));
        }
        let mut packer = Packer {
            tar: tar::Builder::new(out),
            ignore: self.ignore()?,
            packing: self,
        };
        if self.shape == Shape::Item && metadata.is_file() {
            packer
                .append(
                    path,
                    Path::new(path.file_name().unwrap_or_default()),
                    &metadata,
                )
                .map_err(naming(path))?;
        } else {
            let prefix = Path::new(if self.shape == Shape::Item {
                FOLDER
            } else {
                ""
            });
            if self.shape == Shape::Item {
                packer.append(path, prefix, &metadata)?;
            }
            packer.append_children(prefix, Path::new(""), Verdict::default())?;
        }
        packer.tar.finish()
    }

    fn ignore(&self) -> io::Result<Ignore> {
        let text = match self.ignore_file.as_deref().filter(|file| file.is_file()) {
            Some(file) => {
                String::from_utf8_lossy(&fs::read(file).map_err(naming(file))?).into_owned()
            }
            None => String::new(),
        };
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .chain(self.exclude.iter().map(String::as_str));
        Ignore::new(lines).map_err(naming(&self.path))
    }
}

struct Packer<'a, W: Write> {
    tar: tar::Builder<W>,
    ignore: Ignore,
    packing: &'a Packing,
}

impl<W: Write> Packer<'_, W> {
    fn append_children(
        &mut self,
        prefix: &Path,
        folder: &Path,
        verdict: Verdict,
    ) -> io::Result<()> {
        let directory = self.packing.path.join(folder);
        let names = fs::read_dir(&directory)
            .and_then(|list| list.map(|entry| Ok(entry?.file_name())).collect());
        let mut names: Vec<_> = names.map_err(naming(&directory))?;
        names.sort();
        for name in names {
            let path = directory.join(&name);
            let relative = folder.join(&name);
            let verdict = self.ignore.judge(&relative, verdict);
            let excluded = self.ignore.excludes(verdict);
            if excluded && !self.ignore.may_include_below(verdict) {
                continue;
            }
            let follow = self.packing.shape == Shape::Layout && path.is_file();
            let metadata = if follow {
                path.metadata()
            } else {
                path.symlink_metadata()
            }
            .map_err(naming(&path))?;
            if !excluded {
                self.append(&path, &prefix.join(&relative), &metadata)
                    .map_err(naming(&path))?;
            }
            if metadata.is_dir() {
                self.append_children(prefix, &relative, verdict)?;
            }
        }
        Ok(())
    }

    /// Sockets, pipes and devices are left out.
    fn append(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_mode(metadata.permissions().mode() & 0o7777);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(0);
        if metadata.is_dir() {
            header.set_entry_type(EntryType::Directory);
            self.tar.append_data(&mut header, name, io::empty())
        } else if metadata.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            header.set_mode(0o777);
            self.tar
                .append_link(&mut header, name, fs::read_link(path)?)
        } else if metadata.is_file() {
            header.set_entry_type(EntryType::Regular);
            header.set_size(metadata.len());
            let mut file = File::open(path)?.take(metadata.len());
            self.tar.append_data(&mut header, name, &mut file)?;
            if file.limit() > 0 {
                Err(io::Error::other("it shrank while it was being read"))
            } else {
                Ok(())
            }
        } else {
            Ok(())
        }
    }
}

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        io::Error::new(
            error.kind(),
            format!("cannot read {}: {error}", path.display()),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, SystemTime};

    use futures::TryStreamExt;

    use super::*;

    fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn copy(path: &Path, exclude: &[&str]) -> Packing {
        let exclude: Vec<_> = exclude.iter().map(ToString::to_string).collect();
        Packing::of(Content::Copy {
            path,
            exclude: &exclude,
        })
    }

    fn files(packing: &Packing) -> Vec<String> {
        let mut bytes = Vec::new();
        packing.write(&mut bytes).unwrap();
        let mut archive = tar::Archive::new(&bytes[..]);
        let entries = archive.entries().unwrap().map(Result::unwrap);
        let files = entries.filter(|entry| !entry.header().entry_type().is_dir());
        files
            .map(|entry| {
                entry
                    .path()
                    .unwrap()
                    .display()
                    .to_string()
                    .replace("folder/", "")
            })
            .collect()
    }

    #[test]
    fn the_digest_follows_content_and_permissions_but_not_times_or_location() {
        let one = tree(&[("a", "1"), ("d/b", "2")]);
        let two = tree(&[("d/b", "2"), ("a", "1")]);
        let digest = |root: &tempfile::TempDir| copy(root.path(), &[]).measure().unwrap().0;
        let file = two.path().join("a");
        File::open(&file)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(5))
            .unwrap();
        assert_eq!(digest(&one), digest(&two));

        fs::write(&file, "3").unwrap();
        let edited = digest(&two);
        assert_ne!(digest(&one), edited);
        fs::set_permissions(&file, fs::Permissions::from_mode(0o755)).unwrap();
        assert_ne!(digest(&two), edited);
    }

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        let ignore =
            "\u{feff}# note\r\n*.log\r\n/build/\n!build/keep\n**/*.pyc\n{a}\n.dockerignore\n";
        let names = [
            "x.log",
            "d/y.log",
            "build/out",
            "build/keep",
            "d/e/z.pyc",
            "a",
            "{a}",
            ".git/HEAD",
        ];
        let root = tree(
            &[
                &names.map(|name| (name, ""))[..],
                &[(".dockerignore", ignore)],
            ]
            .concat(),
        );
        assert_eq!(
            files(&copy(root.path(), &[".git"])),
            ["a", "build/keep", "d/y.log"]
        );
    }

    #[test]
    fn a_dockerfile_may_have_an_ignore_file_of_its_own() {
        let root = tree(&[
            ("a", ""),
            ("b", ""),
            (".dockerignore", "a"),
            ("x.Dockerfile.dockerignore", "*\n!a"),
        ]);
        let dockerfile = root.path().join("x.Dockerfile");
        assert_eq!(
            files(&Packing::of(Content::Context {
                path: root.path(),
                dockerfile: &dockerfile
            })),
            ["a"]
        );
    }

    #[test]
    fn links_are_copied_and_not_followed() {
        let root = tree(&[("a", "")]);
        std::os::unix::fs::symlink("..", root.path().join("up")).unwrap();
        assert_eq!(files(&copy(root.path(), &[])), ["a", "up"]);
    }

    #[tokio::test]
    async fn the_stream_is_what_was_measured() {
        let root = tree(&[("big", &"x".repeat(3 * CHUNK))]);
        let (digest, upload) = copy(root.path(), &[]).measure().unwrap();
        let mut hasher = Hasher::default();
        upload
            .stream()
            .try_collect::<Vec<_>>()
            .await
            .unwrap()
            .iter()
            .for_each(|chunk| hasher.update(chunk));
        assert_eq!((hasher.size, hasher.finish()), (upload.size, digest));
    }
}
