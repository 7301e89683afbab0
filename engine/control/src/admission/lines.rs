//! Whose start comes next. Each project has a line, which is served in order, and several starts run side by side.
//!
//! The project with the fewest starts under way goes next, and of equals the one that was served longest ago. A line
//! that the host has refused is blocked: it tries once in each round until a start succeeds, and holds up no other.
//! Pools refill with the turns that are left.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep};

/// Memory and disk come free without anybody being told.
const ROUND: Duration = Duration::from_millis(50);
/// A line that is passed over still tries this often, since it may be able to end a spare that the first may not.
const LONGEST_PASSED_OVER: Duration = Duration::from_secs(1);

/// A handle: clones share one state.
#[derive(Clone)]
pub(crate) struct Lines(Arc<Mutex<State>>);

struct State {
    /// How many starts run at once.
    width: usize,
    lines: HashMap<String, Line>,
    refills: usize,
    /// Numbers places and services, in the order that they happen.
    clock: u64,
    /// The place that is trying for a blocked line. They try one by one, so that room goes to whoever is next.
    retrying: Option<u64>,
    has_rounds: bool,
    turn_ended: watch::Sender<()>,
}

#[derive(Default)]
struct Line {
    waiting: BTreeMap<u64, oneshot::Sender<()>>,
    starting: BTreeSet<u64>,
    served_at: u64,
    first_refused: Option<Instant>,
    last_refused: Option<Instant>,
    flow: Flow,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Flow {
    #[default]
    Open,
    Blocked,
    /// Blocked, and yet to try in this round.
    Due,
}

/// A caller's place in its project's line, until dropped.
pub(super) struct Place {
    lines: Lines,
    project: String,
    number: u64,
}

/// A turn for starting a warm spare, until dropped.
pub(crate) struct Refill(Lines);

impl Lines {
    /// `turn_ended` hears whenever a refill may have become possible.
    pub(crate) fn new(width: usize, turn_ended: watch::Sender<()>) -> Self {
        let (width, lines) = (width.max(1), HashMap::new());
        let state = State { width, lines, refills: 0, clock: 0, retrying: None, has_rounds: false, turn_ended };
        Self(Arc::new(Mutex::new(state)))
    }

    pub(crate) fn waiting(&self) -> usize {
        self.0.lock().lines.values().map(|line| line.waiting.len()).sum()
    }

    /// How many of a project's starts are waiting or under way.
    pub(super) fn length(&self, project: &str) -> usize {
        self.0.lock().lines.get(project).map_or(0, |line| line.waiting.len() + line.starting.len())
    }

    /// Refills leave half of the turns free, and get none while a caller of their own project waits. However busy
    /// other projects keep the host, one refill can run.
    pub(crate) fn try_refill(&self, project: &str) -> Option<Refill> {
        let mut state = self.0.lock();
        let is_free = !state.is_busy() && state.refills < state.width.div_ceil(2);
        let may_go = match state.lines.get(project) {
            Some(line) => is_free && line.flow == Flow::Open && line.waiting.is_empty(),
            None => is_free || state.refills == 0,
        };
        if !may_go {
            return None;
        }
        state.refills += 1;
        Some(Refill(self.clone()))
    }

    pub(super) fn join(&self, project: &str) -> Place {
        Place { lines: self.clone(), project: project.to_owned(), number: self.0.lock().tick() }
    }

    async fn run_rounds(self) {
        loop {
            sleep(ROUND).await;
            if !self.0.lock().begin_round() {
                return;
            }
        }
    }
}

impl State {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    fn line(&mut self, project: &str) -> &mut Line {
        let served_at = self.clock;
        self.lines.entry(project.to_owned()).or_insert_with(|| Line { served_at, ..Line::default() })
    }

    fn is_busy(&self) -> bool {
        self.refills + self.lines.values().map(|line| line.starting.len()).sum::<usize>() >= self.width
    }

    fn give_turns(&mut self) {
        while !self.is_busy() {
            let may_retry = self.retrying.is_none();
            let may_go = |line: &Line| line.flow == Flow::Open || line.flow == Flow::Due && may_retry;
            let ready = self.lines.values_mut().filter(|line| may_go(line) && !line.waiting.is_empty());
            let Some(line) = ready.min_by_key(|line| (line.starting.len(), line.served_at)) else { return };
            let Some((number, wake)) = line.waiting.pop_first() else { return };
            line.starting.insert(number);
            if line.flow == Flow::Due {
                (line.flow, self.retrying) = (Flow::Blocked, Some(number));
            }
            // A caller that has stopped waiting gives the turn back when it drops its place.
            let _ = wake.send(());
        }
    }

    fn end_turn(&mut self, place: &Place) -> &mut Line {
        self.retrying.take_if(|number| *number == place.number);
        let line = self.line(&place.project);
        line.starting.remove(&place.number);
        line
    }

    /// False when no line is blocked any more.
    fn begin_round(&mut self) -> bool {
        (self.retrying, self.has_rounds) = (None, false);
        for line in self.lines.values_mut().filter(|line| line.flow != Flow::Open) {
            (line.flow, self.has_rounds) = (Flow::Due, true);
        }
        self.give_turns();
        self.has_rounds
    }
}

impl Place {
    /// Gives back any turn that it has, and waits for the next. It keeps its place in the order.
    pub(super) async fn turn(&self) {
        let (wake, woken) = oneshot::channel();
        {
            let mut state = self.lines.0.lock();
            state.end_turn(self).waiting.insert(self.number, wake);
            state.give_turns();
        }
        let _ = woken.await;
    }

    /// Blocks the line. Gives the time of the first refusal since it was last empty.
    pub(super) fn refused(&self) -> Instant {
        let mut state = self.lines.0.lock();
        if !std::mem::replace(&mut state.has_rounds, true) {
            tokio::spawn(self.lines.clone().run_rounds());
        }
        let line = state.line(&self.project);
        line.flow = Flow::Blocked;
        line.last_refused = Some(Instant::now());
        *line.first_refused.get_or_insert_with(Instant::now)
    }

    /// After a refusal that any start would have had. A later line could succeed only with room that came free this
    /// moment, and so out of its turn.
    pub(super) fn end_round(&self) {
        let has_just_tried = |line: &Line| line.last_refused.is_some_and(|at| at.elapsed() < LONGEST_PASSED_OVER);
        for line in self.lines.0.lock().lines.values_mut() {
            if line.flow == Flow::Due && has_just_tried(line) {
                line.flow = Flow::Blocked;
            }
        }
    }

    pub(super) fn served(self, has_started: bool) {
        let mut state = self.lines.0.lock();
        let now = state.tick();
        let line = state.line(&self.project);
        line.served_at = now;
        if has_started {
            line.flow = Flow::Open;
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = self.lines.0.lock();
        let line = state.end_turn(self);
        line.waiting.remove(&self.number);
        // The next may be smaller, and if its time is up too it should hear so at once.
        if line.flow == Flow::Blocked {
            line.flow = Flow::Due;
        }
        if line.waiting.is_empty() && line.starting.is_empty() {
            state.lines.remove(&self.project);
        }
        state.give_turns();
        state.turn_ended.send_replace(());
    }
}

impl Drop for Refill {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.refills -= 1;
        state.give_turns();
        state.turn_ended.send_replace(());
    }
}
