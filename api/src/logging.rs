//! Sends `tracing` output to standard error.
//!
//! `RUST_LOG` is a list such as `warn,spacelet_vmm=debug`. A name in it matches every target that
//! starts with that name, so `spacelet=debug` covers all of Spacelet's crates.

use std::{env, io};

use tracing::Level;
use tracing_subscriber::filter::{FilterExt, Targets};
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{fmt, registry};

use crate::console::say;
use crate::traces;

const VARIABLE: &str = "RUST_LOG";

/// Whether the user has asked for a log.
pub fn is_requested() -> bool {
    env::var_os(VARIABLE).is_some_and(|value| !value.is_empty())
}

/// Logs what `RUST_LOG` selects, as lines of text. Without that variable, no subscriber is set up.
pub fn start_text_log() {
    if is_requested() {
        let lines = fmt::layer()
            .with_span_events(FmtSpan::CLOSE)
            .log_internal_errors(false)
            .with_writer(io::stderr);
        _ = registry().with(lines).with(requested_targets()).try_init();
    }
}

/// Logs the server's own events as lines of JSON, and also whatever `RUST_LOG` selects.
/// The same go to a collector, if there is one.
pub fn start_server_log() {
    let server_events = Targets::new().with_target("spacelet_server", Level::INFO);
    let lines = fmt::layer()
        .json()
        .flatten_event(true)
        .with_span_list(is_requested())
        .with_target(is_requested())
        .log_internal_errors(false)
        .with_writer(io::stderr)
        .with_filter(server_events.clone().or(requested_targets()));
    let spans = traces::start().map(|tracer| {
        let layer = tracing_opentelemetry::layer().with_tracer(tracer);
        layer.with_filter(server_events.or(requested_targets()))
    });
    _ = registry().with(lines).with(spans).try_init();
}

fn requested_targets() -> Targets {
    if !is_requested() {
        return Targets::new();
    }
    env::var(VARIABLE)
        .unwrap_or_default()
        .parse()
        .unwrap_or_else(|error| {
            say(format_args!("{VARIABLE} is ignored: {error}"));
            Targets::new()
        })
}
