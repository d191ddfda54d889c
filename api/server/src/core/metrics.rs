//! The server's Prometheus metrics.

use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use spacelet_vmm::Timings;

use super::admission::Admission;
use super::process_stats;
use super::records::SandboxState;

/// The metrics that accumulate. All others are measured when they are encoded.
pub struct Metrics {
    requests: Family<[(&'static str, u16); 1], Counter>,
    pub connections: Gauge,
    restore: Histogram,
    first_reply: Histogram,
    first_result: Histogram,
    pub rewound_runs: Counter,
}

impl Default for Metrics {
    fn default() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.00025, 2.0, 16));
        Self {
            requests: Family::default(),
            connections: Gauge::default(),
            restore: histogram(),
            first_reply: histogram(),
            first_result: histogram(),
            rewound_runs: Counter::default(),
        }
    }
}

impl Metrics {
    pub fn count_request(&self, status: u16) {
        self.requests.get_or_create(&[("status", status)]).inc();
    }

    pub fn observe_restore(&self, timings: Timings) {
        self.restore.observe(timings.restore.as_secs_f64());
    }

    pub fn observe_run(&self, timings: Timings, first_result: Duration) {
        self.observe_restore(timings);
        if let Some(first_reply) = timings.first_reply {
            self.first_reply.observe(first_reply.as_secs_f64());
        }
        self.first_result.observe(first_result.as_secs_f64());
    }

    /// `states` has the state of each sandbox. `ready` and `rewound` count those that wait for a request.
    pub(super) fn encode(
        &self,
        admission: &Admission,
        states: &[SandboxState],
        ready: usize,
        rewound: usize,
        open_templates: usize,
        register_more: impl FnOnce(&mut Registry),
    ) -> String {
        let mut root = Registry::default();
        root.register(
            "process_open_fds",
            "Open descriptors",
            ConstGauge::new(process_stats::open_descriptors() as i64),
        );
        let registry = root.sub_registry_with_prefix("spacelet");
        for (name, help, histogram) in [
            (
                "restore_seconds",
                "From a start to the guest's first exit",
                &self.restore,
            ),
            (
                "first_reply_seconds",
                "From a run's start to the guest's answer",
                &self.first_reply,
            ),
            (
                "first_result_seconds",
                "From a run's start to its result",
                &self.first_result,
            ),
        ] {
            registry.register(name, help, histogram.clone());
        }
        let disk = admission.disk.total();
        for (name, help, value) in [
            (
                "running",
                "Admitted VMs, those of single runs included",
                admission.running() as i64,
            ),
            (
                "ready",
                "Sandboxes restored ahead of their requests",
                ready as i64,
            ),
            (
                "rewound",
                "Sandboxes that wait for another run after a rewind",
                rewound as i64,
            ),
            (
                "open_templates",
                "Templates that are open, each size counted apart",
                open_templates as i64,
            ),
            (
                "waiting",
                "Requests in the admission queue",
                admission.waiting() as i64,
            ),
            (
                "reserved_memory_bytes",
                "The sum of the admitted VMs' sizes",
                admission.reserved_memory_bytes() as i64,
            ),
            (
                "reserved_disk_bytes",
                "The sum of the admitted VMs' disk and memory sizes",
                disk.reserved as i64,
            ),
            (
                "stored_bytes",
                "What saved sandboxes and snapshots take",
                disk.stored as i64,
            ),
            (
                "disk_limit_bytes",
                "The limit on reserved and stored bytes",
                admission.disk.limit() as i64,
            ),
            (
                "processes",
                "Processes below the server: its VMs and their helpers",
                process_stats::descendants() as i64,
            ),
            (
                "connections",
                "Open connections from clients",
                self.connections.get(),
            ),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        registry.register(
            "utilization",
            "The share of its limit on VMs or on memory that is in use, whichever is larger",
            ConstGauge::new(admission.utilization()),
        );
        registry.register(
            "rewound_runs",
            "Single runs that got a rewound sandbox",
            self.rewound_runs.clone(),
        );
        registry.register("requests", "Answered requests", self.requests.clone());
        let sandboxes = Family::<[(&str, &str); 1], Gauge>::default();
        for state in [
            SandboxState::Running,
            SandboxState::Paused,
            SandboxState::Lost,
        ] {
            let count = states.iter().filter(|other| **other == state).count();
            sandboxes
                .get_or_create(&[("state", state.name())])
                .set(count as i64);
        }
        registry.register("sandboxes", "Sandboxes on record", sandboxes);
        register_more(registry);
        let mut text = String::new();
        _ = encode(&mut text, &root);
        text
    }
}
