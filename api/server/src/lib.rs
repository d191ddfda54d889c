//! Spacelet's server, as a library: one registry of sandboxes behind the `/v1` API, the E2B
//! protocol and MCP.
//!
//! Check a [`Config`] into [`Settings`], [open](Server::open) a [`Server`] with them, and then call
//! [`serve`] or [`mcp::serve_stdio`]. The server runs on its caller's multi-threaded tokio runtime
//! and logs through `tracing`. It prints nothing, handles no signals and never exits.
//!
//! The modules form layers. `core` holds the keys, sandboxes, snapshots, volumes, templates and quotas.
//! `http` is the request plumbing above it. The adapters `v1`, `e2b`, `mcp` and `ports` call those
//! two, and never each other. In a cluster, `forwarding` first takes each request to the right server.
//! `router` and `serving` wire the adapters together.

pub mod config;
pub mod confined;
mod core;
mod crypto;
mod e2b;
mod forwarding;
mod host_memory;
mod http;
mod language;
mod listener;
pub mod mcp;
mod ports;
#[allow(missing_docs, reason = "its comments go into the OpenAPI file")]
mod problem;
#[allow(missing_docs, reason = "its comments go into the OpenAPI file")]
pub mod report;
mod router;
mod secret;
mod serving;
mod sync;
pub mod units;
mod user_files;
mod utf8;
#[allow(missing_docs, reason = "its comments go into the OpenAPI file")]
pub mod v1;
pub mod websocket;

pub use self::config::Config;
pub use self::core::{
    ClusterOptions, ClusterStores, ConfiguredTemplate, Imported, LinkTrace, NO_CGROUP, Options,
    PrepareTemplate, Server, Settings, Tunnel, Watchdog, temporary_data_folder,
};
pub use self::crypto::crypto_provider;
pub use self::listener::Listener;
pub use self::problem::{Code, Problem, Result};
pub use self::serving::{Clients, serve};
pub use self::user_files::{load_policy, unreadable};
