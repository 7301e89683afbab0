//! The files in a sandbox that a path or a pattern stands for.

use std::path::{Path, PathBuf};

use aenv_model::ErrorKind;
use aenv_wire::init::Defaults;
use globset::GlobBuilder;

use super::guest::{Guest, refusal};
use crate::{Error, Result};

const MOST_MATCHES: usize = 10_000;
const DEEPEST: u32 = 64;

pub(super) struct Matches {
    /// The pattern up to its first wildcard, as it was written.
    pub folder: String,
    /// Each from there.
    pub names: Vec<PathBuf>,
}

impl Matches {
    pub fn path_of(&self, name: &Path) -> String {
        Path::new(&self.folder)
            .join(name)
            .to_string_lossy()
            .into_owned()
    }
}

impl Guest<'_> {
    /// Absent unless `path` is a pattern. One that names a file as it stands is not.
    pub async fn matches(&self, path: &str, defaults: &Defaults) -> Result<Option<Matches>> {
        let Some(wildcard) = path.find(['*', '?', '[']) else {
            return Ok(None);
        };
        let workdir = self.workdir(defaults).await?;
        let user = Some(defaults.user.as_deref().unwrap_or("0"));
        let whole = |path: &str| match path.starts_with(['/', '~']) {
            true => path.to_owned(),
            false => format!("{workdir}/{path}"),
        };
        if self.client.stat(&whole(path), user).await.is_ok() {
            return Ok(None);
        }

        let (folder, pattern) = path.split_at(path[..wildcard].rfind('/').map_or(0, |it| it + 1));
        let glob = GlobBuilder::new(pattern.trim_end_matches('/'))
            .literal_separator(true)
            .build();
        let glob =
            glob.map_err(|error| Error::guest(format!("it is not a pattern: {}", error.kind())))?;
        let depth = match pattern.contains("**") {
            true => DEEPEST,
            false => pattern.split('/').count() as u32,
        };
        let mut matches = Matches {
            folder: folder.to_owned(),
            names: Vec::new(),
        };
        let top = match self.client.stat(&whole(folder), user).await {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(Some(matches)),
            top => top.map_err(refusal)?.path,
        };
        let entries = self
            .client
            .list_dir(&top, depth, Some("0"))
            .await
            .map_err(refusal)?;
        let names = entries
            .iter()
            .filter(|it| !it.is_symlink)
            .filter_map(|it| Path::new(&it.path).strip_prefix(&top).ok());
        let mut names: Vec<_> = names.filter_map(super::collect::contained).collect();
        names.sort();
        let glob = glob.compile_matcher();
        for name in names.into_iter().filter(|name| glob.is_match(name)) {
            let is_in_a_match = matches.names.last().is_some_and(|it| name.starts_with(it));
            if !is_in_a_match {
                matches.names.push(name);
            }
        }
        if matches.names.len() > MOST_MATCHES {
            return Err(Error::guest(format!(
                "it matches over {MOST_MATCHES} files: name their folder"
            )));
        }
        Ok(Some(matches))
    }
}
