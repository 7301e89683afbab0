//! A node over a [`World`], which takes its time and goes wrong when a test says so.

mod world;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use aenv_model::{BackendKind, Error, Remedy, Result};
use aenv_node_api::*;
use async_trait::async_trait;
use axum::body::Body;
use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio::sync::{RwLock, mpsc, oneshot};
use tokio::time::sleep;

pub use self::world::{GUEST_MIB, Guest, World};
use self::world::{full, no_guest};

pub const PARALLELISM: usize = 2;
/// What goes wrong with one call.
#[derive(Default)]
struct Mishap {
    stall_before: Duration,
    refusal: Option<Error>,
    stall_after: Duration,
    loses_answer: bool,
    /// The stream tells of it only after a later call.
    delays_stream: bool,
}

impl Mishap {
    fn draw(chance: &mut StdRng, call: &Call) -> Self {
        let needs_room = matches!(call, Call::Start(_) | Call::Resume(_) | Call::Rollback(_));
        let remedies = [
            None,
            Some(Remedy::Wait),
            Some(Remedy::Evict),
            Some(Remedy::Free {
                memory_mib: 2 * GUEST_MIB,
            }),
        ];
        let mut mishap = Self::default();
        match chance.random_range(0..100) {
            0..5 => mishap.refusal = Some(Error::internal("the node failed")),
            5..11 => mishap.loses_answer = true,
            11..23 if needs_room => {
                mishap.refusal = Some(full(remedies[chance.random_range(0..remedies.len())]))
            }
            23..35 => mishap.stall_before = Duration::from_millis(chance.random_range(1..12)),
            35..47 => mishap.stall_after = Duration::from_millis(chance.random_range(1..12)),
            47..70 => mishap.delays_stream = true,
            _ => {}
        }
        mishap
    }
}

pub struct FakeNode {
    info: NodeInfo,
    pub world: Mutex<World>,
    /// Starts wait while a test holds this for writing.
    pub gate: RwLock<()>,
}

impl FakeNode {
    pub fn new(backend: BackendKind) -> Arc<Self> {
        let info = NodeInfo {
            builder: None,
            backend,
            reason: "a test".into(),
            runtime: "1".into(),
            parallelism: PARALLELISM,
        };
        Arc::new(Self {
            info,
            world: Mutex::default(),
            gate: RwLock::default(),
        })
    }

    pub fn guest(&self, id: &SandboxId) -> Guest {
        self.world.lock().guests[id].clone()
    }

    pub fn ids(&self) -> BTreeSet<SandboxId> {
        self.world.lock().guests.keys().cloned().collect()
    }

    pub fn has_snapshot(&self, id: &SnapshotId) -> bool {
        self.world.lock().snapshots.contains_key(id)
    }

    /// It does nothing to a sandbox without a guest.
    pub fn crash(&self, id: &SandboxId, cause: &str) {
        self.take_guest(id, State::Stopped, |status| {
            status.cause = Some(cause.into())
        });
    }

    pub fn evict(&self, id: &SandboxId) {
        self.take_guest(id, State::Paused, |status| status.is_evicted = true);
    }

    /// As when there is room again.
    pub fn wake_evicted(&self) {
        let mut world = self.world.lock();
        let evicted = world
            .guests
            .values()
            .filter(|guest| guest.status.is_evicted);
        for id in evicted
            .map(|guest| guest.status.id.clone())
            .collect::<Vec<_>>()
        {
            world.run_after(&id, State::Resuming);
        }
        world.tell();
    }

    /// Asks control to give up a spare, and says whether it did.
    pub async fn run_short_of_memory(&self) -> bool {
        let (reply, answer) = oneshot::channel();
        let _ = self.world.lock().shortages.as_ref().unwrap().send(reply);
        answer.await.unwrap_or(false)
    }

    /// The calls that were open are gone, and it forgets which pauses were evictions. Guests survive unless the host
    /// restarts too.
    pub fn restart(&self, with_host: bool) {
        for id in self.ids() {
            if with_host {
                self.crash(&id, "the host restarted");
            }
            let state = self.guest(&id).status.state();
            if state == State::Paused {
                self.world.lock().show(&id, state, |_| {});
            }
        }
        let mut world = self.world.lock();
        world.open_calls = 0;
        world.untold.clear();
        // The next server may still have a record of one whose kill was cut short.
        world
            .guests
            .values_mut()
            .for_each(|guest| guest.is_unwanted = false);
    }

    fn take_guest(&self, id: &SandboxId, state: State, change: impl FnOnce(&mut SandboxStatus)) {
        let mut world = self.world.lock();
        if world
            .status(id)
            .is_ok_and(|status| status.state() == State::Running)
        {
            world.show(id, state, change);
            world.tell();
        }
    }

    async fn take_time_over(&self, call: &Call) {
        match call {
            Call::Start(request) => {
                {
                    let mut world = self.world.lock();
                    world.starts.push(request.snapshot.clone());
                    world.starting += 1;
                    world.most_starting = world.most_starting.max(world.starting);
                }
                drop(self.gate.read().await);
                sleep(Duration::from_millis(1)).await;
                self.world.lock().starting -= 1;
            }
            Call::Configure(_) => {
                let delay = self.world.lock().configure_delay;
                stall(delay).await;
            }
            _ => {}
        }
    }
}

async fn stall(time: Duration) {
    if time.is_zero() {
        tokio::task::yield_now().await
    } else {
        sleep(time).await
    }
}

#[async_trait]
impl Node for FakeNode {
    fn info(&self) -> &NodeInfo {
        &self.info
    }

    async fn call(&self, call: Call) -> Result<Answer> {
        let mishap = {
            let mut world = self.world.lock();
            world.open_calls += 1;
            if let Call::Kill(Kill(id)) = &call
                && let Some(guest) = world.guests.get_mut(id)
            {
                guest.is_unwanted = true;
            }
            world
                .chance
                .as_mut()
                .map(|chance| Mishap::draw(chance, &call))
                .unwrap_or_default()
        };
        self.take_time_over(&call).await;
        stall(mishap.stall_before).await;
        let answer = {
            let mut world = self.world.lock();
            let answer = match mishap.refusal {
                Some(refusal) => world.refuse(call, refusal),
                None => world.answer(call),
            };
            if !mishap.delays_stream {
                world.tell();
            }
            answer
        };
        stall(mishap.stall_after).await;
        self.world.lock().open_calls -= 1;
        if mishap.loses_answer {
            Err(Error::internal("the answer was lost"))
        } else {
            answer
        }
    }

    fn changes(&self) -> mpsc::UnboundedReceiver<SandboxStatus> {
        self.world.lock().listeners.add()
    }

    async fn import_image(&self, _: ImportImage, _: Progress) -> Result<ImportedImage> {
        no_guest()
    }

    async fn volume_content(
        &self,
        _: VolumeId,
        _: http::Request<Body>,
    ) -> Result<http::Response<Body>> {
        no_guest()
    }
}

impl Health for FakeNode {
    fn memory_shortages(&self) -> Option<mpsc::UnboundedReceiver<oneshot::Sender<bool>>> {
        let (sender, shortages) = mpsc::unbounded_channel();
        self.world.lock().shortages = Some(sender);
        Some(shortages)
    }
}

#[async_trait]
impl Traffic for FakeNode {
    async fn envd(&self, _: SandboxId, _: http::Request<Body>) -> Result<http::Response<Body>> {
        no_guest()
    }

    async fn dial(&self, _: SandboxId, _: Option<&str>, _: u16) -> Result<Connection> {
        no_guest()
    }
}
