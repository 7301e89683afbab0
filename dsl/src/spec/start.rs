//! The processes that a build leaves running, and Docker's way of telling that they are up.

use aenv_model::Place;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    #[serde(flatten)]
    pub program: Program,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub restart: Restart,
    pub place: Place,
}

/// When a program that has exited is run again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    Never,
    Always,
    OnFailure {
        most: Option<u32>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Program {
    /// Shell text, exactly as written.
    #[serde(rename = "command")]
    Shell(String),
    /// The image's ENTRYPOINT and CMD, with no shell.
    Image(ImageCommand),
}

/// What stands in for the image's own. As in Docker, an `entrypoint` also drops the image's CMD.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImageCommand {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cmd: Option<Vec<String>>,
}

/// A health check. What is absent is as the image's HEALTHCHECK has it, or else Docker's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// A program and its arguments, run with no shell. `CMD-SHELL` is `["/bin/sh", "-c", text]`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub test: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval_ms: Option<u64>,
    /// Of one try.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_period_ms: Option<u64>,
}

/// For `#[serde(with)]`: one start is stored as itself, and several as a list.
pub mod one_or_more_starts {
    use super::*;

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Stored {
        One(Option<Start>),
        More(Vec<Start>),
    }

    pub fn serialize<S: Serializer>(starts: &[Start], serializer: S) -> Result<S::Ok, S::Error> {
        match starts {
            [] | [_] => starts.first().serialize(serializer),
            _ => starts.serialize(serializer),
        }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Start>, D::Error> {
        Ok(match Stored::deserialize(deserializer)? {
            Stored::One(start) => start.into_iter().collect(),
            Stored::More(starts) => starts,
        })
    }
}
