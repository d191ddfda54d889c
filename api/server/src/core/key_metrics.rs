//! The metrics that name keys and templates.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::disk_ledger::DiskLedger;
use super::keys::Key;
use super::sandboxes::SandboxEntry;
use super::usage::KeyUsage;

/// Stands for all that the config doesn't list, whose names keys choose freely.
const OTHER_TEMPLATE: &str = "other";

type Labels<const N: usize> = [(&'static str, String); N];
type Total = fn(KeyUsage) -> f64;

/// `is_listed` tells whether the config lists a template.
pub fn register(
    registry: &mut Registry,
    keys: &[Arc<Key>],
    sandboxes: &[Arc<SandboxEntry>],
    disk: &DiskLedger,
    is_listed: impl Fn(&str) -> bool,
) {
    let totals: [(&str, &str, Total); 4] = [
        ("key_runs", "Single runs", |usage| usage.runs as f64),
        ("key_created", "Sandboxes created", |usage| {
            usage.sandboxes as f64
        }),
        ("key_vcpu_seconds", "VMs' time by their CPUs", |usage| {
            usage.vcpu_seconds
        }),
        (
            "key_memory_gib_seconds",
            "VMs' time by their memory",
            |usage| usage.memory_gib_seconds,
        ),
    ];
    for (name, help, total) in totals {
        let family = Family::<Labels<1>, Counter<f64, AtomicU64>>::default();
        for key in keys {
            family
                .get_or_create(&label(key))
                .inc_by(total(key.usage.since_start()));
        }
        registry.register(name, help, family);
    }

    let running = Family::<Labels<1>, Gauge>::default();
    let stored = Family::<Labels<1>, Gauge>::default();
    for key in keys {
        running
            .get_or_create(&label(key))
            .set(key.usage.vm_count() as i64);
        stored
            .get_or_create(&label(key))
            .set(disk.used_by(key.id()).stored as i64);
    }
    registry.register("key_running", "Admitted VMs", running);
    registry.register("key_stored_bytes", "What saves and volumes take", stored);

    let counts = Family::<Labels<3>, Gauge>::default();
    for entry in sandboxes {
        let labels = entry.read(|record| {
            let template = if is_listed(&record.template) {
                &record.template
            } else {
                OTHER_TEMPLATE
            };
            [
                ("key", &*record.key),
                ("template", template),
                ("state", record.state.name()),
            ]
            .map(|(name, value)| (name, value.to_owned()))
        });
        counts.get_or_create(&labels).inc();
    }
    registry.register("key_sandboxes", "Sandboxes on record", counts);
}

fn label(key: &Key) -> Labels<1> {
    [("key", key.id().into())]
}
