//! `PUT` and `GET /aenv/archive`: trees of files as tar streams. The options travel as JSON in the query's `options`.

use serde::{Deserialize, Serialize};

/// Where a tar (plain or gzipped) goes. Missing parents are made, and directories merge with those that exist.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extract {
    /// A relative destination starts at `workdir`.
    pub destination: String,
    /// Absent, the whole archive goes into the destination directory as it is. Otherwise this is Docker's `COPY`: each
    /// source is a path or a glob within the archive (`.` is its root). A directory gives its contents. A file goes
    /// into the destination if that ends in `/`, is a directory or takes several matches, and otherwise becomes it.
    pub sources: Option<Vec<String>>,
    /// `user`, `user:group` or numbers. The sandbox's default user when absent.
    pub owner: Option<String>,
    /// What is unpacked gets the numeric owners that the archive names, and `owner` only the missing parents.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keeps_owners: bool,
    /// Replaces the permission bits of everything unpacked.
    pub mode: Option<u32>,
    /// The sandbox's default when absent, and failing that the default user's home.
    pub workdir: Option<String>,
    /// The files at this path, or under it, are deleted first. Links and other filesystems stay.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replaces: Option<String>,
}

/// What to put in a tar. Links are not followed, but for the path itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pack {
    /// Entries are named from this path's last component: `/a/b` gives `b`, `b/c` and so on.
    pub path: String,
    /// Where a relative path starts, as in [`Extract`].
    pub workdir: Option<String>,
    /// What this user may not read is left out. Absent, it is root.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader: Option<String>,
}
