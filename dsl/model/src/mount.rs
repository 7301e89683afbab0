use serde::{Deserialize, Serialize};

/// A volume at a path of a sandbox. A file and control know the volume by its name, and a node by its id.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount<Volume> {
    pub volume: Volume,
    /// Absolute.
    pub path: String,
}
