//! How the guests of a group are captured at one moment: none runs again until all have stood still together.

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The guest waits until this is dropped.
type Waiting = oneshot::Sender<()>;

/// One guest's part. By default it is alone, and never waits. Dropping it holds up nobody.
#[derive(Default)]
pub struct Standstill {
    ready: Meeting,
    stopped: Meeting,
}

#[derive(Default)]
struct Meeting(Mutex<Option<oneshot::Sender<Waiting>>>);

/// The node's side of one meeting.
pub struct Arrivals(Vec<oneshot::Receiver<Waiting>>);

impl Standstill {
    /// Each guest's part, and their arrivals at [`Self::ready`] and at [`Self::stopped`].
    pub fn of_group(guests: usize) -> (Vec<Self>, Arrivals, Arrivals) {
        let mut ready = Arrivals(Vec::new());
        let mut stopped = Arrivals(Vec::new());
        let part = |_| Self {
            ready: ready.invite(),
            stopped: stopped.invite(),
        };
        let parts = (0..guests).map(part).collect();
        (parts, ready, stopped)
    }

    /// Whether [`Self::stopped`] may wait, so that nothing which the others need may be held until then.
    pub fn will_wait(&self) -> bool {
        self.stopped.0.lock().is_some()
    }

    /// When all that can be done while the guest runs is done.
    pub async fn ready(&self) {
        self.ready.attend().await;
    }

    /// While the guest stands still, once no packet can change what is saved of it.
    pub async fn stopped(&self) {
        self.stopped.attend().await;
    }
}

impl Meeting {
    async fn attend(&self) {
        let arrival = self.0.lock().take();
        if let Some(arrival) = arrival {
            let (waiting, released) = oneshot::channel();
            let _ = arrival.send(waiting);
            let _ = released.await;
        }
    }
}

impl Arrivals {
    fn invite(&mut self) -> Meeting {
        let (arrival, arrived) = oneshot::channel();
        self.0.push(arrived);
        Meeting(Mutex::new(Some(arrival)))
    }

    /// Does the work while every guest waits, or has given up its capture.
    pub async fn while_all_wait<T>(self, work: impl Future<Output = T>) -> T {
        let _waiting = join_all(self.0).await;
        work.await
    }
}
