//! A command's recent output, and how far each of its readers has got.
//!
//! The log decides when the command must wait. A reader holds it within [`WINDOW`], so the rest of [`CAPACITY`] is
//! output that the reader was sent and may have lost on the way. One that has left holds it for a while, and only once
//! the log is full.

use std::collections::VecDeque;
use std::time::Duration;

use aenv_wire::process::Keep;

/// How much output is kept. What is behind the slowest reader is there for it to ask for again.
pub const CAPACITY: u64 = 4 << 20;
const WINDOW: u64 = 256 << 10;
/// How long a reader that has left holds the command. It may never come back: a fork's copy of a command has none.
pub const GRACE: Duration = Duration::from_secs(10);
/// The same for a client that resumes by itself. It first reads all that is on its way, and waits for a server.
pub const RESUMING_GRACE: Duration = Duration::from_secs(300);
/// Bounds the bookkeeping for a command that switches streams at every byte.
const MAX_RUNS: usize = 1 << 16;
const MAX_ABSENT: usize = 16;
const MAX_PIECE: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Stdout,
    Stderr,
    Terminal,
}

/// One attachment of a reader. It lapses when the reader attaches again or is marked as gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttachmentId(u64);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Presence {
    Attached(AttachmentId),
    Left { at: Duration, grace: Duration },
}

struct Cursor {
    reader: Option<u64>,
    offset: u64,
    presence: Presence,
}

impl Cursor {
    fn is_absent(&self) -> bool {
        matches!(self.presence, Presence::Left { .. })
    }

    /// When it stops holding the command, if it has left.
    fn expiry(&self) -> Option<Duration> {
        match self.presence {
            Presence::Left { at, grace } => Some(at + grace),
            Presence::Attached(_) => None,
        }
    }

    /// How far the command may write.
    fn limit(&self) -> u64 {
        let ahead = self.offset + WINDOW;
        if self.is_absent() {
            ahead.max(CAPACITY)
        } else {
            ahead
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Output {
        channel: Channel,
        bytes: Vec<u8>,
        offset: u64,
    },
    Cut {
        bytes: u64,
        offset: u64,
    },
    CaughtUp {
        offset: u64,
    },
    Lapsed,
}

#[derive(Default)]
pub struct Log {
    keep: Keep,
    /// For a reader whose connection breaks.
    grace: Duration,
    bytes: VecDeque<u8>,
    /// The offset of the first byte kept.
    start: u64,
    /// Each stretch of one channel, with the offset at which it ends.
    runs: VecDeque<(Channel, u64)>,
    /// Absent readers are in the order that they left.
    cursors: Vec<Cursor>,
    attachments: u64,
}

impl Log {
    pub fn new(keep: Keep, grace: Duration) -> Self {
        Self {
            keep,
            grace,
            ..Self::default()
        }
    }

    pub fn end(&self) -> u64 {
        self.start + self.size()
    }

    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    fn holding(&self, now: Duration) -> impl Iterator<Item = &Cursor> {
        self.cursors.iter().filter(move |cursor| {
            self.keep == Keep::All && cursor.expiry().is_none_or(|expiry| now < expiry)
        })
    }

    /// How many bytes may be appended now.
    pub fn room(&self, now: Duration) -> u64 {
        self.holding(now)
            .map(Cursor::limit)
            .min()
            .unwrap_or(u64::MAX)
            .saturating_sub(self.end())
    }

    /// When an absent reader next stops holding the command.
    pub fn next_expiry(&self, now: Duration) -> Option<Duration> {
        self.holding(now).filter_map(Cursor::expiry).min()
    }

    /// Whether a reader is still owed some of the output. Those that left count only briefly, which bounds memory.
    pub fn is_awaited(&self, now: Duration) -> bool {
        let left_long_ago = |cursor: &Cursor| matches!(cursor.presence, Presence::Left { at, .. } if at + GRACE <= now);
        self.holding(now)
            .any(|cursor| cursor.offset < self.end() && !left_long_ago(cursor))
    }

    pub fn append(&mut self, channel: Channel, bytes: &[u8], now: Duration) {
        let end = self.end() + bytes.len() as u64;
        let crowded = self
            .runs
            .len()
            .checked_sub(MAX_RUNS)
            .map_or(0, |excess| self.runs[excess].1);
        let held = self
            .holding(now)
            .map(|cursor| cursor.offset)
            .min()
            .unwrap_or(u64::MAX);
        // Dropping first keeps the buffer from ever doubling past its capacity.
        self.drop_before(end.saturating_sub(CAPACITY).max(crowded.min(held)));
        self.bytes.extend(bytes);
        match self.runs.back_mut() {
            Some((last, run_end)) if *last == channel => *run_end = end,
            _ => self.runs.push_back((channel, end)),
        }
    }

    fn drop_before(&mut self, offset: u64) {
        let count = offset.saturating_sub(self.start).min(self.size());
        self.bytes.drain(..count as usize);
        self.start += count;
        while self.runs.front().is_some_and(|(_, end)| *end <= self.start) {
            self.runs.pop_front();
        }
    }

    pub fn discard(&mut self) {
        self.drop_before(self.end());
        self.shrink();
    }

    pub fn shrink(&mut self) {
        self.bytes.shrink_to_fit();
        self.runs.shrink_to_fit();
    }

    pub fn tail(&self, length: usize) -> Vec<u8> {
        self.bytes
            .range(self.bytes.len().saturating_sub(length)..)
            .copied()
            .collect()
    }

    /// With no offset, takes over from the last reader to leave, or else joins the foremost one.
    pub fn attach(&mut self, reader: Option<u64>, offset: Option<u64>) -> (AttachmentId, u64) {
        let same = self
            .cursors
            .iter()
            .position(|cursor| reader.is_some() && cursor.reader == reader);
        let successor = |cursor: &Cursor| {
            cursor.is_absent() && offset.is_none_or(|offset| offset <= cursor.offset)
        };
        let replaced = same
            .or_else(|| self.cursors.iter().rposition(successor))
            .map(|at| self.cursors.remove(at));
        let foremost = self.cursors.iter().map(|cursor| cursor.offset).max();
        let offset = offset
            .or(replaced.map(|cursor| cursor.offset))
            .or(foremost)
            .unwrap_or(0)
            .min(self.end());
        self.attachments += 1;
        self.cursors.push(Cursor {
            reader,
            offset,
            presence: Presence::Attached(AttachmentId(self.attachments)),
        });
        (AttachmentId(self.attachments), offset)
    }

    pub fn detach(&mut self, attachment: AttachmentId, now: Duration) {
        if let Some(at) = self
            .cursors
            .iter()
            .position(|cursor| cursor.presence == Presence::Attached(attachment))
        {
            self.leave(at, now, self.grace);
        }
    }

    /// Corrects a reader's place to what it really received, and detaches it if envd had not noticed yet.
    ///
    /// The host marks readers for a capture, after which it is back at once or never. So the short grace applies.
    pub fn mark(&mut self, reader: u64, offset: u64, now: Duration) {
        let Some(at) = self
            .cursors
            .iter()
            .position(|cursor| cursor.reader == Some(reader))
        else {
            return;
        };
        self.cursors[at].offset = offset.min(self.end());
        match &mut self.cursors[at].presence {
            Presence::Left { grace, .. } => *grace = GRACE,
            Presence::Attached(_) => self.leave(at, now, GRACE),
        }
    }

    fn leave(&mut self, at: usize, now: Duration, grace: Duration) {
        let cursor = self.cursors.remove(at);
        self.cursors.push(Cursor {
            presence: Presence::Left { at: now, grace },
            ..cursor
        });
        if self
            .cursors
            .iter()
            .filter(|cursor| cursor.is_absent())
            .count()
            > MAX_ABSENT
        {
            self.cursors
                .extract_if(.., |cursor| cursor.is_absent())
                .next();
        }
    }

    /// The next piece for a reader. Its offset is the one that follows it.
    pub fn read(&mut self, attachment: AttachmentId) -> Piece {
        let Some(cursor) = self
            .cursors
            .iter_mut()
            .find(|cursor| cursor.presence == Presence::Attached(attachment))
        else {
            return Piece::Lapsed;
        };
        let from = cursor.offset;
        if from < self.start {
            cursor.offset = self.start;
            return Piece::Cut {
                bytes: self.start - from,
                offset: self.start,
            };
        }
        let Some(&(channel, run_end)) = self
            .runs
            .get(self.runs.partition_point(|(_, end)| *end <= from))
        else {
            return Piece::CaughtUp { offset: from };
        };
        cursor.offset = run_end.min(from + MAX_PIECE);
        let range = (from - self.start) as usize..(cursor.offset - self.start) as usize;
        Piece::Output {
            channel,
            bytes: self.bytes.range(range).copied().collect(),
            offset: cursor.offset,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::ZERO;

    fn fill(log: &mut Log, bytes: u64, now: Duration) {
        for _ in 0..bytes / 1024 {
            log.append(Channel::Stdout, &[b'x'; 1024], now);
        }
    }

    #[test]
    fn channels_keep_their_order() {
        let mut log = Log::new(Keep::All, GRACE);
        let (attachment, _) = log.attach(None, None);
        for (channel, text) in [
            (Channel::Stdout, "a"),
            (Channel::Stdout, "b"),
            (Channel::Stderr, "c"),
        ] {
            log.append(channel, text.as_bytes(), NOW);
        }
        assert_eq!(
            log.read(attachment),
            Piece::Output {
                channel: Channel::Stdout,
                bytes: b"ab".into(),
                offset: 2
            }
        );
        assert_eq!(
            log.read(attachment),
            Piece::Output {
                channel: Channel::Stderr,
                bytes: b"c".into(),
                offset: 3
            }
        );
        assert_eq!(log.read(attachment), Piece::CaughtUp { offset: 3 });
    }

    #[test]
    fn an_absent_reader_holds_the_command_only_for_a_while() {
        let mut log = Log::new(Keep::All, GRACE);
        let (attachment, _) = log.attach(Some(1), None);
        assert_eq!(log.room(GRACE * 9), WINDOW);
        log.detach(attachment, NOW);
        fill(&mut log, CAPACITY, NOW);
        assert_eq!((log.room(NOW), log.next_expiry(NOW)), (0, Some(GRACE)));
        assert!(log.room(GRACE) > CAPACITY);

        fill(&mut log, 2048, GRACE);
        let (attachment, offset) = log.attach(Some(2), None);
        assert_eq!((offset, log.size()), (0, CAPACITY));
        assert_eq!(
            log.read(attachment),
            Piece::Cut {
                bytes: 2048,
                offset: 2048
            }
        );
    }

    #[test]
    fn what_a_resuming_reader_lost_on_the_way_is_kept_for_it() {
        let mut log = Log::new(Keep::All, RESUMING_GRACE);
        let (attachment, _) = log.attach(Some(1), None);
        while log.end() < 2 * CAPACITY {
            fill(&mut log, MAX_PIECE, NOW);
            log.read(attachment);
        }
        log.detach(attachment, NOW);
        let later = 6 * GRACE;
        assert_eq!(log.room(later), WINDOW);
        fill(&mut log, WINDOW, later);
        let (attachment, _) = log.attach(Some(2), Some(CAPACITY + WINDOW));
        assert!(matches!(log.read(attachment), Piece::Output { .. }));

        // A fork's copy does not wait as long.
        log.detach(attachment, later);
        log.mark(2, log.end(), later);
        assert_eq!(log.next_expiry(later), Some(later + GRACE));
    }

    #[test]
    fn a_mark_takes_back_what_was_sent_but_never_arrived() {
        let mut log = Log::new(Keep::All, GRACE);
        let (first, _) = log.attach(Some(1), None);
        log.append(Channel::Stdout, b"abcdef", NOW);
        log.read(first);
        log.mark(1, 2, NOW);
        assert_eq!(log.read(first), Piece::Lapsed);
        let (second, _) = log.attach(Some(2), None);
        log.mark(1, 2, NOW);
        log.detach(first, NOW);
        assert_eq!(
            log.read(second),
            Piece::Output {
                channel: Channel::Stdout,
                bytes: b"cdef".into(),
                offset: 6
            }
        );
        assert_eq!(log.attach(Some(3), None).1, 6);
    }
}
