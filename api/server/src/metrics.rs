//! What `/metrics` reports.

use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use spacelet_vmm::Timings;

use super::{Server, State, census};

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub struct Metrics {
    registry: Registry,
    requests: Family<[(&'static str, u16); 1], Counter>,
    sandboxes: Family<[(&'static str, &'static str); 1], Gauge>,
    running: Gauge,
    waiting: Gauge,
    reserved: Gauge,
    reserved_disk: Gauge,
    stored: Gauge,
    disk_limit: Gauge,
    processes: Gauge,
    descriptors: Gauge,
    pub connections: Gauge,
    restore: Histogram,
    first_reply: Histogram,
    first_result: Histogram,
}

fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut whole = Registry::default();
        let descriptors = add(
            &mut whole,
            "process_open_fds",
            "Open descriptors",
            Gauge::default(),
        );
        let registry = whole.sub_registry_with_prefix("spacelet");
        let mut clock = |name, help| {
            let buckets = exponential_buckets(0.00025, 2.0, 16);
            add(registry, name, help, Histogram::new(buckets))
        };
        let restore = clock("restore_seconds", "From a start to the guest's first exit");
        let first_reply = clock(
            "first_reply_seconds",
            "From a run's start to the guest's answer",
        );
        let first_result = clock("first_result_seconds", "From a run's start to its result");
        let mut gauge = |name, help| add(registry, name, help, Gauge::default());
        Self {
            running: gauge("running", "Admitted VMs, those of single runs included"),
            waiting: gauge("waiting", "Requests in the admission queue"),
            reserved: gauge(
                "reserved_memory_bytes",
                "The sum of the admitted VMs' sizes",
            ),
            reserved_disk: gauge(
                "reserved_disk_bytes",
                "The sum of the admitted VMs' disk and memory sizes",
            ),
            stored: gauge("stored_bytes", "What saved sandboxes and snapshots take"),
            disk_limit: gauge("disk_limit_bytes", "The limit on reserved and stored bytes"),
            processes: gauge(
                "processes",
                "Processes below the server: its VMs and their helpers",
            ),
            connections: gauge("connections", "Open connections from clients"),
            requests: add(registry, "requests", "Answered requests", Family::default()),
            sandboxes: add(
                registry,
                "sandboxes",
                "Sandboxes on record",
                Family::default(),
            ),
            restore,
            first_reply,
            first_result,
            descriptors,
            registry: whole,
        }
    }

    pub fn count_request(&self, status: u16) {
        self.requests.get_or_create(&[("status", status)]).inc();
    }

    pub fn time_restore(&self, timings: Timings) {
        self.restore.observe(timings.restore.as_secs_f64());
    }

    pub fn time_run(&self, timings: Timings, first_result: Duration) {
        self.time_restore(timings);
        if let Some(first_reply) = timings.first_reply {
            self.first_reply.observe(first_reply.as_secs_f64());
        }
        self.first_result.observe(first_result.as_secs_f64());
    }
}

impl Server {
    /// It reads all of `/proc`, and so blocks.
    pub(crate) fn report_metrics(&self) -> String {
        let (metrics, admission) = (&self.metrics, &self.admission);
        metrics.running.set(admission.running() as i64);
        metrics.waiting.set(admission.waiting() as i64);
        metrics.reserved.set(admission.reserved_bytes() as i64);
        let disk = admission.disk.total();
        metrics.reserved_disk.set(disk.reserved as i64);
        metrics.stored.set(disk.stored as i64);
        metrics.disk_limit.set(admission.disk.limit() as i64);
        metrics.processes.set(census::descendants() as i64);
        metrics.descriptors.set(census::open_descriptors() as i64);
        let states = Vec::from_iter(self.entries().iter().map(|entry| entry.state()));
        for state in [State::Running, State::Paused, State::Lost] {
            let count = states.iter().filter(|it| **it == state).count();
            (metrics.sandboxes.get_or_create(&[("state", state.name())])).set(count as i64);
        }
        let mut text = String::new();
        _ = encode(&mut text, &metrics.registry);
        text
    }
}
