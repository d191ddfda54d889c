//! The E2B protocol: a control plane that takes a key, and two services that take a sandbox's
//! token. E2B runs the services in the guest, on two ports. Here the server implements them.

mod body_sender;
mod build_steps;
mod builds;
mod connect;
mod error;
mod extract;
mod files;
mod filesystem;
mod guest;
mod interpreter;
mod listing;
mod metadata;
mod metrics;
mod network;
mod processes;
mod protocol_v1;
mod results;
mod sandboxes;
mod snapshots;
mod stored;
mod template_listing;
mod templates;
mod transfer;
mod volume_files;
mod volumes;
mod watches;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Request};
use axum::http::header::HOST;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, delete, get, post, put};
use axum::{Extension, Router};

use self::guest::{Guest, SandboxLocks};

pub use self::error::respond_to_sdk;
use self::error::{E2bError, Result};
use self::extract::SANDBOX_ID;
use crate::core::{Server, TokenScope};
use crate::http::extract::{ServerState, header};
use crate::http::guest_ports;
use crate::http::origin::Origin;
const SANDBOX_PORT: &str = "e2b-sandbox-port";
/// Where E2B runs its two services: `envd`, for processes and files, and the code interpreter.
const SERVICE_PORTS: [u16; 2] = [49983, 49999];

pub fn routes() -> Router<Arc<Server>> {
    let uploads = post(transfer::upload).layer(DefaultBodyLimit::disable());
    Router::new()
        .route("/health", get(health))
        .route("/files", uploads.get(transfer::download))
        .route("/execute", post(interpreter::execute))
        .route(
            "/contexts",
            get(interpreter::list).post(interpreter::create),
        )
        .route("/contexts/{id}", delete(interpreter::remove))
        .route("/contexts/{id}/restart", post(interpreter::restart))
        .merge(rpc_routes())
        .layer(Extension(SandboxLocks::default()))
        .merge(control_routes())
        .merge(template_routes())
        .nest("/volumecontent/{id}", volume_file_routes())
}

fn volume_file_routes() -> Router<Arc<Server>> {
    use self::volume_files::{download, list, make_dir, remove, stat, update, upload};
    Router::new()
        .route("/path", get(stat).patch(update).delete(remove))
        .route("/dir", get(list).post(make_dir))
        .route("/file", get(download).put(upload))
}

fn control_routes() -> Router<Arc<Server>> {
    let unsupported = |what| any(async move || E2bError::unsupported(what));
    Router::new()
        .route("/sandboxes", post(sandboxes::create))
        .route(
            "/v2/sandboxes",
            get(listing::sandboxes).post(sandboxes::create),
        )
        .route(
            "/sandboxes/{id}",
            get(sandboxes::describe).delete(sandboxes::kill),
        )
        .route("/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route(
            "/sandboxes/{id}/paused-retention",
            put(sandboxes::set_retention),
        )
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/metrics", get(metrics::sample))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route(
            "/volumes/{id}",
            get(volumes::describe).delete(volumes::remove),
        )
        .route("/secrets", unsupported("stored secrets"))
}

fn template_routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/templates", get(template_listing::list))
        .route("/v2/templates", get(template_listing::list))
        .route("/v2/templates/{id}", get(template_listing::describe))
        .route("/templates/{id}/builds", get(template_listing::list_builds))
        .route("/v3/templates", post(builds::create))
        .route("/templates/{id}/files/{hash}", get(builds::locate_files))
        .route("/template-files/{key}/{hash}", put(builds::upload_files))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/templates/aliases/{name}", get(templates::find))
        .route(
            "/templates/tags",
            post(templates::assign_tags).delete(templates::remove_tags),
        )
        .route("/templates/{id}/tags", get(templates::list_tags))
        .route("/templates/{id}", delete(templates::remove))
}

fn rpc_routes() -> Router<Arc<Server>> {
    let process = Router::new()
        .route("/Start", post(processes::start))
        .route("/Connect", post(processes::connect))
        .route("/List", post(processes::list))
        .route("/Update", post(processes::update))
        .route("/SendInput", post(processes::send_input))
        .route("/StreamInput", post(processes::stream_input))
        .route("/SendSignal", post(processes::send_signal))
        .route("/CloseStdin", post(processes::close_stdin));
    let filesystem = Router::new()
        .route("/Stat", post(filesystem::stat))
        .route("/MakeDir", post(filesystem::make_dir))
        .route("/Move", post(filesystem::rename))
        .route("/ListDir", post(filesystem::list_dir))
        .route("/Remove", post(filesystem::remove))
        .route("/WatchDir", post(watches::stream))
        .route("/CreateWatcher", post(watches::create))
        .route("/GetWatcherEvents", post(watches::poll))
        .route("/RemoveWatcher", post(watches::remove));
    Router::new()
        .nest("/process.Process", process)
        .nest("/filesystem.Filesystem", filesystem)
        .route_layer(from_fn(connect::middleware))
}

async fn health(guest: Guest) -> Result<StatusCode> {
    guest.usage().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// E2B's clients name a sandbox and a port in the host or in two headers. A request for one of the
/// two services goes to this adapter's routes, and a request for any other port goes to the guest.
pub async fn intercept(server: ServerState, mut request: Request, next: Next) -> Response {
    let headers = request.headers();
    if let Some((port, id)) = guest_ports::parse_host(headers) {
        if SERVICE_PORTS.contains(&port)
            && let Ok(id) = HeaderValue::from_str(id)
        {
            request.headers_mut().remove(HOST);
            request.headers_mut().insert(SANDBOX_ID, id);
        }
    } else if let Some(id) = header(headers, SANDBOX_ID)
        && let Some(port) = header(headers, SANDBOX_PORT).and_then(|port| port.parse().ok())
        && !SERVICE_PORTS.contains(&port)
    {
        return match server.sandboxes.find_by_token(
            id,
            guest_ports::token(&request),
            TokenScope::Ports,
        ) {
            Ok(entry) => guest_ports::forward(&server, &entry, port, request, Origin::Shared)
                .await
                .unwrap_or_else(respond_to_sdk),
            Err(problem) => {
                E2bError::for_service(guest_ports::as_forbidden(problem)).into_response()
            }
        };
    }
    next.run(request).await
}
