//! Accepts connections and ends them: those that stall, those that are too many, and all at a signal.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::Shutdown;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::Router;
use axum::http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::Stopping;
use crate::os;

/// The most that a connection buffers each way, and so the limit on a request's head.
const BUFFER_BYTES: usize = 64 << 10;
/// A client may take this many timeouts to read on in its response, or to finish sending what was refused.
const LONG_WAIT: u32 = 3;
/// A closing connection waits so long for more of the client's bytes, and less once the server stops.
const LINGER: Duration = Duration::from_secs(5);
const LINGER_AT_STOP: Duration = Duration::from_millis(100);
/// After `accept` has failed, as it does while all descriptors are taken.
const ACCEPT_PAUSE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    /// For a request's head, and for an idle connection's next one.
    pub timeout: Duration,
}

/// Comes with each request.
#[derive(Clone)]
pub struct Connection(Weak<()>);

/// While it lives, its connection is not closed to make room for another.
pub struct InUse {
    _user: Option<Arc<()>>,
}

impl Connection {
    pub fn keep_open(&self) -> InUse {
        InUse { _user: self.0.upgrade() }
    }
}

/// The open connections, the oldest first, each with the count of its users: its own task, and any [`InUse`].
#[derive(Default)]
struct Open(VecDeque<(AbortHandle, Weak<()>)>);

impl Open {
    /// Closes the oldest that has no whole request to be answered, and says whether there was one.
    fn close_idle(&mut self) -> bool {
        let idle = self.0.iter().position(|(_, users)| users.strong_count() == 1);
        idle.and_then(|index| self.0.remove(index)).map(|(task, _)| task.abort()).is_some()
    }
}

/// Serves until the server stops and the last connection has ended.
pub async fn serve_all(listener: TcpListener, routes: Router, limits: Limits, stopping: Stopping) {
    let mut tasks = JoinSet::new();
    let mut open = Open::default();
    loop {
        let accepted = tokio::select! {
            () = stopping.clone().wait() => break,
            Some(_) = tasks.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        open.0.retain(|(task, _)| !task.is_finished());
        match accepted {
            Ok((socket, _)) if open.0.len() < limits.connections || open.close_idle() => {
                let user = Arc::new(());
                let users = Arc::downgrade(&user);
                let task = tasks.spawn(serve_one(socket, routes.clone(), limits, user, stopping.clone()));
                open.0.push_back((task, users));
            }
            Ok(_) => {}
            Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
            Err(_) => {
                open.close_idle();
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop(listener);
    while tasks.join_next().await.is_some() {}
}

async fn serve_one(mut socket: TcpStream, routes: Router, limits: Limits, user: Arc<()>, stopping: Stopping) {
    socket.set_nodelay(true).ok();
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(Connection(Arc::downgrade(&user)));
        routes.call(request)
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(limits.timeout).max_buf_size(BUFFER_BYTES);
    let served = {
        // Ending a connection whose client has stopped reading frees the answer that it holds.
        let socket = os::with_stall_limit(&mut socket, limits.timeout * LONG_WAIT);
        let mut connection = pin!(http.serve_connection(TokioIo::new(socket), service));
        tokio::select! {
            served = connection.as_mut() => served,
            () = stopping.clone().wait() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    if !served.is_err_and(|cause| cause.is_timeout()) {
        timeout(limits.timeout * LONG_WAIT, linger(&socket, stopping)).await.ok();
    }
}

/// Discards what the client still sends. To close on unread bytes would reset the connection, and a client that sends
/// its whole request before it reads would see a broken pipe in place of the refusal.
async fn linger(socket: &TcpStream, stopping: Stopping) {
    SockRef::from(socket).shutdown(Shutdown::Write).ok();
    let mut discarded = vec![0; BUFFER_BYTES];
    loop {
        let stopped = async {
            stopping.clone().wait().await;
            sleep(LINGER_AT_STOP).await;
        };
        tokio::select! {
            Ok(()) = socket.readable() => {}
            () = sleep(LINGER) => return,
            () = stopped => return,
        }
        match socket.try_read(&mut discarded) {
            Ok(1..) => tokio::task::yield_now().await,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
        }
    }
}
