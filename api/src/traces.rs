//! Sends the server's spans to an OpenTelemetry collector, over OTLP and HTTP.

use std::env;
use std::sync::{Arc, OnceLock};

use hyper::HeaderMap;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use rustls::crypto::CryptoProvider;
use spacelet_server::{LinkTrace, crypto_provider};
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::console::say;

const ENDPOINT_VARIABLES: [&str; 2] = [
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
];

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

/// `None` unless a variable names a collector.
pub fn start() -> Option<SdkTracer> {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    if !ENDPOINT_VARIABLES.into_iter().any(is_set) {
        return None;
    }
    // The exporter's HTTP client takes its TLS from the process.
    _ = CryptoProvider::clone(&crypto_provider()).install_default();
    let exporter = SpanExporter::builder().with_http().build();
    let exporter = exporter
        .inspect_err(|error| say(format_args!("no traces are sent: {error}")))
        .ok()?;
    let mut resource = Resource::builder();
    if !is_set("OTEL_SERVICE_NAME") {
        resource = resource.with_service_name("spacelet");
    }
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_batch_exporter(exporter);
    Some(PROVIDER.get_or_init(|| provider.build()).tracer("spacelet"))
}

/// Continues the trace of a request's `traceparent`, and names the request's own span there.
pub fn link_trace() -> Option<LinkTrace> {
    PROVIDER.get()?;
    let propagator = TraceContextPropagator::new();
    Some(Arc::new(move |span: &Span, headers: &mut HeaderMap| {
        _ = span.set_parent(propagator.extract(&HeaderExtractor(headers)));
        propagator.inject_context(&span.context(), &mut HeaderInjector(headers));
    }))
}

/// Sends the spans that are still waiting.
pub fn finish() {
    if let Some(provider) = PROVIDER.get() {
        _ = provider.shutdown();
    }
}
