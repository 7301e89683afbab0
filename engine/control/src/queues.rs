//! Whose start comes next. Each project has a queue, which is served in order, and several starts run side by side.
//!
//! The project with the fewest starts under way goes next, and of equals the one that was served longest ago. A queue
//! that the host has refused is blocked: it tries once in each round until a start succeeds, and holds up no other.
//! Pools refill with the permits that are left.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use aenv_model::Project;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::tasks::Tasks;

/// Memory and disk come free without anybody being told.
const ROUND: Duration = Duration::from_millis(50);
/// A queue that is passed over still tries this often, since it may be able to end a spare that the first may not.
const LONGEST_PASSED_OVER: Duration = Duration::from_secs(1);

/// A handle: clones share one state.
#[derive(Clone)]
pub(crate) struct Queues(Arc<Mutex<State>>);

struct State {
    /// How many starts run at once.
    width: usize,
    queues: HashMap<Project, Queue>,
    refills: usize,
    /// Numbers entries and services, in the order that they happen.
    clock: u64,
    /// The entry that is trying for a blocked queue. They try one by one, so that room goes to whoever is next.
    retrying: Option<u64>,
    has_rounds: bool,
    tasks: Tasks,
}

#[derive(Default)]
struct Queue {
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

/// A caller's entry in its project's queue, until dropped.
pub(crate) struct QueueEntry {
    queues: Queues,
    project: Project,
    number: u64,
}

/// A permit for starting a warm spare, until dropped.
pub(crate) struct RefillPermit(Queues);

impl Queues {
    pub(crate) fn new(width: usize, tasks: Tasks) -> Self {
        let width = width.max(1);
        let queues = HashMap::new();
        let state = State {
            width,
            queues,
            refills: 0,
            clock: 0,
            retrying: None,
            has_rounds: false,
            tasks,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub(crate) fn waiting(&self) -> usize {
        self.0
            .lock()
            .queues
            .values()
            .map(|queue| queue.waiting.len())
            .sum()
    }

    /// How many of a project's starts are waiting or under way.
    pub(crate) fn length(&self, project: &Project) -> usize {
        self.0
            .lock()
            .queues
            .get(project)
            .map_or(0, |queue| queue.waiting.len() + queue.starting.len())
    }

    /// Refills leave half of the permits free, and get none while a caller of their own project waits. However busy
    /// other projects keep the host, one refill can run.
    pub(crate) fn try_refill(&self, project: &Project) -> Option<RefillPermit> {
        let mut state = self.0.lock();
        let is_free = !state.is_busy() && state.refills < state.width.div_ceil(2);
        let may_go = match state.queues.get(project) {
            Some(queue) => is_free && queue.flow == Flow::Open && queue.waiting.is_empty(),
            None => is_free || state.refills == 0,
        };
        if !may_go {
            return None;
        }
        state.refills += 1;
        Some(RefillPermit(self.clone()))
    }

    pub(crate) fn join(&self, project: &Project) -> QueueEntry {
        QueueEntry {
            queues: self.clone(),
            project: project.clone(),
            number: self.0.lock().tick(),
        }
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

    fn queue(&mut self, project: &Project) -> &mut Queue {
        let served_at = self.clock;
        self.queues.entry(project.clone()).or_insert_with(|| Queue {
            served_at,
            ..Queue::default()
        })
    }

    fn is_busy(&self) -> bool {
        self.refills
            + self
                .queues
                .values()
                .map(|queue| queue.starting.len())
                .sum::<usize>()
            >= self.width
    }

    fn give_permits(&mut self) {
        while !self.is_busy() {
            let may_retry = self.retrying.is_none();
            let may_go =
                |queue: &Queue| queue.flow == Flow::Open || queue.flow == Flow::Due && may_retry;
            let ready = self
                .queues
                .values_mut()
                .filter(|queue| may_go(queue) && !queue.waiting.is_empty());
            let Some(queue) = ready.min_by_key(|queue| (queue.starting.len(), queue.served_at))
            else {
                return;
            };
            let Some((number, wake)) = queue.waiting.pop_first() else {
                return;
            };
            queue.starting.insert(number);
            if queue.flow == Flow::Due {
                queue.flow = Flow::Blocked;
                self.retrying = Some(number);
            }
            // A caller that has stopped waiting gives the permit back when it drops its entry.
            let _ = wake.send(());
        }
    }

    fn take_permit_back(&mut self, entry: &QueueEntry) -> &mut Queue {
        self.retrying.take_if(|number| *number == entry.number);
        let queue = self.queue(&entry.project);
        queue.starting.remove(&entry.number);
        queue
    }

    /// False when no queue is blocked any more.
    fn begin_round(&mut self) -> bool {
        self.retrying = None;
        self.has_rounds = false;
        for queue in self
            .queues
            .values_mut()
            .filter(|queue| queue.flow != Flow::Open)
        {
            queue.flow = Flow::Due;
            self.has_rounds = true;
        }
        self.give_permits();
        self.has_rounds
    }
}

impl QueueEntry {
    /// Gives back any permit that it has, and waits for the next. It keeps its entry in the order.
    pub(crate) async fn wait(&self) {
        let (wake, woken) = oneshot::channel();
        {
            let mut state = self.queues.0.lock();
            state
                .take_permit_back(self)
                .waiting
                .insert(self.number, wake);
            state.give_permits();
        }
        let _ = woken.await;
    }

    /// Blocks the queue. Gives the time of the first refusal since it was last empty.
    pub(crate) fn refused(&self) -> Instant {
        let mut state = self.queues.0.lock();
        if !state.has_rounds {
            state.has_rounds = true;
            tokio::spawn(self.queues.clone().run_rounds());
        }
        let queue = state.queue(&self.project);
        queue.flow = Flow::Blocked;
        queue.last_refused = Some(Instant::now());
        *queue.first_refused.get_or_insert_with(Instant::now)
    }

    /// After a refusal that any start would have had. A later queue could succeed only with room that came free this
    /// moment, and so out of order.
    pub(crate) fn end_round(&self) {
        let has_just_tried = |queue: &Queue| {
            queue
                .last_refused
                .is_some_and(|at| at.elapsed() < LONGEST_PASSED_OVER)
        };
        for queue in self.queues.0.lock().queues.values_mut() {
            if queue.flow == Flow::Due && has_just_tried(queue) {
                queue.flow = Flow::Blocked;
            }
        }
    }

    pub(crate) fn served(self, has_started: bool) {
        let mut state = self.queues.0.lock();
        let now = state.tick();
        let queue = state.queue(&self.project);
        queue.served_at = now;
        if has_started {
            queue.flow = Flow::Open;
        }
    }
}

impl Drop for QueueEntry {
    fn drop(&mut self) {
        let mut state = self.queues.0.lock();
        let queue = state.take_permit_back(self);
        queue.waiting.remove(&self.number);
        // The next may be smaller, and if its time is up too it should hear so at once.
        if queue.flow == Flow::Blocked {
            queue.flow = Flow::Due;
        }
        if queue.waiting.is_empty() && queue.starting.is_empty() {
            state.queues.remove(&self.project);
        }
        state.give_permits();
        state.tasks.room_changed();
    }
}

impl Drop for RefillPermit {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.refills -= 1;
        state.give_permits();
        state.tasks.room_changed();
    }
}
