//! This process's terminal.

use std::io::{IsTerminal, stdin};

use aenv_guest::{Command, PtySize};
use anyhow::{Context, Result};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};

/// While this lives, every key reaches the program as it is typed.
pub struct RawMode(Termios);

impl RawMode {
    /// Gives nothing if standard input is no terminal.
    pub fn enter() -> Result<Option<Self>> {
        if !stdin().is_terminal() {
            return Ok(None);
        }
        let before = tcgetattr(stdin()).context("cannot read the terminal's settings")?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(stdin(), SetArg::TCSADRAIN, &raw)
            .context("cannot put the terminal in raw mode")?;
        Ok(Some(Self(before)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only when the terminal is gone.
        let _ = tcsetattr(stdin(), SetArg::TCSADRAIN, &self.0);
    }
}

pub fn size() -> PtySize {
    let of = |descriptor| {
        let mut size = libc::winsize {
            ws_row: 0,
            ws_col: 0,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: this request writes one `winsize`, and is given one. If it fails, that stays zero.
        unsafe { libc::ioctl(descriptor, libc::TIOCGWINSZ, &raw mut size) };
        (size.ws_col > 0 && size.ws_row > 0).then(|| PtySize {
            cols: size.ws_col.into(),
            rows: size.ws_row.into(),
        })
    };
    of(libc::STDIN_FILENO)
        .or_else(|| of(libc::STDOUT_FILENO))
        .unwrap_or(PtySize { cols: 80, rows: 24 })
}

/// Has the command run on a terminal like this one.
pub fn give_to(command: Command) -> Command {
    // Few images know the names of newer terminals, all of which can act as an xterm.
    let is_well_known = |term: &String| {
        ["dumb", "linux", "screen", "tmux", "vt"]
            .iter()
            .any(|it| term.starts_with(it))
    };
    let term = std::env::var("TERM").ok().filter(is_well_known);
    command
        .pty(size())
        .env("TERM", term.unwrap_or_else(|| "xterm-256color".to_owned()))
}

pub fn is_in_background() -> bool {
    nix::unistd::tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != nix::unistd::getpgrp())
}
