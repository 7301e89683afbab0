//! `take`: a child's files, carried to the sandbox that grades it.

use std::path::Path;

use aenv_guest::Extract;
use aenv_model::ErrorKind;
use aenv_wire::init::Defaults;
use tempfile::NamedTempFile;

use super::collect::{Archive, contained};
use super::guest::{FILES_TIMEOUT, Guest, refusal};
use super::profile;
use crate::recipe::{Op, Step};
use crate::{Error, Result, blobs};

pub(super) struct Taken {
    step: usize,
    /// Where the names in the tar start.
    destination: &'static str,
    /// Absent for a pattern.
    replaces: Option<String>,
    tar: NamedTempFile,
}

impl Guest<'_> {
    /// For each `take` among a grader's steps.
    pub async fn take_all(&self, steps: &[Step], defaults: &Defaults) -> Result<Vec<Taken>> {
        let mut taken = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let Op::Take(paths) = &step.op else { continue };
            for path in paths.iter().map(|it| profile::expand(it, defaults)) {
                let one = self.take(index, &path, defaults).await;
                taken.push(
                    one.map_err(|error| {
                        error.during(format_args!("take {path:?}")).at(step.place)
                    })?,
                );
            }
        }
        Ok(taken)
    }

    async fn take(&self, step: usize, path: &str, defaults: &Defaults) -> Result<Taken> {
        let (destination, prefix) = match path {
            _ if path.starts_with('/') => ("/", "/"),
            _ if path.starts_with("~/") => ("~/", "~/"),
            _ => ("./", ""),
        };
        let matches = self
            .within(FILES_TIMEOUT, self.matches(path, defaults))
            .await?;
        let sources = match &matches {
            Some(found) => found.names.iter().map(|it| found.path_of(it)).collect(),
            None => vec![path.to_owned()],
        };
        let mut archive = Archive::new(self.work)?;
        // Otherwise a link would fetch for the agent what it may not read.
        archive.reader.clone_from(&defaults.user);
        for source in sources {
            let name = contained(Path::new(source.trim_start_matches(prefix)));
            let name = name.filter(|name| name.file_name().is_some());
            let name =
                name.ok_or_else(|| Error::invalid("name a file or a folder, without `..`"))?;
            match archive.add(self, &source, defaults, name).await {
                // It is for the grader to say what that is worth.
                Err(error)
                    if error.kind == ErrorKind::NotFound
                        && error.fault == aenv_model::Fault::Guest => {}
                added => added?,
            }
        }
        Ok(Taken {
            step,
            destination,
            replaces: matches.is_none().then(|| path.to_owned()),
            tar: archive.finish()?,
        })
    }

    pub async fn put_taken(&self, taken: &[Taken], step: usize, defaults: &Defaults) -> Result<()> {
        for one in taken.iter().filter(|it| it.step == step) {
            let extract = Extract {
                destination: one.destination.to_owned(),
                owner: Some(defaults.user.clone().unwrap_or_else(|| "0".into())),
                workdir: Some(self.workdir(defaults).await?),
                replaces: one.replaces.clone(),
                ..Extract::default()
            };
            let tar = blobs::file_body(one.tar.path()).await?;
            let put = async {
                self.client
                    .put_archive(&extract, tar)
                    .await
                    .map_err(refusal)
            };
            self.within(FILES_TIMEOUT, put).await?;
        }
        Ok(())
    }
}
