//! What `logs` says of a command: what it was, when it ran and what ended it.

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aenv_wire::process::{CommandLog, Killer, ProcessConfig, Shell};

use super::command::{Command, describe};
use crate::metrics::oom_kills;

const LONGEST_TEXT: usize = 1024;

pub struct History {
    /// Pids are handed out anew in a restored container, so they give no order.
    pub number: u64,
    pub text: String,
    started_ms: i64,
    began: Duration,
    lasted: Cell<Option<Duration>>,
    /// What has tried to end it, or did.
    pub killer: Cell<Option<Killer>>,
    /// How many processes the kernel had killed for memory when it began.
    earlier_kills: Cell<Option<u64>>,
    /// Bytes that its processes wrote after its end.
    pub written_later: Cell<u64>,
}

impl History {
    pub fn new(number: u64, config: &ProcessConfig, shell: Option<Shell>, now: Duration) -> Self {
        let mut text = as_typed(config, shell);
        if text.len() > LONGEST_TEXT {
            text.truncate(text.floor_char_boundary(LONGEST_TEXT));
            text.push('…');
            text.shrink_to_fit();
        }
        let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH);
        Self {
            number,
            text,
            started_ms: since_1970.map_or(0, |since| since.as_millis() as i64),
            began: now,
            lasted: Cell::new(None),
            killer: Cell::new(None),
            earlier_kills: Cell::new(None),
            written_later: Cell::new(0),
        }
    }

    /// Apart from `new`, so that the command need not wait for it.
    pub fn count_earlier_kills(&self) {
        self.earlier_kills.set(Some(oom_kills()));
    }

    pub fn end(&self, status: ExitStatus, now: Duration) {
        self.lasted.set(Some(now.saturating_sub(self.began)));
        // A shell passes on the signal that ended its last program as 128 more than its number.
        let signal = status.signal().or(status.code().map(|code| code - 128));
        if status.success() {
            self.killer.set(None);
        } else if self.killer.get().is_none()
            && signal == Some(libc::SIGKILL)
            && self
                .earlier_kills
                .get()
                .is_some_and(|earlier| earlier != oom_kills())
        {
            self.killer.set(Some(Killer::Memory));
        }
    }
}

impl Command {
    /// With at most `bytes` of its output.
    pub fn to_log(&self, bytes: usize) -> CommandLog {
        let history = &self.history;
        let status = self.status.get();
        CommandLog {
            pid: self.pid,
            command: history.text.clone(),
            started_ms: history.started_ms,
            millis: history.lasted.get().map(|it| it.as_millis() as u64),
            status: status.map_or("running".into(), |status| describe(status).status),
            exit_code: status.and_then(|status| status.code()),
            killed_by: status.and(history.killer.get()),
            written: self.log.borrow().end() + history.written_later.get(),
            output: String::from_utf8_lossy(&self.last_output(bytes)).into_owned(),
        }
    }
}

fn as_typed(config: &ProcessConfig, shell: Option<Shell>) -> String {
    let ProcessConfig { cmd, args, .. } = config;
    match (shell, &args[..]) {
        (Some(Shell::Script), _) => cmd.clone(),
        (Some(Shell::Login), _) => "$SHELL -i -l".to_owned(),
        // E2B's SDKs wrap every command in this.
        (None, [login, run, script]) if cmd == "/bin/bash" && login == "-l" && run == "-c" => {
            script.clone()
        }
        (None, _) => {
            let words: Vec<_> = [cmd].into_iter().chain(args).map(|it| quote(it)).collect();
            words.join(" ")
        }
    }
}

fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-+=.,/:@%".contains(c);
    let is_live_in_double_quotes = word.contains(['"', '$', '`', '!', '\\']);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else if word.contains('\'') && !is_live_in_double_quotes {
        format!("\"{word}\"")
    } else {
        format!("'{}'", word.replace('\'', "'\\''"))
    }
}
