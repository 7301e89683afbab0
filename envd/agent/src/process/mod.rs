//! Commands: starting them, keeping their output, and the calls that reach them.

mod calls;
mod command;
mod history;
mod launch;
mod log;
mod reader;
mod supervise;
mod table;
mod tree;

pub use self::calls::{close_stdin, connect, run_hook, send_input, send_signal, start, update};
pub use self::table::{Processes, reap_children};
