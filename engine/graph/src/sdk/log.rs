use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

/// Clients read by offset, so a full log drops its newest lines, never its oldest.
const MOST_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Log {
    pub entries: Vec<LogEntry>,
    /// `base`, `finalize` or a step's number.
    pub failed_step: Option<String>,
    #[serde(skip)]
    bytes: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LogEntry {
    pub timestamp: DateTime<Utc>,
    pub level: Level,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Info,
    Warn,
    Error,
}

impl Log {
    pub(super) fn add(&mut self, level: Level, message: String) {
        if self.bytes < MOST_BYTES {
            self.bytes += message.len() + size_of::<LogEntry>();
            self.push(level, message);
            if self.bytes >= MOST_BYTES {
                self.push(
                    Level::Warn,
                    "the log is full; the build carries on".to_owned(),
                );
            }
        }
    }

    pub(super) fn fail(&mut self, message: String, step: String) {
        self.push(Level::Error, message);
        self.failed_step = Some(step);
    }

    pub(super) fn page(&self, offset: usize, limit: usize) -> Self {
        let entries = self
            .entries
            .iter()
            .skip(offset)
            .take(limit)
            .cloned()
            .collect();
        Self {
            entries,
            failed_step: self.failed_step.clone(),
            bytes: 0,
        }
    }

    fn push(&mut self, level: Level, message: String) {
        self.entries.push(LogEntry {
            timestamp: Utc::now(),
            level,
            message,
        });
    }
}
