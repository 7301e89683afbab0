//! The task that looks after one command.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{ErrorKind, Read, Write};
use std::rc::{Rc, Weak};
use std::task::Poll;
use std::time::Duration;

use aenv_wire::process::{Killer, StartRequest};
use tokio::io::Interest;
use tokio::sync::{Notify, mpsc};
use tokio::task::{spawn_local, yield_now};

use super::command::{Command, Descriptor, Live, Outcome};
use super::history::History;
use super::launch::launch;
use super::log::{Channel, GRACE, Log, RESUMING_GRACE};
use super::tree::ProcessTree;
use crate::agent::Agent;
use crate::error::Result;
use crate::users::User;

const READ_SIZE: usize = 32 << 10;
/// How long after its own process has ended a command still takes its children's output, as from `> >(tee log)`.
const LINGER: Duration = Duration::from_millis(250);
/// The most that the dead process itself can have left in two pipes.
const MAX_LEFT_IN_PIPES: u64 = 2 << 20;

pub fn spawn(
    agent: &Rc<Agent>,
    request: StartRequest,
    user: &User,
    timeout: Option<Duration>,
) -> Result<Rc<Command>> {
    let label = agent.processes.labels.issue(agent.kernel.is_some());
    let launched = launch(agent, &request, user, label.clone())?;
    let grace = if request.aenv.is_some() {
        RESUMING_GRACE
    } else {
        GRACE
    };
    let history = History::new(
        agent.processes.next_number(),
        &request.process,
        request.aenv.and_then(|options| options.shell),
        agent.clock.now(),
    );
    let mut config = request.process;
    if request.aenv.is_some() {
        config.envs.clear();
    }
    let (input, feeder) = launched.input.map(start_feeding).unzip();
    let command = Rc::new(Command {
        pid: launched.pid,
        tree: ProcessTree {
            leader: launched.pid,
            label,
        },
        tag: request.tag,
        has_terminal: request.pty.is_some(),
        history,
        clock: agent.clock.clone(),
        live: RefCell::new(Some(Live {
            config,
            input,
            terminal: launched.terminal,
        })),
        log: RefCell::new(Log::new(request.aenv.unwrap_or_default().keep, grace)),
        status: Cell::new(None),
        later_output: RefCell::default(),
        outcome: Cell::new(None),
        is_unheard: Cell::new(false),
        changed: Notify::new(),
    });
    agent.processes.insert(command.clone());

    let deadline = timeout.map(|timeout| agent.clock.now().saturating_add(timeout));
    let agent = agent.clone();
    let started = command.clone();
    let mut outputs = launched.outputs;
    spawn_local(async move {
        command.history.count_earlier_kills();
        let outcome = collect(&command, &mut outputs, deadline).await;
        feeder.inspect(|feeder| feeder.abort());
        command.live.take();
        command.log.borrow_mut().shrink();
        command.outcome.set(Some(outcome));
        command.changed.notify_waiters();
        agent.processes.mark_ended(&command);
        // Closing a terminal hangs up on what is left. Closing a pipe would kill a daemon at its next line.
        for (_, pipe) in outputs
            .into_iter()
            .filter(|(channel, _)| *channel != Channel::Terminal)
        {
            spawn_local(read_on(pipe, Rc::downgrade(&command)));
        }
    });
    Ok(started)
}

/// Moves output into the log until the command has ended. Outputs that are still open then stay in the list.
async fn collect(
    command: &Command,
    outputs: &mut Vec<(Channel, Descriptor)>,
    deadline: Option<Duration>,
) -> Outcome {
    let mut timed_out = false;
    let mut linger_until = None;
    let mut last_offset = None;
    loop {
        let now = command.clock.now();
        let status = command.status.get();
        if status.is_some() {
            linger_until.get_or_insert(now + LINGER);
        } else if !timed_out && deadline.is_some_and(|deadline| deadline <= now) {
            timed_out = true;
            command.history.killer.set(Some(Killer::Timeout));
            command.tree.kill().await;
            continue;
        }

        let before = command.log.borrow().end();
        outputs.retain(|(channel, source)| read_once(command, *channel, source, now));
        let end = command.log.borrow().end();
        let room = command.log.borrow().room(now);
        let overdue = linger_until.is_some_and(|until| until <= now);
        let drained = overdue
            && (end == before && room > 0
                || end >= *last_offset.get_or_insert(end + MAX_LEFT_IN_PIPES));
        if let Some(status) = status.filter(|_| outputs.is_empty() || drained) {
            return if timed_out {
                Outcome::TimedOut
            } else {
                Outcome::Finished(status)
            };
        }
        if end > before {
            command.changed.notify_waiters();
            yield_now().await;
            continue;
        }

        let alarms = [
            deadline,
            linger_until,
            command.log.borrow().next_expiry(now),
        ];
        let readable = poll_fn(|context| {
            let any = outputs
                .iter()
                .any(|(_, source)| source.poll_read_ready(context).is_ready());
            if any { Poll::Ready(()) } else { Poll::Pending }
        });
        tokio::select! {
            () = command.changed.notified() => {}
            () = readable, if room > 0 => {}
            () = command.clock.sleep_until(alarms.into_iter().flatten().filter(|alarm| *alarm > now).min()) => {}
        }
    }
}

/// Returns whether the source is still open. It is not inlined, to keep its buffer off the stack of an idle envd.
#[inline(never)]
fn read_once(command: &Command, channel: Channel, source: &Descriptor, now: Duration) -> bool {
    let mut log = command.log.borrow_mut();
    let mut buffer = [0; READ_SIZE];
    let buffer = &mut buffer[..log.room(now).min(READ_SIZE as u64) as usize];
    if buffer.is_empty() {
        return true;
    }
    match source.try_io(Interest::READABLE, |mut file| file.read(buffer)) {
        Ok(0) => false,
        Ok(length) => {
            log.append(channel, &buffer[..length], now);
            true
        }
        // A terminal ends with EIO.
        Err(error) => matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
    }
}

/// Takes what is written to a pipe after its command has ended.
async fn read_on(pipe: Descriptor, command: Weak<Command>) {
    let read = |mut file: &std::fs::File| -> std::io::Result<usize> {
        let mut buffer = [0; READ_SIZE];
        let length = file.read(&mut buffer)?;
        if let Some(command) = command.upgrade() {
            command.add_later_output(&buffer[..length]);
        }
        Ok(length)
    };
    while let Ok(1..) = pipe.async_io(Interest::READABLE, &read).await {
        yield_now().await;
    }
}

/// Input is queued a message at a time, so that a call has either delivered all of it or none.
fn start_feeding(input: Descriptor) -> (mpsc::Sender<Vec<u8>>, tokio::task::JoinHandle<()>) {
    let (sender, mut messages) = mpsc::channel::<Vec<u8>>(1);
    let task = spawn_local(async move {
        while let Some(message) = messages.recv().await {
            let mut rest = &message[..];
            while !rest.is_empty() {
                let Ok(mut guard) = input.writable().await else {
                    return;
                };
                if guard.ready().is_write_closed() {
                    return;
                }
                match guard.try_io(|input| input.get_ref().write(rest)) {
                    Ok(Ok(written)) => rest = &rest[written..],
                    Ok(Err(_)) => return,
                    Err(_would_block) => {}
                }
            }
        }
    });
    (sender, task)
}
