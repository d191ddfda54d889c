//! The tasks that make a server one of a cluster, from joining to leaving.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use spacelet_cluster::{Counters, ServerStatus};
use spacelet_vmm::Hypervisor;
use tokio::select;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::cluster::Cluster;
use super::record_store::decode_body;
use super::records::SandboxState;
use super::server::Server;
use super::{keys, snapshots, templates, volumes, webhooks};
use crate::{Result, secret};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// While the lease is overdue, this catches VMs that were starting.
const SUSPEND_INTERVAL: Duration = Duration::from_millis(100);
const VOLUME_INTERVAL: Duration = Duration::from_secs(5);
const CLEAN_UP_INTERVAL: Duration = Duration::from_secs(5);
const MAX_COLLECTION_INTERVAL: Duration = Duration::from_secs(600);
const COLLECTION_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_REPORTED_TEMPLATES: usize = 64;

/// What the latest renewal has learned.
#[derive(Clone, Copy, Default)]
struct Renewal {
    counters: Counters,
    /// Whether every renewal for a whole lease has worked. The others have then had their chance too.
    may_end_leases: bool,
}

#[derive(Clone)]
struct Member {
    server: Arc<Server>,
    cluster: Arc<Cluster>,
    address: String,
    cpu: String,
}

/// Logs a task's first failure, and its recovery.
struct Failures {
    task: &'static str,
    is_failing: bool,
}

impl Server {
    /// Waits until the database lets the server join. It stays a member while `tasks` run.
    pub(crate) async fn join_cluster(
        self: &Arc<Self>,
        address: String,
        tasks: &mut JoinSet<()>,
    ) -> Result<()> {
        let Some(cluster) = self.cluster.clone() else {
            return Ok(());
        };
        let baseline = self.config.cpu_baseline;
        let hypervisor =
            spawn_blocking(move || Hypervisor::open()?.with_baseline(baseline)).await??;
        let server = Arc::downgrade(self);
        cluster.feed.set_follower(Box::new(move |kind, id, body| {
            server
                .upgrade()
                .map_or(Ok(()), |server| server.apply_record(kind, id, body))
        }));
        let member = Member {
            server: self.clone(),
            cluster,
            address,
            cpu: secret::hash(&secret::hex(&hypervisor.cpu().class()))[..16].into(),
        };
        member.join().await;
        let renewals = watch::Sender::new(Renewal::default());
        tasks.spawn(member.clone().guard_guests());
        tasks.spawn(member.clone().follow(renewals.subscribe()));
        tasks.spawn(member.clone().keep_lease(renewals));
        tasks.spawn(member.clone().send_events());
        tasks.spawn(member.clone().store_volumes());
        tasks.spawn(member.clone().clean_up());
        tasks.spawn(member.clone().collect_garbage());
        while member.cluster.check_lease().is_err() {
            sleep(SUSPEND_INTERVAL).await;
        }
        Ok(())
    }

    /// Call it once the sandboxes are paused. Returns how many volumes could not be stored.
    pub(crate) async fn hand_over_volumes(&self) -> usize {
        match &self.cluster {
            Some(cluster) => self.volumes().hand_over(cluster).await,
            None => 0,
        }
    }

    /// If this fails, the lease expires instead.
    pub(crate) async fn leave_cluster(&self, mut tasks: JoinSet<()>) {
        tasks.shutdown().await;
        if let Some(cluster) = &self.cluster {
            set_watchdog(cluster, None);
            if let Err(problem) = cluster.leave().await {
                tracing::warn!(error = problem.detail, "cannot end its lease");
            }
        }
    }

    fn apply_record(&self, kind: &str, id: &str, body: Option<&str>) -> Result<()> {
        fn decode<T: DeserializeOwned>(body: Option<&str>) -> Result<Option<T>> {
            body.map(decode_body).transpose()
        }
        match kind {
            keys::KIND => self.keys.apply(id, decode(body)?)?,
            snapshots::KIND => self.snapshots.apply(id, decode(body)?, &self.mounts),
            templates::OWNED_KIND => self.templates.owned.apply(id, decode(body)?),
            templates::SHARES_KIND => {
                if let Some(share) = decode(body)? {
                    self.templates.shares.apply(share);
                }
            }
            volumes::KIND => self.volumes().apply(id, decode(body)?, &self.keys)?,
            webhooks::KIND => self.webhooks.apply(id, decode(body)?, &self.keys)?,
            // A later release may add kinds while this one still runs.
            _ => {}
        }
        Ok(())
    }
}

impl Member {
    async fn join(&self) {
        let mut failures = Failures::of("join the cluster");
        while !failures.note(self.cluster.join(&self.address, &self.cpu).await) {
            sleep(RENEWAL_INTERVAL).await;
        }
    }

    async fn keep_lease(self, renewals: watch::Sender<Renewal>) {
        let Self {
            server, cluster, ..
        } = &self;
        let mut failures = Failures::of("renew its lease");
        let mut in_reach_since = Instant::now();
        loop {
            let was_valid = cluster.check_lease().is_ok();
            let renewal = cluster.renew(&self.status()).await;
            if !was_valid || !matches!(renewal, Ok(Some(_))) {
                in_reach_since = Instant::now();
            }
            failures.note(renewal.clone().map(drop));
            match renewal {
                Ok(Some(counters)) => {
                    let may_end_leases = in_reach_since.elapsed() > cluster.config.lease.0;
                    renewals.send_replace(Renewal {
                        counters,
                        may_end_leases,
                    });
                }
                Ok(None) => {
                    tracing::error!(
                        "another server has ended its lease, so its sandboxes are lost"
                    );
                    server.sandboxes.let_go_of_all().await;
                    server.volumes().let_go_of_all(cluster).await;
                    if cluster.is_draining() {
                        return;
                    }
                    self.join().await;
                }
                Err(_) => {}
            }
            _ = timeout(RENEWAL_INTERVAL, cluster.report_now.notified()).await;
        }
    }

    /// Lets guests run only while the lease is valid. The watchdog covers the case that this task
    /// doesn't get to run.
    async fn guard_guests(self) {
        let Self {
            server, cluster, ..
        } = &self;
        let mut leases = cluster.watch_lease();
        let mut suspended_at = None;
        loop {
            let lease = leases.borrow_and_update().clone();
            let Some(lease) = lease.filter(|lease| lease.valid_until > Instant::now()) else {
                if suspended_at.is_none() {
                    tracing::error!("its lease is overdue, so its guests are suspended");
                    suspended_at = Some(Instant::now());
                }
                server.sandboxes.set_all_suspended(true).await;
                set_watchdog(cluster, None);
                _ = timeout(SUSPEND_INTERVAL, leases.changed()).await;
                continue;
            };
            let deadline = lease.renewed_at + cluster.config.lease.0 * 11 / 12;
            set_watchdog(cluster, Some(deadline - Instant::now()));
            if let Some(time) = suspended_at.take() {
                server.sandboxes.postpone_deadlines(time.elapsed());
                server.sandboxes.set_all_suspended(false).await;
                tracing::info!("its lease is renewed, so its guests go on");
            }
            cluster.let_guests_run_until(lease.valid_until);
            select! {
                _ = leases.changed() => {}
                () = sleep_until(lease.valid_until) => {}
            }
        }
    }

    /// After each renewal, catches up with what the other servers have done.
    async fn follow(self, mut renewals: watch::Receiver<Renewal>) {
        let mut failures = Failures::of("follow the other servers");
        let mut departures = 0;
        while renewals.changed().await.is_ok() {
            let renewal = *renewals.borrow_and_update();
            if failures.note(self.follow_once(renewal, departures).await) {
                departures = renewal.counters.departures;
            }
        }
    }

    async fn follow_once(&self, renewal: Renewal, seen_departures: u64) -> Result<()> {
        let Self {
            server, cluster, ..
        } = self;
        if renewal.counters.records > cluster.feed.version() {
            cluster.feed.catch_up().await?;
            cluster.report_now.notify_one();
        }
        if renewal.counters.events > server.sandboxes.events.log.end() {
            server.exchange_events().await?;
        }
        if renewal.counters.departures != seen_departures {
            cluster.forget_departed().await?;
        }
        cluster.refresh_candidates().await?;
        let keys = server.keys.all().into_iter();
        let limited = keys.filter(|key| key.profile.settings.running.is_some());
        let limited = Vec::from_iter(limited.map(|key| key.id().to_owned()));
        server.sandboxes.refresh_vm_counts(&limited).await?;
        if cluster.is_draining() {
            return Ok(());
        }
        if renewal.may_end_leases {
            for id in cluster.database.end_expired_leases().await? {
                tracing::warn!(server = id, "ended another server's lease");
            }
        }
        server.sandboxes.take_due(cluster).await
    }

    async fn send_events(self) {
        let mut failures = Failures::of("send its events");
        loop {
            self.server.sandboxes.events.has_unsent.notified().await;
            while !failures.note(self.server.exchange_events().await) {
                sleep(RENEWAL_INTERVAL).await;
            }
        }
    }

    async fn store_volumes(self) {
        let mut failures = Failures::of("store its volumes");
        loop {
            sleep(VOLUME_INTERVAL).await;
            failures.note(self.server.volumes().maintain_held(&self.cluster).await);
        }
    }

    async fn clean_up(self) {
        let mut failures = Failures::of("release what it no longer uses");
        loop {
            sleep(CLEAN_UP_INTERVAL).await;
            if !self.cluster.is_draining() && self.cluster.check_lease().is_ok() {
                // Each goes on if another fails.
                let outcomes = [
                    self.take_webhooks().await,
                    self.refresh_disk_quotas().await,
                    self.server.sandboxes.release_unused(&self.cluster).await,
                    self.drop_unused_copies().await,
                ];
                failures.note(outcomes.into_iter().collect());
            }
        }
    }

    async fn take_webhooks(&self) -> Result<()> {
        let mut leases = self.server.webhooks.leases();
        let held = self.cluster.held_names();
        leases.retain(|lease| !held.contains(lease));
        if !leases.is_empty() {
            self.server.exchange_events().await?;
        }
        self.cluster.hold_unheld(leases).await
    }

    /// For single runs and for writes to volumes, which don't ask the database.
    async fn refresh_disk_quotas(&self) -> Result<()> {
        let disk = &self.server.admission.disk;
        let mut keys = self.server.keys.all();
        keys.retain(|key| {
            key.profile.settings.disk.is_some()
                && disk.used_anywhere_by(key.id()) != Default::default()
        });
        let ids = Vec::from_iter(keys.iter().map(|key| key.id().to_owned()));
        self.server.sandboxes.refresh_disk_use(&ids).await
    }

    async fn drop_unused_copies(&self) -> Result<()> {
        let Self {
            server, cluster, ..
        } = self;
        server
            .snapshots
            .drop_unused_copies(cluster.config.idle.0)
            .await?;
        server
            .templates
            .owned
            .drop_unused_copies(cluster.config.idle.0)
            .await?;
        if cluster.copier.trim_cache(cluster.config.cache.0).await? {
            // The store keeps a link to a template's file for as long as there is another.
            let saves = server.sandboxes.saves.clone();
            spawn_blocking(move || saves.store.files().sweep_abandoned()).await?;
        }
        Ok(())
    }

    async fn collect_garbage(self) {
        let mut failures = Failures::of("collect unused blobs");
        let delay = self.cluster.config.keep_unused.0;
        let interval = MAX_COLLECTION_INTERVAL.min(delay);
        loop {
            sleep(interval).await;
            let collection = self.cluster.blobs.collect(interval, delay);
            let outcome = timeout(COLLECTION_TIMEOUT, collection).await;
            let outcome = outcome.unwrap_or(Err(spacelet_cluster::Error::Timeout));
            if let Ok(count @ 1..) = outcome {
                tracing::info!(count, "deleted unused blobs");
            }
            failures.note(outcome.map(drop).map_err(Into::into));
        }
    }

    fn status(&self) -> ServerStatus {
        let Self {
            server, cluster, ..
        } = self;
        let room = server.admission.free_room();
        let mut templates = server.templates.catalog.open_sources();
        templates.extend(server.templates.owned.copied_ids());
        templates.extend(server.snapshots.copied_ids());
        templates.truncate(MAX_REPORTED_TEMPLATES);
        let mut sandbox_counts = HashMap::<String, u64>::new();
        for entry in server.sandboxes.all() {
            if entry.state() == SandboxState::Running {
                *sandbox_counts.entry(entry.key.id().into()).or_default() += 1;
            }
        }
        let mut run_keys = Vec::new();
        for key in server.keys.all() {
            if key.profile.settings.running.is_some() {
                let sandboxes = sandbox_counts.get(key.id()).copied().unwrap_or(0);
                run_keys.extend((sandboxes..key.usage.vm_count()).map(|_| key.id().to_owned()));
            }
        }
        ServerStatus {
            is_draining: cluster.is_draining(),
            free_count: room.count as u64,
            free_memory: room.memory,
            templates,
            run_keys,
            records_version: cluster.feed.version(),
        }
    }
}

impl Failures {
    fn of(task: &'static str) -> Self {
        Self {
            task,
            is_failing: false,
        }
    }

    /// Returns whether the attempt has worked.
    fn note(&mut self, outcome: Result<()>) -> bool {
        match (&outcome, self.is_failing) {
            (Err(problem), false) => {
                tracing::error!(error = problem.detail, "cannot {}", self.task)
            }
            (Ok(()), true) => tracing::info!("can {} again", self.task),
            _ => {}
        }
        self.is_failing = outcome.is_err();
        outcome.is_ok()
    }
}

fn set_watchdog(cluster: &Cluster, time: Option<Duration>) {
    if let Some(watchdog) = &cluster.options.watchdog {
        watchdog(time);
    }
}
