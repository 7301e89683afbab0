//! What Firecracker and its guest print. It goes to a pipe that drops what does not fit, so a guest can fill no disk.

use std::fs::File;
use std::io::Read;

const MOST_BYTES: u64 = 1 << 16;
const MOST_CHARACTERS: usize = 300;
/// Most telling first.
const SIGNS: [&str; 4] = ["envd: ", "Kernel panic", "Error", "error"];

/// Takes what has been printed since the last call.
pub fn drain(pipe: &File) -> String {
    let mut bytes = Vec::new();
    // It ends with `WouldBlock`.
    let _ = pipe.take(MOST_BYTES).read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The line that best says why a guest ended, safe to show.
pub fn likely_cause(printed: &str) -> Option<String> {
    let from = |sign| {
        printed
            .lines()
            .rev()
            .find_map(|line| line.find(sign).map(|at| (line, at)))
    };
    let line = match SIGNS
        .into_iter()
        .enumerate()
        .find_map(|(rank, sign)| Some((rank, from(sign)?)))
    {
        Some((0 | 1, (line, at))) => &line[at..],
        Some((_, (line, _))) => line,
        None => printed.lines().rfind(|line| !line.trim().is_empty())?,
    };
    Some(
        line.trim()
            .chars()
            .filter(|letter| !letter.is_control())
            .take(MOST_CHARACTERS)
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cause_is_preferred_to_what_followed_from_it() {
        let panic = "[ 1.5] Kernel panic - not syncing: Attempted to kill init!\r\n[ 1.6] Kernel Offset: 0\r\n";
        assert_eq!(
            likely_cause(&format!("envd: cannot mount\r\n{panic}")).unwrap(),
            "envd: cannot mount"
        );
        assert_eq!(
            likely_cause(panic).unwrap(),
            "Kernel panic - not syncing: Attempted to kill init!"
        );
        assert_eq!(likely_cause("one\n\x1b[2Jtwo\n\n").unwrap(), "[2Jtwo");
        assert_eq!(likely_cause(" \n"), None);
    }
}
