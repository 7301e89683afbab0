//! Watchers, polled or streamed, that outlive a capture.
//!
//! CRIU cannot dump inotify on overlayfs. So a quiesce swaps each watcher's descriptor for a listing, and the next init
//! reports what has changed since.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use aenv_wire::Empty;
use aenv_wire::connect::Frame;
use aenv_wire::filesystem::{
    EventType, FilesystemEvent, WatchMessage, WatchRequest, WatcherEvents, WatcherId,
};
use aenv_wire::route::header;
use futures_util::{StreamExt, stream};
use nix::sys::statfs::{self, FsType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::task::spawn_local;

use super::inotify::{Armed, Change, Listing, Scope};
use super::{entry, not_a_directory};
use crate::clock::Clock;
use crate::error::{Code, Context, Failure, Result};
use crate::http::{self, Head, Response};
use crate::users::{Accounts, User};

const MAX_EVENTS: usize = 16_384;
/// How long a stream's watcher waits for the host to come back.
const GRACE: Duration = Duration::from_secs(10);
/// Bounds one call's reading, against a guest that never stops writing.
const MAX_BATCHES: usize = 256;
const NETWORK_FILESYSTEMS: [FsType; 3] = [
    statfs::NFS_SUPER_MAGIC,
    statfs::SMB_SUPER_MAGIC,
    statfs::FUSE_SUPER_MAGIC,
];

enum Source {
    Armed(AsyncFd<Armed>),
    Listed(Listing),
    Failed(Failure),
}

#[derive(Default)]
struct Events {
    queue: VecDeque<FilesystemEvent>,
    /// How many events came before the queue's first.
    start: u64,
    /// How many have been handed out.
    taken: u64,
}

impl Events {
    fn end(&self) -> u64 {
        self.start + self.queue.len() as u64
    }

    /// Fails once if events were dropped, and then goes on from the oldest kept.
    fn take(&mut self) -> Result<Option<FilesystemEvent>> {
        let Some(index) = self.taken.checked_sub(self.start) else {
            let dropped = self.start - std::mem::replace(&mut self.taken, self.start);
            return Err(Failure::new(
                Code::OutOfRange,
                format!("{dropped} events were dropped before they were read"),
            ));
        };
        Ok(self
            .queue
            .get(index as usize)
            .cloned()
            .inspect(|_| self.taken += 1))
    }
}

struct Watcher {
    scope: Scope,
    include_entry: bool,
    source: RefCell<Source>,
    events: RefCell<Events>,
    /// Counts the streams that have followed it. Only the latest may.
    streams: Cell<u64>,
    changed: Notify,
}

impl Watcher {
    fn record(&self, changes: Vec<Change>) {
        let accounts = self.include_entry.then(Accounts::read);
        let mut events = self.events.borrow_mut();
        for (name, kind) in changes {
            let exists = !matches!(kind, EventType::Remove | EventType::Rename);
            let describe = |accounts| {
                entry::describe(&self.scope.root.join(&name), accounts)
                    .ok()
                    .map(Box::new)
            };
            let entry = accounts.as_ref().filter(|_| exists).and_then(describe);
            let event = FilesystemEvent {
                name: name.to_string_lossy().into_owned(),
                kind,
                entry,
            };
            // As the kernel does, fold an event into an equal one that nobody has seen yet.
            if events.taken < events.end() {
                events
                    .queue
                    .pop_back_if(|last| last.name == event.name && last.kind == kind);
            }
            events.queue.push_back(event);
            if events.queue.len() > MAX_EVENTS {
                events.queue.pop_front();
                events.start += 1;
            }
        }
        self.changed.notify_waiters();
    }

    fn replace_source(&self, source: Source) {
        self.source.replace(source);
        self.changed.notify_waiters();
    }

    /// Takes what the kernel has queued, and returns whether that was all.
    fn catch_up(&self) -> bool {
        for _ in 0..MAX_BATCHES {
            let batch = match &*self.source.borrow() {
                Source::Armed(armed) => armed.get_ref().read(),
                _ => return true,
            };
            match batch {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                batch => match batch.on("watch", &self.scope.root) {
                    Ok(changes) => self.record(changes),
                    Err(failure) => self.replace_source(Source::Failed(failure)),
                },
            }
        }
        false
    }

    fn take(&self) -> Result<Option<FilesystemEvent>> {
        match (self.events.borrow_mut().take()?, &*self.source.borrow()) {
            (None, Source::Failed(failure)) => Err(failure.clone()),
            (event, _) => Ok(event),
        }
    }

    /// Reads events for as long as the watcher stays armed.
    fn listen(self: Rc<Self>) {
        spawn_local(async move {
            while matches!(*self.source.borrow(), Source::Armed(_)) {
                let readable = std::future::poll_fn(|context| match &*self.source.borrow() {
                    Source::Armed(armed) => armed
                        .poll_read_ready(context)
                        .map_ok(|mut ready| ready.clear_ready()),
                    _ => std::task::Poll::Ready(Ok(())),
                });
                tokio::select! {
                    _ = readable => while !self.catch_up() { tokio::task::yield_now().await },
                    () = self.changed.notified() => {}
                }
            }
        });
    }
}

fn arm(scope: &Scope) -> Result<Source> {
    let armed = Armed::new(scope.clone())
        .and_then(|armed| crate::readiness::register(armed, Interest::READABLE));
    armed.map(Source::Armed).on("watch", &scope.root)
}

pub struct Watchers {
    clock: Rc<Clock>,
    all: RefCell<BTreeMap<String, Rc<Watcher>>>,
    created: Cell<u64>,
}

impl Watchers {
    pub fn new(clock: Rc<Clock>) -> Self {
        Self {
            clock,
            all: RefCell::default(),
            created: Cell::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.borrow().is_empty()
    }

    fn new_id(&self) -> String {
        self.created.update(|count| count + 1);
        format!("w{}", self.created.get())
    }

    fn insert(&self, id: &str, request: &WatchRequest, user: &User) -> Result<Rc<Watcher>> {
        let root = user.resolve(&request.path);
        if !root.metadata().on("find", &root)?.is_dir() {
            return Err(not_a_directory(&root));
        }
        let filesystem = statfs::statfs(&root)
            .on("examine", &root)?
            .filesystem_type();
        if NETWORK_FILESYSTEMS.contains(&filesystem) && !request.allow_network_mounts {
            let why = "is on a network mount, where others' changes go unseen: allow network mounts to watch it anyway";
            return Err(Failure::invalid(format!("{} {why}", root.display())));
        }
        let scope = Scope {
            root,
            recursive: request.recursive,
        };
        let watcher = Rc::new(Watcher {
            source: RefCell::new(arm(&scope)?),
            scope,
            include_entry: request.include_entry,
            events: RefCell::default(),
            streams: Cell::default(),
            changed: Notify::new(),
        });
        watcher.clone().listen();
        self.all.borrow_mut().insert(id.to_owned(), watcher.clone());
        Ok(watcher)
    }

    fn get(&self, id: &str) -> Result<Rc<Watcher>> {
        let watcher = self.all.borrow().get(id).cloned();
        watcher.ok_or_else(|| Failure::new(Code::NotFound, format!("watcher '{id}' not found")))
    }

    pub fn create(&self, request: WatchRequest, user: &User) -> Result<WatcherId> {
        let watcher_id = self.new_id();
        self.insert(&watcher_id, &request, user)?;
        Ok(WatcherId { watcher_id })
    }

    pub fn take_events(&self, request: WatcherId) -> Result<WatcherEvents> {
        let watcher = self.get(&request.watcher_id)?;
        watcher.catch_up();
        let mut events = Vec::from_iter(watcher.take()?);
        events.extend(std::iter::from_fn(|| watcher.take().ok().flatten()));
        let taken = watcher.events.borrow().taken;
        watcher.events.replace(Events {
            queue: VecDeque::new(),
            start: taken,
            taken,
        });
        Ok(WatcherEvents { events })
    }

    pub fn remove(&self, request: WatcherId) -> Result<Empty> {
        let watcher = self.get(&request.watcher_id)?;
        self.all.borrow_mut().remove(&request.watcher_id);
        watcher.replace_source(Source::Failed(Failure::new(
            Code::NotFound,
            "the watcher was removed",
        )));
        Ok(Empty {})
    }

    pub fn stream(
        self: &Rc<Self>,
        head: &Head,
        request: WatchRequest,
        user: &User,
    ) -> Result<Response> {
        let id = http::number(head, header::READER)?
            .map_or_else(|| self.new_id(), |reader| format!("r{reader}"));
        let watcher = if request.offset.is_some() {
            self.get(&id)?
        } else {
            self.insert(&id, &request, user)?
        };
        let offset = request
            .offset
            .unwrap_or(0)
            .min(watcher.events.borrow().end());
        watcher.events.borrow_mut().taken = offset;
        watcher.streams.update(|count| count + 1);
        let follower = Follower {
            watchers: self.clone(),
            number: watcher.streams.get(),
            id,
            watcher,
        };
        let start = Frame::message(&WatchMessage {
            start: Some(Empty {}),
            offset: Some(offset),
            ..Default::default()
        });
        let rest = stream::unfold(Some(follower), |follower| async {
            let frame = follower.as_ref()?.next().await?;
            let follower = follower.filter(|_| !frame.is_end());
            Some((frame, follower))
        });
        Ok(http::frames(stream::iter([start]).chain(rest)))
    }

    pub fn disarm(&self) {
        for watcher in self
            .all
            .borrow()
            .values()
            .filter(|it| matches!(*it.source.borrow(), Source::Armed(_)))
        {
            // In this order a change in between is reported twice, rather than never.
            let listing = Listing::take(&watcher.scope);
            watcher.catch_up();
            if matches!(*watcher.source.borrow(), Source::Armed(_)) {
                watcher.replace_source(Source::Listed(listing));
            }
        }
    }

    pub fn rearm(&self) {
        for watcher in self
            .all
            .borrow()
            .values()
            .filter(|it| matches!(*it.source.borrow(), Source::Listed(_)))
        {
            let earlier = watcher
                .source
                .replace(arm(&watcher.scope).unwrap_or_else(Source::Failed));
            if let Source::Listed(before) = earlier {
                watcher.record(before.changes_to(&Listing::take(&watcher.scope)));
                watcher.clone().listen();
            }
        }
    }
}

/// One `WatchDir` stream.
struct Follower {
    watchers: Rc<Watchers>,
    watcher: Rc<Watcher>,
    id: String,
    number: u64,
}

impl Follower {
    async fn next(&self) -> Option<Frame> {
        while self.watcher.streams.get() == self.number {
            match self.watcher.take() {
                Ok(None) => self.watcher.changed.notified().await,
                Ok(filesystem) => {
                    let offset = Some(self.watcher.events.borrow().taken);
                    return Some(Frame::message(&WatchMessage {
                        filesystem,
                        offset,
                        ..Default::default()
                    }));
                }
                Err(failure) => return Some(Frame::end(Some(failure))),
            }
        }
        None
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let watchers = self.watchers.clone();
        let watcher = self.watcher.clone();
        let number = self.number;
        let watcher_id = std::mem::take(&mut self.id);
        spawn_local(async move {
            watchers
                .clock
                .sleep_until(Some(watchers.clock.now() + GRACE))
                .await;
            if watcher.streams.get() == number {
                let _ = watchers.remove(WatcherId { watcher_id });
            }
        });
    }
}
