//! The caller's files that a Spec refers to, named the same way by client and server.

use std::path::Path;

use aenv_dsl::{Action, Node, Source};
use aenv_model::Place;

use crate::digest::json;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Content<'a> {
    /// One file's bytes.
    File(&'a Path),
    /// A tar whose only top-level item is the file or folder.
    Copy {
        path: &'a Path,
        exclude: &'a [String],
    },
    /// A tar of a Dockerfile's context.
    Context {
        path: &'a Path,
        dockerfile: &'a Path,
    },
    /// A tar of an OCI layout.
    Layout(&'a Path),
}

impl<'a> Content<'a> {
    /// Its key in [`crate::wire::Request::contents`].
    pub fn key(self) -> String {
        match self {
            Self::File(path) => json(&("file", path.to_string_lossy())),
            Self::Copy { path, exclude } => json(&("copy", path.to_string_lossy(), exclude)),
            Self::Context { path, dockerfile } => json(&(
                "context",
                path.to_string_lossy(),
                dockerfile.to_string_lossy(),
            )),
            Self::Layout(path) => json(&("layout", path.to_string_lossy())),
        }
    }

    pub fn path(self) -> &'a Path {
        match self {
            Self::File(path)
            | Self::Copy { path, .. }
            | Self::Context { path, .. }
            | Self::Layout(path) => path,
        }
    }

    pub fn of(node: &'a Node) -> Vec<(Self, Place)> {
        let mut contents = Vec::new();
        for (source, place) in node.sources() {
            let mut add = |content| contents.push((content, place));
            match source {
                Source::OciLayout { directory, .. } => add(Self::Layout(directory)),
                Source::OciArchive { file } | Source::DockerArchive { file } => {
                    add(Self::File(file))
                }
                Source::Dockerfile {
                    dockerfile,
                    context,
                    ..
                } => {
                    add(Self::File(dockerfile));
                    add(Self::Context {
                        path: context,
                        dockerfile,
                    });
                }
                Source::Image { .. } | Source::Debian { .. } | Source::Template(_) => {}
            }
        }
        for step in node.all_steps() {
            if let Action::Copy {
                source, exclude, ..
            } = &step.action
            {
                contents.push((
                    Self::Copy {
                        path: source,
                        exclude,
                    },
                    step.place,
                ));
            }
        }
        contents
    }
}
