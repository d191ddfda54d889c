//! Creates sandboxes from templates and snapshots, forks them, and takes their snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use spacelet_cluster::Fence;
use spacelet_vmm::SandboxBuilder;

use super::entry::{SandboxEntry, SandboxParts};
use super::registry::Sandboxes;
use super::storage::WriteKind;
use crate::config::DEFAULT_TEMPLATE;
use crate::core::admission::{StartKind, VmPermit};
use crate::core::claims::Claim;
use crate::core::egress::Egress;
use crate::core::keys::Key;
use crate::core::lifecycle::LifecycleChange;
use crate::core::mounts::{self, BrokenMounts};
use crate::core::profile::{SizeRequest, millis};
use crate::core::records::{
    Lifetime, MountRecord, OnTimeout, RestoreScope, SandboxRecord, SandboxState, SaveStatus,
    SnapshotRecord, VmSize, add_millis,
};
use crate::core::tokens::Tokens;
use crate::core::vm_source::VmSource;
use crate::sync::{lock, run_detached};
use crate::{Code, Result, secret};

const MAX_METADATA_BYTES: usize = 64 << 10;
const MAX_ENV_BYTES: usize = 128 << 10;
const MAX_SNAPSHOT_NAME_BYTES: usize = 128;

/// The settings of a new sandbox. A timeout or retention of `None` comes from the key's profile.
#[derive(Clone, Debug, Default)]
pub struct SandboxSpec {
    /// A template's name, or the id or name of one of the key's snapshots.
    pub template: Option<String>,
    /// How much of that snapshot to restore.
    pub restore_scope: RestoreScope,
    pub size: SizeRequest,
    /// Whether to start the template's `ENTRYPOINT` and `CMD`.
    pub starts_entrypoint: bool,
    pub has_public_ports: bool,
    pub host_mask: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub egress: Egress,
    /// Beside those that come with a snapshot.
    pub mounts: Vec<MountRecord>,
    pub timeout: Option<Duration>,
    pub on_timeout: OnTimeout,
    pub restore_scope_after_timeout: RestoreScope,
    pub idle_timeout: Option<Duration>,
    pub auto_resume: bool,
    pub retention: Option<Duration>,
}

#[derive(Clone, Debug, Default)]
pub struct SnapshotSpec {
    /// A name that is taken moves to the new snapshot, and the old snapshot keeps its id.
    pub name: Option<String>,
    /// The most that a sandbox restores from the snapshot.
    pub restore_scope: RestoreScope,
    /// A checkpoint is removed with its sandbox.
    pub is_checkpoint: bool,
}

/// What a VM holds: its share of the limits, and the sources of its mounts.
pub struct VmClaims {
    permit: VmPermit,
    mounts: Vec<Claim>,
    broken_mounts: BrokenMounts,
}

/// A VM that has been admitted, and is ready to start.
pub struct AdmittedVm {
    pub builder: SandboxBuilder,
    pub source: VmSource,
    pub claims: VmClaims,
    /// The variables that come with a snapshot.
    pub env: BTreeMap<String, String>,
    mounts: Vec<MountRecord>,
    pub size: VmSize,
    restore_scope: RestoreScope,
    adapter_data: Value,
}

impl AdmittedVm {
    pub fn has_mounts(&self) -> bool {
        !self.mounts.is_empty()
    }
}

impl Sandboxes {
    /// Waits for admission, and prepares a VM that has no record. Single runs use only this.
    pub async fn prepare_vm(
        self: &Arc<Self>,
        key: &Key,
        template: Option<&str>,
        size: SizeRequest,
        egress: &Egress,
        requested_mounts: &[MountRecord],
        scope: RestoreScope,
    ) -> Result<AdmittedVm> {
        let name = template.unwrap_or(DEFAULT_TEMPLATE);
        let policy = key.profile.checked_policy(egress)?;
        let mut claims = self.mounts.claim_requested(key, requested_mounts)?;
        let broken_mounts = BrokenMounts::default();
        // A snapshot keeps its name even if a template of that name is built later.
        if let Some(template) = self.templates.find(key, name)
            && (!template.is_built() || self.snapshots.find(key, name).is_err())
        {
            if scope == RestoreScope::Files {
                return Err(Code::Invalid.because(format!(
                    "{name:?} is a template, and only a snapshot can be recovered"
                )));
            }
            let mounts = mounts::combine(&[], requested_mounts)?;
            let size = key.profile.size(size, template.size())?;
            let template = self.templates.catalog.resized(template, size)?;
            self.templates.owned.fetch(&template).await?;
            self.mounts.locate_volumes(key, &mounts).await?;
            if template.if_open().is_none() {
                self.launcher.prepare_template(&template.name).await?;
            }
            // Opening may take a snapshot, whose VM must count against the limits too.
            let permit = self.admit_new(key, size).await?;
            let opening = template.clone();
            let (permit, opened) = match template.if_open() {
                Some(opened) => (permit, opened),
                None => run_detached(async move { Ok((permit, opening.open().await?)) }).await?,
            };
            let builder = opened.sandbox();
            let builder = self.launcher.with_network(builder, policy);
            return Ok(AdmittedVm {
                builder: self.mounts.attach(builder, key, &mounts, &broken_mounts)?,
                source: VmSource::Template(Arc::downgrade(&template)),
                claims: VmClaims {
                    permit,
                    mounts: claims,
                    broken_mounts,
                },
                mounts,
                env: BTreeMap::new(),
                size,
                restore_scope: scope,
                adapter_data: Value::Null,
            });
        }
        let snapshot = self.snapshots.find(key, name).map_err(|_| {
            Code::NotFound.because(format!("the template or snapshot {name:?} was not found"))
        })?;
        if size.applied_to(snapshot.size) != snapshot.size {
            return Err(Code::Invalid.because(format!(
                "{name:?} is a snapshot, which keeps the size that it was taken in"
            )));
        }
        let scope = scope.min(snapshot.restore_scope);
        let mounts = mounts::combine(&snapshot.mounts, requested_mounts)?;
        claims.extend(self.mounts.claim_recorded(key.id(), &snapshot.mounts));
        let permit = self.admit_new(key, snapshot.size).await?;
        self.snapshots.fetch(&snapshot).await?;
        self.mounts.locate_volumes(key, &mounts).await?;
        let id = snapshot.id.clone();
        let opening = self.saves.blocking(move |saves| match scope {
            RestoreScope::Files => saves.store.recover(&id),
            RestoreScope::Everything => Ok(saves.store.template(&id)?.sandbox()),
        });
        let builder = self.launcher.with_network(opening.await??, policy);
        Ok(AdmittedVm {
            builder: self.mounts.attach(builder, key, &mounts, &broken_mounts)?,
            source: VmSource::Snapshot(snapshot.id.clone()),
            claims: VmClaims {
                permit,
                mounts: claims,
                broken_mounts,
            },
            mounts,
            env: snapshot.env.clone(),
            size: snapshot.size,
            restore_scope: scope,
            adapter_data: snapshot.adapter_data.clone(),
        })
    }

    pub async fn create(
        self: &Arc<Self>,
        key: &Arc<Key>,
        spec: SandboxSpec,
    ) -> Result<Arc<SandboxEntry>> {
        let secret_hash = key.secret_hash();
        let default_idle_timeout = key.profile.settings.idle_timeout.map(|time| time.0);
        let lifetime = Lifetime {
            timeout_ms: key.profile.timeout_ms(spec.timeout)?,
            on_timeout: spec.on_timeout,
            restore_scope_after_timeout: spec.restore_scope_after_timeout,
            idle_timeout_ms: spec.idle_timeout.or(default_idle_timeout).map(millis),
            auto_resume: spec.auto_resume,
            retention_ms: key.profile.retention_ms(spec.retention)?,
        };
        check_size("metadata", &spec.metadata, MAX_METADATA_BYTES)?;
        check_env(&spec.env)?;
        if spec.has_public_ports && !key.profile.settings.public_ports {
            return Err(Code::Forbidden.because(
                "a port needs the sandbox's token, unless the key's profile has public_ports = true",
            ));
        }
        let name = spec.template.as_deref().unwrap_or(DEFAULT_TEMPLATE);
        let entrypoint = if spec.starts_entrypoint {
            Some(self.entrypoint(key, name).await?)
        } else {
            None
        };
        self.make_room_for_records(key, 1).await?;
        let mut vm = self
            .prepare_vm(
                key,
                spec.template.as_deref(),
                spec.size,
                &spec.egress,
                &spec.mounts,
                spec.restore_scope,
            )
            .await?;
        key.check_secret_unchanged(&secret_hash)?;
        self.launcher.ready.count_start(&vm.source, None);
        self.templates.owned.count_sandbox(key, name);
        vm.env.extend(spec.env);
        let now = Timestamp::now();
        let record = SandboxRecord {
            id: String::new(),
            key: key.id().into(),
            tokens: Tokens::default(),
            template: spec.template.unwrap_or(DEFAULT_TEMPLATE.into()),
            size: vm.size,
            metadata: spec.metadata,
            env: vm.env,
            egress: spec.egress,
            lifetime,
            created_at: now,
            state: SandboxState::Running,
            state_since: now,
            deadline: now,
            resumes_at_start: false,
            restore_scope: vm.restore_scope,
            reason: None,
            adapter_data: vm.adapter_data,
            at_last_save: None,
            mounts: vm.mounts,
            has_public_ports: spec.has_public_ports,
            host_mask: spec.host_mask,
            cpu: self.cpu(),
            saves: SaveStatus::default(),
        };
        let sandboxes = self.clone();
        let started = self
            .clone()
            .start_and_register(key.clone(), record, vm.builder, vm.claims);
        run_detached(async move {
            let entry = started.await?;
            if let Some(argv) = entrypoint {
                sandboxes.start_entrypoint(&entry, &argv).await?;
            }
            Ok(entry)
        })
        .await
    }

    /// Starts `count` copies of `parent`, or none. Each has its own id, tokens and deadline.
    pub async fn fork(
        self: &Arc<Self>,
        parent: &Arc<SandboxEntry>,
        count: u32,
        timeout: Option<Duration>,
    ) -> Result<Vec<Arc<SandboxEntry>>> {
        let key = parent.key.clone();
        let secret_hash = key.secret_hash();
        let timeout_ms = key.profile.optional_timeout_ms(timeout)?;
        self.make_room_for_records(&key, count as usize).await?;
        // The record is read after the lease, since leasing may resume the parent.
        let lease = self.lease(parent).await?;
        let mut record = parent.record();
        record.lifetime.timeout_ms = timeout_ms.unwrap_or(record.lifetime.timeout_ms);
        record.at_last_save = None;
        record.saves = SaveStatus::default();
        let policy = key.profile.policy(&record.egress)?;
        let mount_claims = self.mounts.claim_recorded(key.id(), &record.mounts);
        self.make_room_on_disk(&key, count, record.size).await?;
        // The copies keep what the parent has written, and the parent may write as much again.
        let frozen_layer = self
            .admission
            .reserve_unchecked(&key, lease.unshared_disk()?);
        let permits = self
            .admission
            .admit(&key, count, record.size, StartKind::New)
            .await?;
        let sandboxes = self.clone();
        run_detached(async move {
            key.check_secret_unchanged(&secret_hash)?;
            let template = lease.to_template().await?;
            lease.entry.count_disk_layers();
            drop(frozen_layer);
            let mut children = Vec::new();
            for permit in permits {
                let builder = sandboxes
                    .launcher
                    .with_network(template.sandbox(), policy.clone());
                let broken_mounts = BrokenMounts::default();
                let claims = VmClaims {
                    permit,
                    mounts: mount_claims.clone(),
                    broken_mounts: broken_mounts.clone(),
                };
                let start = async {
                    let builder =
                        sandboxes
                            .mounts
                            .attach(builder, &key, &record.mounts, &broken_mounts)?;
                    sandboxes
                        .clone()
                        .start_and_register(key.clone(), record.clone(), builder, claims)
                        .await
                };
                match start.await {
                    Ok(child) => children.push(child),
                    Err(problem) => {
                        for child in &children {
                            sandboxes.discard(child).await;
                        }
                        return Err(problem);
                    }
                }
            }
            Ok(children)
        })
        .await
    }

    /// Saves a copy of a sandbox, which keeps running.
    pub async fn take_snapshot(
        self: &Arc<Self>,
        entry: &Arc<SandboxEntry>,
        spec: SnapshotSpec,
    ) -> Result<Arc<SnapshotRecord>> {
        if let Some(name) = &spec.name {
            self.check_snapshot_name(&entry.key, name)?;
        }
        self.snapshots.check_quota(&entry.key, 1)?;
        let lease = self.lease(entry).await?;
        let size = entry.read(|record| record.size);
        self.refresh_quotas(&entry.key).await?;
        self.measure_volumes_if_short(&entry.key, 1, size).await?;
        let reservation = self.admission.admit_snapshot(&entry.key, size).await?;
        let record = entry.record();
        let claims = self.mounts.claim_recorded(&record.key, &record.mounts);
        let snapshot = Arc::new(SnapshotRecord {
            // Longer than a sandbox's id, since both name saves in one store.
            id: secret::random::<10>()?,
            key: record.key,
            name: spec.name,
            sandbox: record.id,
            size: record.size,
            env: record.env,
            created_at: Timestamp::now(),
            restore_scope: spec.restore_scope,
            adapter_data: record.adapter_data,
            mounts: record.mounts,
            is_checkpoint: spec.is_checkpoint,
            cpu: record.cpu,
        });
        let sandboxes = self.clone();
        run_detached(async move {
            let saved = lease.save(&sandboxes.saves.store, &snapshot.id).await;
            lease.entry.count_disk_layers();
            saved?;
            let counted = snapshot.clone();
            sandboxes
                .saves
                .blocking(move |saves| saves.count(&counted.key, &counted.id))
                .await?;
            drop(reservation);
            let mut added = sandboxes
                .snapshots
                .add(&lease.entry.key, &snapshot, claims)
                .await;
            if snapshot.is_checkpoint {
                added = added.and(lease.entry.check_not_removed());
            }
            if let Err(problem) = added {
                sandboxes.snapshots.discard(snapshot).await;
                return Err(problem);
            }
            Ok(snapshot)
        })
        .await
    }

    async fn admit_new(self: &Arc<Self>, key: &Key, size: VmSize) -> Result<VmPermit> {
        self.make_room_on_disk(key, 1, size).await?;
        self.admission.admit_one(key, size, StartKind::New).await
    }

    /// Fills in the record's id, tokens and times once the VM has started.
    async fn start_and_register(
        self: Arc<Self>,
        key: Arc<Key>,
        mut record: SandboxRecord,
        builder: SandboxBuilder,
        claims: VmClaims,
    ) -> Result<Arc<SandboxEntry>> {
        let _start_guard = self.launcher.begin_start().await?;
        let server = self.cluster.as_ref().map(|cluster| cluster.check_lease());
        let fence = server
            .transpose()?
            .map(|server| Fence { server, number: 1 });
        let parts = SandboxParts {
            claims: claims.mounts,
            broken_mounts: claims.broken_mounts,
            ..SandboxParts::default()
        };
        let sandbox = self
            .launcher
            .start(builder, parts.audit.sink(), record.restore_scope)
            .await?;
        if record.restore_scope == RestoreScope::Files {
            record.forget_guest_objects();
        }
        record.id = sandbox.id().into();
        record.tokens = Tokens::generate()?;
        record.enter(SandboxState::Running);
        record.created_at = record.state_since;
        record.deadline = add_millis(record.state_since, record.lifetime.timeout_ms);
        let entry = SandboxEntry::new(key, record, parts, fence);
        entry.attach_vm(sandbox, claims.permit);
        let register = async {
            let _guard = entry.change_lock.lock().await;
            lock(&self.by_id).insert(entry.id.clone(), entry.clone());
            // Under the lock, so that it comes before any other event of the sandbox.
            self.publish(&entry, LifecycleChange::Created);
            // Other sandboxes of this key may have been admitted since the first check.
            self.check_quota(&entry.key)?;
            self.write_record_locked(&entry, &entry.record(), WriteKind::Creation)
                .await
        };
        if let Err(problem) = register.await {
            self.discard(&entry).await;
            return Err(problem);
        }
        tracing::info!(sandbox = entry.id, key = entry.key.id(), "created");
        entry.key.usage.count_sandbox();
        Ok(entry)
    }

    fn check_snapshot_name(&self, key: &Key, name: &str) -> Result<()> {
        if !name.starts_with(|first: char| first.is_ascii_alphanumeric())
            || name.len() > MAX_SNAPSHOT_NAME_BYTES
            || !name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
        {
            return Err(Code::Invalid.because(format_args!(
                "a snapshot's name is 1 to {MAX_SNAPSHOT_NAME_BYTES} letters, digits, '-', '_', '.' or ':', and starts with a letter or digit"
            )));
        }
        if self.templates.find(key, name).is_some() {
            return Err(Code::Conflict.because(format!("{name:?} is the name of a template")));
        }
        Ok(())
    }
}

fn check_size(what: &str, map: &BTreeMap<String, String>, max_bytes: usize) -> Result<()> {
    let sizes = map.iter().map(|(name, value)| name.len() + value.len() + 1);
    if sizes.sum::<usize>() > max_bytes {
        return Err(Code::Invalid.because(format!("the {what} is over {} KiB", max_bytes >> 10)));
    }
    Ok(())
}

/// A bad variable would otherwise fail every later command.
fn check_env(env: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Code::Invalid.because(format_args!(
                "the variable {name:?} needs a name without `=`, and may hold no NUL byte"
            )));
        }
    }
    check_size("environment", env, MAX_ENV_BYTES - 1)
}
