//! Sends requests to other servers, over TLS connections that are kept for reuse.

use std::collections::HashMap;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::body::{Body, to_bytes};
use axum::http::header::{CONNECTION, HOST, UPGRADE};
use axum::http::{HeaderValue, Request, Response, StatusCode};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::{self, Upgraded};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use spacelet_cluster::{Database, Peer};
use spacelet_vmm::proxy::{Network, Stream};
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::net::TcpStream;
use tokio::select;
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use super::identity::Identity;
use crate::sync::lock;
use crate::{Code, Problem, Result};

/// The id of the server that a request is meant for, since another may have its address by now.
pub const TARGET_HEADER: &str = "spacelet-server";
/// Marks what a server asks for itself, as opposed to a client's request that it passes on.
pub const OWN_REQUEST_HEADER: &str = "spacelet-own-request";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Well below the time after which the other end closes an idle connection.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);
const MAX_IDLE_CONNECTIONS: usize = 64;
const MAX_PROBLEM_BYTES: usize = 64 << 10;

pub struct Link {
    identity: OnceCell<Identity>,
    /// Replaces the system's network.
    network: Option<Arc<dyn Network>>,
    /// By the server's id.
    pools: Mutex<HashMap<String, Arc<Pool>>>,
}

#[derive(Default)]
struct Pool {
    /// The most recently used comes last.
    idle: Mutex<Vec<(SendRequest<Body>, Instant)>>,
    /// Ends the requests to a server that has frozen, once it has lost its lease.
    has_departed: watch::Sender<bool>,
}

/// A request that could not be sent at all, and so may go to another server.
pub struct Unsent {
    pub problem: Problem,
    pub request: Option<Box<Request<Body>>>,
}

#[derive(Deserialize)]
struct ProblemFields {
    code: Code,
    detail: String,
}

impl Link {
    pub fn new(network: Option<Arc<dyn Network>>) -> Self {
        Self {
            identity: OnceCell::new(),
            network,
            pools: Mutex::default(),
        }
    }

    pub(super) async fn load_identity(&self, database: &Database) -> Result<()> {
        let load = || Identity::load(database);
        self.identity.get_or_try_init(load).await.map(drop)
    }

    /// `None` unless the other end is a server of this cluster.
    pub async fn accept(&self, stream: Box<dyn Stream>) -> Option<Box<dyn Stream>> {
        let handshake = self.identity.get()?.accept(stream);
        timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?.ok()
    }

    pub async fn send(
        &self,
        peer: &Peer,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Unsent> {
        let failed = |cause: &dyn Display, request: Option<_>| Unsent {
            problem: unreachable(peer, cause),
            request: request.map(Box::new),
        };
        if let Ok(id) = HeaderValue::from_str(&peer.id) {
            request.headers_mut().insert(TARGET_HEADER, id);
        }
        let pool = self.pool(peer);
        loop {
            let idle = pool.take_idle();
            let is_new = idle.is_none();
            let mut sender = match idle {
                Some(sender) => sender,
                None => match self.connect(peer, &pool).await {
                    Ok(sender) => sender,
                    Err(error) => return Err(failed(&error, Some(request))),
                },
            };
            match sender.try_send_request(request).await {
                Ok(response) => {
                    tokio::spawn(pool.keep_when_ready(sender));
                    return Ok(response.map(Body::new));
                }
                Err(mut error) => match error.take_message() {
                    Some(unsent) if !is_new => request = unsent,
                    unsent => return Err(failed(&error.into_error(), unsent)),
                },
            }
        }
    }

    /// Has `peer` do what one of the link's own routes does.
    pub async fn call(&self, peer: &Peer, path: &str) -> Result<()> {
        let request = Request::post(path).header(HOST, "cluster");
        self.expect(peer, request, StatusCode::NO_CONTENT).await?;
        Ok(())
    }

    /// As [`call`](Self::call), for a route that then carries bytes both ways.
    pub async fn open_stream(&self, peer: &Peer, path: &str) -> Result<TokioIo<Upgraded>> {
        let request = Request::post(path)
            .header(HOST, "cluster")
            .header(CONNECTION, "upgrade")
            .header(UPGRADE, "spacelet");
        let response = self.expect(peer, request, StatusCode::SWITCHING_PROTOCOLS);
        let upgraded = upgrade::on(response.await?).await;
        Ok(TokioIo::new(
            upgraded.map_err(|error| unreachable(peer, &error))?,
        ))
    }

    /// Completes once `peer` has lost its lease.
    pub fn until_departed(&self, peer: &Peer) -> impl Future<Output = ()> + use<> {
        self.pool(peer).until_departed()
    }

    /// The servers that have been sent anything.
    pub(super) fn known(&self) -> Vec<String> {
        lock(&self.pools).keys().cloned().collect()
    }

    pub(super) fn forget(&self, server: &str) {
        if let Some(pool) = lock(&self.pools).remove(server) {
            pool.has_departed.send_replace(true);
        }
    }

    async fn expect(
        &self,
        peer: &Peer,
        request: axum::http::request::Builder,
        status: StatusCode,
    ) -> Result<Response<Body>> {
        let request = request.header(OWN_REQUEST_HEADER, "1").body(Body::empty());
        let request = request.map_err(|error| Code::Internal.because(error))?;
        let sent = self.send(peer, request).await;
        let response = sent.map_err(|unsent| unsent.problem)?;
        if response.status() == status {
            return Ok(response);
        }
        let body = to_bytes(response.into_body(), MAX_PROBLEM_BYTES).await;
        Err(match serde_json::from_slice(&body.unwrap_or_default()) {
            Ok(ProblemFields { code, detail }) => Problem { code, detail },
            Err(error) => unreachable(peer, &error),
        })
    }

    fn pool(&self, peer: &Peer) -> Arc<Pool> {
        lock(&self.pools)
            .entry(peer.id.clone())
            .or_default()
            .clone()
    }

    async fn connect(&self, peer: &Peer, pool: &Pool) -> io::Result<SendRequest<Body>> {
        let identity = self.identity.get().ok_or(io::ErrorKind::NotConnected)?;
        let address: SocketAddr = peer.address.parse().map_err(io::Error::other)?;
        let connect = async {
            let stream: Box<dyn Stream> = match &self.network {
                Some(network) => network.dial(address).await?,
                None => {
                    let stream = TcpStream::connect(address).await?;
                    stream.set_nodelay(true)?;
                    Box::new(stream)
                }
            };
            identity.connect(stream).await
        };
        let stream = timeout(HANDSHAKE_TIMEOUT, connect).await??;
        let handshake = http1::handshake(TokioIo::new(stream)).await;
        let (sender, connection) = handshake.map_err(io::Error::other)?;
        let departed = pool.until_departed();
        tokio::spawn(async move {
            select! {
                _ = connection.with_upgrades() => {}
                () = departed => {}
            }
        });
        Ok(sender)
    }
}

impl Pool {
    fn take_idle(&self) -> Option<SendRequest<Body>> {
        let mut idle = lock(&self.idle);
        idle.retain(|(sender, since)| !sender.is_closed() && since.elapsed() < MAX_IDLE_TIME);
        idle.pop().map(|(sender, _)| sender)
    }

    /// A connection is ready once its response has been read to the end.
    async fn keep_when_ready(self: Arc<Self>, mut sender: SendRequest<Body>) {
        if sender.ready().await.is_ok() {
            let mut idle = lock(&self.idle);
            if idle.len() < MAX_IDLE_CONNECTIONS {
                idle.push((sender, Instant::now()));
            }
        }
    }

    fn until_departed(&self) -> impl Future<Output = ()> + use<> {
        let mut has_departed = self.has_departed.subscribe();
        async move { _ = has_departed.wait_for(|has_departed| *has_departed).await }
    }
}

/// Copies both ways until both directions have ended, one has failed, or `stop` completes.
pub async fn relay(
    mut one: impl AsyncRead + AsyncWrite + Unpin,
    mut other: impl AsyncRead + AsyncWrite + Unpin,
    stop: impl Future<Output = ()>,
) {
    select! {
        _ = copy_bidirectional(&mut one, &mut other) => {}
        () = stop => {}
    }
}

fn unreachable(peer: &Peer, cause: &dyn Display) -> Problem {
    Code::Unavailable.because(format!("the server {} does not answer: {cause}", peer.id))
}
