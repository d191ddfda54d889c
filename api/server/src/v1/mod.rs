//! Spacelet's own API, under `/v1`. Its OpenAPI file is made from the handlers and the types here.

mod admin;
mod archives;
mod build_request;
mod builds;
mod client_folders;
mod contexts;
mod events;
mod extract;
mod files;
mod keys;
mod kill_on_drop;
mod lifecycle;
mod listing_cache;
mod mounts;
mod network;
mod openapi;
mod output;
mod paging;
mod processes;
mod run;
mod sandboxes;
mod snapshots;
mod streams;
mod templates;
mod volumes;

use std::sync::Arc;

use axum::routing::get;
use axum::{Extension, Json, Router};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use self::client_folders::FolderMessage;
pub use self::events::{Event, Line, Text};
use self::listing_cache::ListingCache;
pub use self::mounts::Mount;
pub use self::paging::Page;
pub use self::processes::ExecResult;
pub use self::run::{Batch, BatchLine, RunFields};
pub use self::sandboxes::Sandbox;
pub use self::snapshots::Snapshot;
pub use self::streams::EVENT_STREAM_TYPE;
pub use self::volumes::Volume;
use crate::core::Server;

pub(crate) fn routes() -> Router<Arc<Server>> {
    let (router, document) = documented_routes().split_for_parts();
    let document = Arc::new(openapi::complete(&document));
    router.route(
        "/openapi.json",
        get(async move || Json(serde_json::Value::clone(&document))),
    )
}

fn documented_routes() -> OpenApiRouter<Arc<Server>> {
    OpenApiRouter::with_openapi(openapi::BaseDocument::openapi())
        .routes(routes!(run::run))
        .routes(routes!(run::run_batch))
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
        .routes(routes!(sandboxes::roll_back_sandbox))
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
        .merge(
            OpenApiRouter::new()
                .routes(routes!(files::list_folder, files::make_folder))
                .layer(Extension(ListingCache::default())),
        )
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
        .routes(routes!(volumes::create_volume, volumes::list_volumes))
        .routes(routes!(volumes::get_volume, volumes::remove_volume))
        .routes(routes!(
            volumes::read_volume_file,
            volumes::write_volume_file,
            volumes::remove_volume_file
        ))
        .routes(routes!(volumes::get_volume_file_info))
        .routes(routes!(
            volumes::list_volume_folder,
            volumes::make_volume_folder
        ))
        .routes(routes!(client_folders::serve_client_folder))
        .routes(routes!(client_folders::take_stream))
        .routes(routes!(templates::list_templates))
        .routes(routes!(
            templates::build_template,
            templates::share_template,
            templates::remove_template
        ))
        .routes(routes!(builds::start_build))
        .routes(routes!(builds::list_builds))
        .routes(routes!(builds::get_build, builds::cancel_build))
        .routes(routes!(builds::follow_build))
        .routes(routes!(keys::add_key, keys::list_keys))
        .routes(routes!(keys::update_key, keys::revoke_key))
        .routes(routes!(keys::rotate_key))
        .routes(routes!(keys::purge_key))
        .routes(routes!(keys::get_own_key))
        .routes(routes!(admin::list_all_sandboxes))
        .routes(routes!(admin::get_any_sandbox, admin::remove_any_sandbox))
        .routes(routes!(admin::pause_any_sandbox))
        .routes(routes!(lifecycle::follow_events))
        .routes(routes!(lifecycle::add_webhook, lifecycle::list_webhooks))
        .routes(routes!(lifecycle::remove_webhook))
}
