//! `docker build`, in the protocol of the classic builder: a tar of the context comes in, and a log goes out.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use flate2::read::MultiGzDecoder;
use futures::StreamExt;
use http::header;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::archive::blocking_reader;
use crate::error::{Error, Result};
use crate::image_routes::new_tag;
use crate::images::{Image, OWN_PREFIX, check_platform, familiar, image_id};
use crate::request::{Query, Request};
use crate::{Build, Front};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

pub(crate) async fn build(front: &Arc<Front>, query: &Query, request: Request) -> Result<Response> {
    // The client reads the answer only once it has sent everything.
    let folder = tempfile::Builder::new()
        .prefix("build-")
        .tempdir_in(&front.config.folder)?;
    let context = folder.path().canonicalize()?.join("context");
    let body = blocking_reader(request.into_body());
    let destination = context.clone();
    let unpacked = tokio::task::spawn_blocking(move || unpack(body, &destination)).await?;
    check_options(query)?;
    let digest = unpacked.map_err(|error| {
        Error::invalid(format!(
            "the context is not a tar, plain or gzipped: {error}"
        ))
    })?;

    let tags = query.all("t").map(new_tag).collect::<Result<Vec<_>>>()?;
    let labels: BTreeMap<String, String> = query.json("labels")?;
    let args: BTreeMap<String, Option<String>> = query.json("buildargs")?;
    let args = args
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)));
    let args: BTreeMap<_, _> = args.collect();
    let name = query.text("dockerfile").unwrap_or("Dockerfile");
    let dockerfile = find_dockerfile(&context, name)?;
    check_bases(front, &std::fs::read(&dockerfile)?, &args)?;
    let target = query.text("target").map(str::to_owned);
    // The same request has the same template, which the server then finds up to date.
    let identity = json!([
        front.config.folder.to_string_lossy(),
        digest,
        name,
        args,
        target
    ]);
    let build = Build {
        name: format!(
            "{OWN_PREFIX}{}",
            &hex::encode(Sha256::digest(identity.to_string()))[..20]
        ),
        context,
        dockerfile,
        args,
        target,
        no_cache: query.flag("nocache"),
        memory_mib: front.config.memory_mib,
    };
    let job = Job {
        front: front.clone(),
        tags,
        labels,
        is_quiet: query.flag("q"),
    };
    let (messages, sent) = mpsc::channel(64);
    tokio::spawn(async move {
        let _folder = folder;
        tokio::select! {
            () = job.run(build, &messages) => {}
            () = messages.closed() => {}
        }
    });
    let lines = ReceiverStream::new(sent).map(|message| io::Result::Ok(format!("{message}\r\n")));
    Ok((
        [(header::CONTENT_TYPE, "application/json")],
        Body::from_stream(lines),
    )
        .into_response())
}

struct Job {
    front: Arc<Front>,
    tags: Vec<String>,
    labels: BTreeMap<String, String>,
    is_quiet: bool,
}

impl Job {
    async fn run(self, build: Build, messages: &mpsc::Sender<Value>) {
        let (log, mut lines) = mpsc::channel::<String>(64);
        let relay = async {
            while let Some(line) = lines.recv().await {
                if !self.is_quiet {
                    let _ = messages.send(json!({"stream": line + "\n"})).await;
                }
            }
        };
        let say = |text: String| json!({"stream": text + "\n"});
        let last = match tokio::join!(self.make(build, log), relay).0 {
            Err(Error { message, .. }) => {
                vec![json!({"errorDetail": {"message": message}, "error": message})]
            }
            Ok(id) if self.is_quiet => vec![say(id)],
            Ok(id) => {
                let short = &id.trim_start_matches("sha256:")[..12];
                let built = [
                    json!({"aux": {"ID": id}}),
                    say(format!("Successfully built {short}")),
                ];
                let tagged = self.tags.iter();
                let tagged =
                    tagged.map(|tag| say(format!("Successfully tagged {}", familiar(tag))));
                built.into_iter().chain(tagged).collect()
            }
        };
        for message in last {
            let _ = messages.send(message).await;
        }
    }

    /// Gives the image's id.
    async fn make(&self, build: Build, log: mpsc::Sender<String>) -> Result<String> {
        let server = &self.front.server;
        let name = build.name.clone();
        server.build(build, log).await?;
        let mut image = Image::from(server.image(&name).await?);
        // A build without the cache replaces the version that an earlier image of this template names.
        image.source = name;
        image.id = image_id(&json!([image.id, self.labels]).to_string());
        image.config.labels = Some(HashMap::from_iter(self.labels.clone()));
        let id = image.id.clone();
        self.front.tags.lock().add(image, self.tags.clone())?;
        Ok(id)
    }
}

fn check_options(query: &Query) -> Result<()> {
    check_platform(query)?;
    if query.text("version") == Some("2") {
        return Err(Error::unsupported(
            "BuildKit's sessions: set DOCKER_BUILDKIT=0",
        ));
    }
    let is_set = |name: &&str| {
        let unset = ["0", "false", "False", "default", "null", "[]"];
        query
            .text(name)
            .is_some_and(|value| !unset.contains(&value))
    };
    let options = [
        "remote",
        "networkmode",
        "extrahosts",
        "squash",
        "outputs",
        "ulimits",
    ];
    match options.into_iter().find(is_set) {
        Some(option) => Err(Error::unsupported(format!("a build's `{option}`"))),
        None => Ok(()),
    }
}

/// Reads the whole body whatever it holds, and gives its digest.
fn unpack(body: impl Read, destination: &Path) -> io::Result<String> {
    struct Hashing<R>(R, Sha256);
    impl<R: Read> Read for Hashing<R> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            let length = self.0.read(buffer)?;
            self.1.update(&buffer[..length]);
            Ok(length)
        }
    }
    let extract = |tar: &mut dyn Read| {
        let mut archive = tar::Archive::new(tar);
        archive.set_preserve_permissions(true);
        archive.unpack(destination)
    };
    let mut body = BufReader::new(Hashing(body, Sha256::new()));
    let unpacked = match body.fill_buf()?.starts_with(&GZIP_MAGIC) {
        true => extract(&mut MultiGzDecoder::new(&mut body)),
        false => extract(&mut body),
    };
    io::copy(&mut body, &mut io::sink())?;
    unpacked.map(|()| hex::encode(body.into_inner().1.finalize()))
}

/// Neither its name nor a link may lead out of the context.
fn find_dockerfile(context: &Path, name: &str) -> Result<PathBuf> {
    let path = context.join(name).canonicalize().ok();
    path.filter(|path| path.starts_with(context) && path.is_file())
        .ok_or_else(|| Error::internal(format!("Cannot locate specified Dockerfile: {name}")))
}

/// The builder asks registries for its bases. For a tag of this front's it would fail, or get a stranger's image.
fn check_bases(front: &Front, dockerfile: &[u8], args: &BTreeMap<String, String>) -> Result<()> {
    let text = String::from_utf8_lossy(dockerfile);
    let mut values = args.clone();
    let mut stages = Vec::new();
    for line in text.trim_start_matches('\u{feff}').lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        let Some((instruction, rest)) = words.split_first() else {
            continue;
        };
        let base = match instruction.to_uppercase().as_str() {
            "ARG" => {
                for (name, value) in rest.iter().filter_map(|word| word.split_once('=')) {
                    values
                        .entry(name.into())
                        .or_insert(value.trim_matches('"').into());
                }
                None
            }
            "FROM" => rest.iter().copied().find(|word| !word.starts_with("--")),
            "COPY" => rest.iter().find_map(|word| word.strip_prefix("--from=")),
            _ => None,
        };
        let Some(base) = base else { continue };
        let base = values
            .iter()
            .rev()
            .fold(base.to_owned(), |base, (name, value)| {
                base.replace(&format!("${{{name}}}"), value)
                    .replace(&format!("${name}"), value)
            });
        if !stages.contains(&base) && front.tags.lock().get(&base).is_some() {
            return Err(Error::unsupported(format!(
                "building from {base}, which was built or tagged here: name an image in a registry, or make it a stage"
            )));
        }
        if let [.., word, stage] = rest
            && word.eq_ignore_ascii_case("as")
        {
            stages.push((*stage).to_owned());
        }
    }
    Ok(())
}
