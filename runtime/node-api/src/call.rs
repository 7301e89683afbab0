//! Everything that can be asked of a node, with its answer. This table is the only list of them.

use aenv_model::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::*;

/// One kind of [`Call`], which has one kind of answer.
pub trait Request: Into<Call> + Send {
    type Answer;

    fn read(answer: Answer) -> Result<Self::Answer>;
}

/// A request with `(…)` or `()` after its name is defined by its line.
macro_rules! calls {
    ($($(#[$doc:meta])* $name:ident $(($($field:ty)?))? -> $answer:ty;)*) => {
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[allow(clippy::large_enum_variant)]
        pub enum Call {
            $($(#[$doc])* $name($name),)*
        }

        impl Call {
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$name(_) => stringify!($name),)*
                }
            }
        }

        #[derive(Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Answer {
            $($name($answer),)*
        }

        $(
            $(
                #[derive(Clone, Debug, Serialize, Deserialize)]
                pub struct $name($(pub $field)?);
            )?

            impl From<$name> for Call {
                fn from(request: $name) -> Self {
                    Self::$name(request)
                }
            }

            impl Request for $name {
                type Answer = $answer;

                fn read(answer: Answer) -> Result<$answer> {
                    match answer {
                        Answer::$name(answer) => Ok(answer),
                        _ => Err(Error::internal("the node answered another call")),
                    }
                }
            }
        )*
    };
}

calls! {
    /// Starts a sandbox, and returns once the fork contract holds. On failure nothing is left.
    Start -> SandboxStatus;
    /// Changes a running sandbox, as when a warm one is claimed.
    Configure -> SandboxStatus;
    /// Takes a snapshot. The sandbox stays as it was, running or paused, whether or not that works.
    Capture -> Captured;
    /// Captures the sandbox privately and stops it. If the capture fails it keeps running. One that was evicted stays
    /// paused from then on.
    Pause -> SandboxStatus;
    /// It does nothing to a sandbox that runs.
    Resume -> SandboxStatus;
    /// Replaces a running or paused sandbox's state with a snapshot's, under the same id. It runs afterwards.
    Rollback(Start) -> SandboxStatus;
    /// Ends a sandbox in any state and forgets it. Returns once nothing of it is left.
    Kill(SandboxId) -> ();
    GetSandbox(SandboxId) -> SandboxStatus;
    /// One that has stopped stays listed until it is killed.
    ListSandboxes() -> Vec<SandboxStatus>;
    Measure(SandboxId) -> Measured;

    /// The digest that a source stands for now. Cheap: it reads manifests, never layers.
    ResolveImage(ImageSource) -> String;
    /// Joins snapshots into one of a group, without memory. Every other call takes a group for one sandbox.
    Assemble -> SnapshotInfo;
    GetSnapshot(SnapshotId) -> SnapshotInfo;
    ListSnapshots() -> Vec<SnapshotInfo>;
    /// Forgets a snapshot. Sandboxes and snapshots that came from it are untouched.
    DeleteSnapshot(SnapshotId) -> ();
    /// Copies a snapshot to the object store, in place of any under that name. Gives the bytes that were uploaded.
    Publish -> u64;
    Unpublish(Publication) -> ();
    /// Makes a published snapshot one of this node's, and gives its notes. Absent if there is none, or no object store.
    FetchPublished -> Option<String>;

    CreateVolume(VolumeId) -> ();
    DeleteVolume(VolumeId) -> ();
    ListEmptyVolumes() -> Vec<VolumeId>;

    /// How many bytes of disk the node would have to free to have its reserve.
    Shortfall() -> u64;
    /// Makes up for a shortfall as far as it can, from what can be fetched again.
    MakeRoom() -> ();
    /// One for each disk: a host has one, and a cluster one for each node that answers.
    GetDiskSpace() -> Vec<DiskSpace>;
    /// One for each disk that is full enough.
    MeasureDisk -> Vec<DiskUse>;
    /// Ends the imports that are under way for a tenant.
    StopImports -> ();
    /// Deletes from the object store, if there is one, what no host holds and nothing published needs.
    CollectBucket() -> ();
    /// Reads all that is stored, and compares it with its checksums.
    Verify() -> Verified;
}
