//! The host's connections.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio::task::JoinHandle;

use crate::agent::Agent;
use crate::listener::Listener;
use crate::routes;

pub async fn serve(agent: Rc<Agent>, listener: Listener) {
    loop {
        match listener.accept().await {
            Ok(stream) => agent
                .connections
                .spawn(|id| serve_connection(agent.clone(), id, stream)),
            // Out of descriptors or memory. The connection waits in the backlog.
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    }
}

async fn serve_connection(agent: Rc<Agent>, id: ConnectionId, stream: UnixStream) {
    let service = service_fn(|request| {
        let answer = Box::pin(routes::answer(agent.clone(), id, request));
        async { Ok::<_, Infallible>(answer.await) }
    });
    let io = TokioIo::new(HostStream(stream));
    let _ = http1::Builder::new()
        .auto_date_header(false)
        .serve_connection(io, service)
        .with_upgrades()
        .await;
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConnectionId(u64);

/// Every task that holds a connection to the host.
#[derive(Default)]
pub struct Connections {
    last: Cell<ConnectionId>,
    tasks: Rc<RefCell<BTreeMap<ConnectionId, JoinHandle<()>>>>,
}

impl Connections {
    pub fn spawn<F: Future<Output = ()> + 'static>(&self, task: impl FnOnce(ConnectionId) -> F) {
        let id = ConnectionId(self.last.get().0 + 1);
        self.last.set(id);
        let task = task(id);
        let tasks = self.tasks.clone();
        let handle = tokio::task::spawn_local(async move {
            task.await;
            tasks.borrow_mut().remove(&id);
        });
        self.tasks.borrow_mut().insert(id, handle);
    }

    /// Returns once their descriptors are closed.
    pub async fn close_all_but(&self, spared: ConnectionId) {
        let to_close: Vec<_> = self
            .tasks
            .borrow_mut()
            .extract_if(.., |id, _| *id != spared)
            .collect();
        to_close.iter().for_each(|(_, task)| task.abort());
        for (_, task) in to_close {
            let _ = task.await;
        }
    }
}

/// A stream that is never half closed, so that the host takes end of file as proof that the descriptor is gone.
pub struct HostStream(pub UnixStream);

impl AsyncRead for HostStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl AsyncWrite for HostStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, buffer)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
