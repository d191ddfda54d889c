//! In a cluster, takes each request to the server that can answer it.
//!
//! `target` says what a request is about, `placement` where a new VM should run, and `relay` passes a
//! request on. `link_routes` are what servers ask of each other for themselves.

mod link_routes;
mod placement;
mod relay;
mod target;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use spacelet_cluster::Peer;
use tracing::Span;

pub use self::link_routes::with_link_routes;
pub use self::relay::FromPeer;
use self::relay::{hop_count, mark_moved};
use self::target::{Target, VolumeName};
use crate::core::{Cluster, Key, Location, SandboxEntry, Search, Server, Volume, webhooks_lease};
use crate::http::extract::{bearer_token, key_secret, read_body};
use crate::{Code, Problem, Result, secret};

/// A request that has been passed on this often is handled wherever that is possible.
const MAX_HOPS_BY_CHOICE: u8 = 2;
const MAX_HOPS: u8 = 5;

enum Route {
    Here,
    Sandbox(Arc<SandboxEntry>),
    Volume(Arc<Volume>),
    Elsewhere(Peer),
}

/// What is known of a request before it has a route.
struct Routing<'a> {
    server: &'a Arc<Server>,
    cluster: &'a Arc<Cluster>,
    /// `None` if it has no valid key. The adapters refuse it then, unless it has a token.
    key: Option<Arc<Key>>,
    /// Its bearer token, which may be a volume's.
    token: Option<String>,
    method: Method,
    hops: u8,
}

/// Answers a request here or through another server. The caller puts an error in the client's format.
pub async fn handle(
    server: &Arc<Server>,
    cluster: &Arc<Cluster>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let hops = hop_count(cluster, &mut request)?;
    let mut target = Target::of(&request);
    if target == Target::ThisServer {
        return Ok(next.run(request).await);
    }
    if cluster.cpu().is_none() {
        return Err(Code::Unavailable.because("the server is starting"));
    }
    let find_key = |request: &Request| server.keys.find_by_secret(key_secret(request.headers())?);
    let mut key = find_key(&request);
    // Requests to a guest's port often have a secret of their own.
    if key.is_none() && key_secret(request.headers()).is_some() && target.needs_key() {
        cluster.feed.catch_up().await?;
        key = find_key(&request);
    }
    if key.is_some() && target.is_in_body() {
        let (parts, body) = request.into_parts();
        let body = read_body(server, body).await?;
        target = target.with_body(&body);
        request = Request::from_parts(parts, Body::from(body));
    }
    let routing = Routing {
        server,
        cluster,
        key,
        token: bearer_token(request.headers()).map(Into::into),
        method: request.method().clone(),
        hops,
    };

    let mut is_first_attempt = true;
    let route = loop {
        let peer = match routing.route(&target, is_first_attempt).await? {
            Route::Elsewhere(peer) => peer,
            Route::Here if cluster.is_draining() => cluster.any_other().await?,
            route => break route,
        };
        if let Some(key) = &routing.key {
            Span::current().record("key", key.id());
        }
        if hops >= MAX_HOPS {
            return Err(Code::Unavailable.because("the request was passed on too often"));
        }
        let sent = relay::forward(cluster, &peer, request, hops).await;
        if let Some(id) = target.sandbox_id()
            && !sent
                .as_ref()
                .is_ok_and(|(_, is_right_server)| *is_right_server)
        {
            cluster.set_last_holder(id, None);
        }
        match sent {
            Ok((response, _)) => return Ok(mark_moved(response, hops)),
            Err(unsent) => match unsent.request.filter(|_| is_first_attempt) {
                Some(unsent) => request = *unsent,
                None => return Err(unsent.problem),
            },
        }
        is_first_attempt = false;
    };
    routing.answer_here(route, request, next).await
}

impl Routing<'_> {
    /// Only the first attempt may use what this server remembers of the others.
    async fn route(&self, target: &Target, is_first_attempt: bool) -> Result<Route> {
        let Self {
            server,
            cluster,
            key,
            ..
        } = self;
        let location = match (target, key) {
            (
                Target::Sandbox {
                    needs_key: true, ..
                },
                None,
            ) => Location::Here(()),
            (Target::Sandbox { id, .. }, _) => return self.sandbox(id, is_first_attempt).await,
            (Target::SignedUrl(signature), _) => {
                let around = [&signature.prefix, &signature.suffix].map(|text| text.as_bytes());
                match cluster
                    .database
                    .sandbox_by_token(around, &signature.digest)
                    .await?
                {
                    Some(id) => return self.sandbox(&id, false).await,
                    None => Location::Here(()),
                }
            }
            (Target::Volume(name), _) => match self.find_volume(name).await? {
                Some(volume) => {
                    let location = server.volumes().locate(&volume).await?;
                    return Ok(location
                        .peer()
                        .map_or(Route::Volume(volume), Route::Elsewhere));
                }
                None => Location::Here(()),
            },
            (Target::VolumeRemoval(name), _) => match self.find_volume(name).await? {
                Some(volume) => server.volumes().locate_without_taking(&volume).await?,
                None => Location::Here(()),
            },
            (Target::Start(start), Some(key)) => {
                let may_choose = self.hops == 0 && is_first_attempt;
                placement::place(server, cluster, key, start, may_choose).await?
            }
            (Target::ClientFolder(id), Some(key)) => {
                server
                    .sandboxes
                    .locate_client_folder(cluster, key, id)
                    .await?
            }
            (Target::Builds, Some(key)) => self.hold(&builds_lease(key.id())).await?,
            (Target::Upload { key_id }, _) => {
                cluster.feed.catch_up().await?;
                match server.keys.get(key_id) {
                    Ok(key) => self.hold(&builds_lease(key.id())).await?,
                    Err(_) => Location::Here(()),
                }
            }
            (Target::Webhooks, Some(key)) => {
                server.exchange_events().await?;
                self.hold(&webhooks_lease(key.id())).await?
            }
            (_, Some(_)) => Location::Here(cluster.feed.catch_up().await?),
            (_, None) => Location::Here(()),
        };
        Ok(location.peer().map_or(Route::Here, Route::Elsewhere))
    }

    async fn sandbox(&self, id: &str, is_first_attempt: bool) -> Result<Route> {
        let search = Search {
            trusts_memory: self.hops == 0 && is_first_attempt,
            may_pass_on: self.hops < MAX_HOPS_BY_CHOICE
                && is_first_attempt
                && self.method != Method::DELETE,
        };
        Ok(match self.server.sandboxes.locate(id, search).await? {
            Some(Location::Here(entry)) => Route::Sandbox(entry),
            Some(Location::Elsewhere(peer)) => {
                Span::current().record("sandbox", id);
                Route::Elsewhere(peer)
            }
            None => Route::Here,
        })
    }

    /// `None` unless the request has a right to the volume, since taking one means downloading it.
    async fn find_volume(&self, name: &VolumeName) -> Result<Option<Arc<Volume>>> {
        self.cluster.feed.catch_up().await?;
        let volumes = self.server.volumes();
        let has_token = |volume: &Arc<Volume>| {
            let token = self.token.as_ref();
            token.is_some_and(|token| secret::equal(token, &volume.token()))
        };
        Ok(match (name, &self.key) {
            (VolumeName::Name(name), Some(key)) => volumes.find(key, name).ok(),
            (VolumeName::Id(id), Some(key)) => volumes.find_by_id(key, id).ok(),
            (VolumeName::Name(_) | VolumeName::Id(_), None) => None,
            (VolumeName::IdWithToken(id), _) => volumes.get(id).filter(has_token),
            (VolumeName::IdFromServer(id), _) => volumes.get(id),
        })
    }

    async fn hold(&self, name: &str) -> Result<Location> {
        let location = self.cluster.hold(name).await?;
        if let Location::Here(()) = location {
            if self.cluster.is_draining() {
                return Err(Problem::server_stopping());
            }
            self.cluster.feed.catch_up().await?;
        }
        Ok(location)
    }

    async fn answer_here(&self, route: Route, request: Request, next: Next) -> Result<Response> {
        let server = self.server;
        match route {
            Route::Sandbox(entry) => {
                if self.method != Method::DELETE {
                    // If this fails, the request finds the sandbox paused.
                    _ = server.sandboxes.resume_if_interrupted(&entry).await;
                }
                let response = next.run(request).await;
                let own_error = response
                    .extensions()
                    .get::<Problem>()
                    .map(|problem| problem.code);
                if own_error == Some(Code::Lost) {
                    // The client's next request may go to a server that asks the database.
                    server.sandboxes.detect_loss(&entry).await;
                }
                if own_error.is_some() && entry.is_released() {
                    let id = &entry.id;
                    return Err(Code::Unavailable
                        .because(format!("the sandbox {id} is moving to another server")));
                }
                Ok(response)
            }
            Route::Volume(volume) => {
                let response = next.run(request).await;
                let has_changed = !self.method.is_safe() && response.status().is_success();
                if has_changed && server.volumes().get(&volume.record.id).is_some() {
                    server.volumes().store(&volume).await?;
                } else if response.status() == StatusCode::NOT_FOUND && !volume.is_here() {
                    return Err(Code::Unavailable.because("the volume is moving to another server"));
                }
                Ok(response)
            }
            Route::Here | Route::Elsewhere(_) => Ok(next.run(request).await),
        }
    }
}

/// One server at a time runs a key's builds, and has their uploads and logs.
fn builds_lease(key_id: &str) -> String {
    format!("builds/{key_id}")
}
