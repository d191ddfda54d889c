//! Our own API. Its OpenAPI file is made from the handlers and the types here.

mod archives;
mod contexts;
pub(crate) mod events;
mod files;
mod input;
mod joiner;
mod keys;
mod leash;
mod listings;
mod network;
mod openapi;
pub(crate) mod paging;
mod processes;
mod replays;
mod run;
pub(crate) mod sandboxes;
mod snapshots;
mod templates;

use std::sync::Arc;

use axum::routing::get;
use axum::{Json, Router};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use self::events::{Event, Line, MEDIA_TYPE as EVENT_STREAM_TYPE, Text};
pub(crate) use self::input::Whole;
pub(crate) use self::listings::Listings;
pub use self::paging::Page;
pub(crate) use self::replays::{Claim, Idempotency, Replays};
pub use self::sandboxes::{Forks, Sandbox};
use super::Server;

type App = axum::extract::State<Arc<Server>>;

pub(crate) fn routes() -> Router<Arc<Server>> {
    let (router, document) = described().split_for_parts();
    let document = Arc::new(openapi::complete(&document));
    router.route(
        "/openapi.json",
        get(async move || Json(serde_json::Value::clone(&document))),
    )
}

fn described() -> OpenApiRouter<Arc<Server>> {
    OpenApiRouter::with_openapi(openapi::outline())
        .routes(routes!(run::run))
        .routes(routes!(
            sandboxes::create_sandbox,
            sandboxes::list_sandboxes
        ))
        .routes(routes!(
            sandboxes::get_sandbox,
            sandboxes::update_sandbox,
            sandboxes::remove_sandbox
        ))
        .routes(routes!(sandboxes::pause_sandbox))
        .routes(routes!(sandboxes::resume_sandbox))
        .routes(routes!(sandboxes::fork_sandbox))
        .routes(routes!(network::set_policy))
        .routes(routes!(network::list_audit_events))
        .routes(routes!(sandboxes::get_usage))
        .routes(routes!(processes::exec))
        .routes(routes!(processes::start_process, processes::list_processes))
        .routes(routes!(processes::get_process, processes::kill_process))
        .routes(routes!(processes::follow_process))
        .routes(routes!(processes::write_input))
        .routes(routes!(processes::signal_process))
        .routes(routes!(processes::resize_terminal))
        .routes(routes!(
            files::read_file,
            files::write_file,
            files::remove_file
        ))
        .routes(routes!(files::get_file_info))
        .routes(routes!(files::move_file))
        .routes(routes!(files::list_folder, files::make_folder))
        .routes(routes!(archives::download_folder, archives::upload_folder))
        .routes(routes!(files::watch_folder))
        .routes(routes!(files::stop_watch))
        .routes(routes!(files::follow_watch))
        .routes(routes!(contexts::create_context, contexts::list_contexts))
        .routes(routes!(contexts::close_context))
        .routes(routes!(contexts::restart_context))
        .routes(routes!(contexts::interrupt_context))
        .routes(routes!(contexts::run_cell))
        .routes(routes!(contexts::follow_cell))
        .routes(routes!(contexts::interrupt_cell))
        .routes(routes!(snapshots::take_snapshot))
        .routes(routes!(snapshots::list_snapshots))
        .routes(routes!(snapshots::get_snapshot, snapshots::remove_snapshot))
        .routes(routes!(templates::list_templates))
        .routes(routes!(
            templates::build_template,
            templates::share_template,
            templates::remove_template
        ))
        .routes(routes!(keys::add_key, keys::list_keys))
        .routes(routes!(keys::revoke_key))
        .routes(routes!(keys::rotate_key))
        .routes(routes!(keys::purge_key))
}
