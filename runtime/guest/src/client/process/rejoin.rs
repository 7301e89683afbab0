//! Following a command that an earlier client started.

use super::{Client, Control, Process};

impl Client {
    /// Its events start after `offset` bytes of output, cuts included. Nothing is sent until the first is asked for.
    pub fn rejoin(&self, pid: u32, offset: u64) -> Process {
        Process {
            control: Control {
                client: self.clone(),
                pid,
            },
            frames: None,
            offset,
            failures: 0,
            exit: None,
            may_lose_output: true,
            lost_bytes: 0,
        }
    }
}
