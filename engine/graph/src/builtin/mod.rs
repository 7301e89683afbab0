//! Templates that every project has. Each is built on first use, once for all of them.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use aenv_dsl::Spec;
use aenv_model::Project;
use axum::body::Body;

use crate::blobs::BlobStore;
use crate::client::prepare;
use crate::plan::{Context, Keys};
use crate::recipe::Recipe;
use crate::wire::Options;
use crate::{Error, Result};

macro_rules! embed {
    ($kdl:literal $(, $file:literal)*) => {
        Embedded { kdl: include_str!($kdl), files: &[$(($file, include_bytes!($file))),*] }
    };
}

/// To add a built-in, add its file here, after any built-in that it is from.
const FILES: &[Embedded] = &[
    embed!("base.aenv.kdl", "account.sh"),
    embed!(
        "code-interpreter.aenv.kdl",
        "account.sh",
        "aenv_interpreter/__init__.py",
        "aenv_interpreter/__main__.py",
        "aenv_interpreter/contexts.py",
        "aenv_interpreter/errors.py",
        "aenv_interpreter/extension.py",
        "aenv_interpreter/formatting.py",
        "aenv_interpreter/kernel.py",
        "aenv_interpreter/on-fork.sh",
        "aenv_interpreter/outputs.py"
    ),
];

/// What E2B's SDKs start from unless told otherwise.
pub(crate) const BASE: &str = "base";

struct Embedded {
    kdl: &'static str,
    /// What it may `copy`, by path relative to itself.
    files: &'static [(&'static str, &'static [u8])],
}

pub(crate) struct Builtin {
    pub recipe: Arc<Recipe>,
    pub keys: Keys,
}

pub(crate) type Builtins = BTreeMap<String, Builtin>;

pub fn built_in_names() -> Vec<String> {
    aenv_dsl::BUILT_IN_TEMPLATES.map(String::from).into()
}

/// The built-ins as declared, with their files laid out under `scratch`.
pub fn builtin_specs(scratch: &Path) -> Result<Vec<Spec>> {
    FILES
        .iter()
        .enumerate()
        .map(|(index, embedded)| embedded.spec(&scratch.join(index.to_string())))
        .collect()
}

pub(crate) async fn load(blobs: &BlobStore, scratch: &Path, runtime: &str) -> Result<Builtins> {
    let mut builtins = Builtins::new();
    for embedded in FILES {
        let folder = tempfile::tempdir_in(scratch)?;
        let prepared = prepare(embedded.spec(folder.path())?, Options::default())?;
        for digest in prepared
            .blobs()
            .digests
            .into_iter()
            .filter(|digest| !blobs.contains(&Project::built_in(), *digest))
        {
            if let Some(upload) = prepared.upload(&digest) {
                blobs
                    .put(
                        &Project::built_in(),
                        Body::from_stream(upload.stream()),
                        Some(digest),
                        |_| Ok(()),
                    )
                    .await?;
            }
        }
        for node in prepared.request.spec.nodes {
            let recipe = Arc::new(Recipe::from_node(node, &prepared.request.contents)?);
            let parent = recipe
                .parent()
                .and_then(|name| builtins.get(name))
                .map(|parent| parent.keys);
            let keys = Keys::of(
                &recipe,
                &Context {
                    parent,
                    runtime: runtime.to_owned(),
                    ..Context::default()
                },
            );
            builtins.insert(recipe.name.clone(), Builtin { recipe, keys });
        }
    }
    Ok(builtins)
}

impl Embedded {
    /// Lays the files out as a user's would be, so that the same code reads them.
    fn spec(&self, folder: &Path) -> Result<Spec> {
        let main = "builtin.aenv.kdl";
        for (name, bytes) in self.files.iter().chain([&(main, self.kdl.as_bytes())]) {
            let path = folder.join(name);
            std::fs::create_dir_all(path.parent().unwrap_or(folder))?;
            std::fs::write(&path, bytes)?;
            // Permissions are hashed, so the server's umask must not decide them.
            for path in path.ancestors().take_while(|path| path.starts_with(folder)) {
                let mode = if path.is_dir() { 0o755 } else { 0o644 };
                std::fs::set_permissions(path, std::fs::Permissions::from_mode(mode))?;
            }
        }
        let spec = aenv_dsl::load(&folder.join(main), &BTreeMap::new()).into_result();
        spec.map_err(|errors| Error::internal(format!("a built-in is wrong: {errors}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_built_in_loads_with_the_same_keys_wherever_the_home_is() {
        let mut keys = Vec::new();
        for _ in 0..2 {
            let home = tempfile::tempdir().unwrap();
            let blobs = BlobStore::new(home.path().join("blobs"), home.path().to_owned());
            let builtins = load(&blobs, home.path(), "runtime").await.unwrap();
            assert!(builtins.keys().eq([BASE, "code-interpreter-v1"]));
            assert!(builtins.keys().eq(&built_in_names()));
            assert!(
                builtins
                    .values()
                    .flat_map(|one| one.recipe.blobs())
                    .all(|blob| blobs.contains(&Project::built_in(), blob))
            );
            keys.push(
                builtins
                    .into_values()
                    .map(|builtin| builtin.keys)
                    .collect::<Vec<_>>(),
            );
        }
        assert_eq!(keys[0], keys[1]);
    }
}
