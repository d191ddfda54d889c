//! Queues the builds of all keys, and runs each within its key's limits.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use jiff::{SignedDuration, Timestamp};
use spacelet_vmm::proxy::Network;
use spacelet_vmm::{Error, Mirror, Recipe};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tracing::Instrument;

use super::access::Templates;
use super::build::{Build, BuildState};
use super::offered::MaxSize;
use super::owned::{BuildResult, DEFAULT_TAG, check_name, check_tags};
use super::sources::Sources;
use super::uploads::Uploads;
use crate::core::admission::{Admission, StartKind, VmPermit};
use crate::core::keys::Key;
use crate::core::profile::SizeRequest;
use crate::core::records::VmSize;
use crate::core::snapshots::Snapshots;
use crate::sync::lock;
use crate::{Code, Config, Result, secret};

/// How many builds of each key are remembered after they have ended.
const MAX_ENDED: usize = 100;
/// How long a build waits for its recipe.
const RECIPE_TIMEOUT: SignedDuration = SignedDuration::from_hours(1);
const ADMISSION_RETRY_DELAY: Duration = Duration::from_secs(1);
const STEP_MEMORY: u64 = 2 << 30;
/// Steps get the largest of these disks that their key can have.
const STEP_DISKS_GIB: [u64; 5] = [16, 8, 4, 2, 1];
/// A build waits for a disk of up to this size, rather than take a smaller one.
const WAITED_DISK_GIB: u64 = 4;

pub struct Builds {
    pub uploads: Arc<Uploads>,
    templates: Arc<Templates>,
    snapshots: Arc<Snapshots>,
    admission: Arc<Admission>,
    /// Replaces the system's network.
    network: Option<Arc<dyn Network>>,
    mirrors: Vec<Mirror>,
    max_running: usize,
    max_memory: u64,
    slots: Semaphore,
    /// Oldest first.
    all: Mutex<Vec<Arc<Build>>>,
}

pub struct BuildSpec {
    pub name: String,
    /// With none, the build gets the default tag.
    pub tags: Vec<String>,
    pub size: SizeRequest,
    /// Only a key's own template has one.
    pub max_size: MaxSize,
    /// Whether the first key's build becomes one of this machine's templates, which have no tags.
    pub may_be_machines: bool,
}

impl Builds {
    pub fn open(
        data_folder: &Path,
        config: &Config,
        network: Option<Arc<dyn Network>>,
        templates: Arc<Templates>,
        snapshots: Arc<Snapshots>,
        admission: Arc<Admission>,
    ) -> Result<Arc<Self>> {
        let max_running = config.limits.builds.get() as usize;
        Ok(Arc::new(Self {
            uploads: Uploads::open(data_folder, admission.disk.clone())?,
            templates,
            snapshots,
            admission,
            network,
            mirrors: config.mirrors()?,
            max_running,
            max_memory: config.limits.memory(),
            slots: Semaphore::new(max_running),
            all: Mutex::default(),
        }))
    }

    pub fn list(&self, key: &Key) -> Vec<Arc<Build>> {
        lock(&self.all)
            .iter()
            .filter(|build| build.key.id() == key.id())
            .cloned()
            .collect()
    }

    pub fn find(&self, key: &Key, id: &str) -> Result<Arc<Build>> {
        let build = self.list(key).into_iter().find(|build| build.id == id);
        build.ok_or_else(|| Code::NotFound.because(format!("the build {id:?} was not found")))
    }

    /// Cancels the builds whose recipe never came, and deletes the uploads that are no longer used.
    pub(super) fn expire(&self) {
        let all = lock(&self.all).clone();
        for build in &all {
            if Timestamp::now().duration_since(build.created_at) > RECIPE_TIMEOUT {
                build.advance(
                    |state| matches!(state, BuildState::Created),
                    BuildState::Cancelled,
                );
            }
        }
        self.uploads.expire(|key_id| {
            all.iter()
                .any(|build| build.key.id() == key_id && !build.state().has_ended())
        });
    }

    /// Forgets the builds and the uploads of a key that has been revoked.
    pub fn remove_all(&self, key: &Key) {
        lock(&self.all).retain(|build| build.key.id() != key.id());
        self.uploads.remove_all(key);
    }

    pub fn cancel_all(&self) {
        lock(&self.all).iter().for_each(|build| build.cancel());
    }

    /// Adds a build, which then waits for [`start`](Self::start).
    pub fn create(&self, key: &Arc<Key>, mut spec: BuildSpec) -> Result<Arc<Build>> {
        let templates = &self.templates;
        templates.check_may_build(key)?;
        let name = &spec.name;
        if spec.tags.is_empty() {
            spec.tags.push(DEFAULT_TAG.into());
        }
        check_name("name", name)?;
        check_tags(spec.tags.iter())?;
        let id = new_uuid()?;
        let mut template = templates.catalog.unopened(name);
        let size = key.profile.size(spec.size, template.size())?;
        spec.max_size.check(size)?;
        let largest = SizeRequest {
            cpus: spec.max_size.cpus,
            memory: spec.max_size.memory,
            disk: None,
        };
        key.profile.size(largest, size)?;
        if !(spec.may_be_machines && templates.is_machines(key, name)) {
            if self.snapshots.find(key, name).is_ok() {
                return Err(Code::Conflict.because(format!("{name:?} is the name of a snapshot")));
            }
            templates.owned.check_quota(key, name, &spec.tags)?;
            template =
                templates
                    .catalog
                    .owned(&templates.owned.disks, name, &id, size, spec.max_size);
        } else if template.source() != name {
            return Err(Code::Conflict.because(format!(
                "the config makes {name:?} a form of {:?}",
                template.source()
            )));
        } else if size != template.size() {
            return Err(Code::Invalid.because(
                "the first key's templates have the size that the config gives; choose one for each sandbox",
            ));
        }
        template.builder().check_sizes()?;

        let mut all = lock(&self.all);
        forget_old(&mut all, key);
        let own = Vec::from_iter(all.iter().filter(|build| build.key.id() == key.id()));
        let max = key.profile.settings.builds;
        if own
            .iter()
            .filter(|build| !build.state().has_ended())
            .count()
            >= max
        {
            return Err(Code::Busy.because(format!("this key may have {max} builds under way")));
        }
        let key_slots = own.first().map(|other| other.key_slots.clone());
        let build = Arc::new(Build {
            id,
            key: key.clone(),
            tags: spec.tags,
            created_at: Timestamp::now(),
            template,
            key_slots: key_slots.unwrap_or_else(|| Semaphore::new(self.max_running).into()),
            is_cancelled: Arc::default(),
            progress: Default::default(),
        });
        all.push(build.clone());
        Ok(build)
    }

    /// Queues a build, or ends it if `recipe` is an error. `files` is dropped when the build has ended.
    pub fn start(
        self: &Arc<Self>,
        build: &Arc<Build>,
        recipe: Result<(Recipe, impl Send + 'static)>,
    ) -> Result<()> {
        if !build.advance(
            |state| matches!(state, BuildState::Created),
            BuildState::Queued,
        ) {
            return Err(Code::Conflict.because("the build has been started or cancelled"));
        }
        let (recipe, files) = recipe.inspect_err(|problem| build.end(Err(problem.clone())))?;
        let sources = Sources::new(self.templates.clone(), build, recipe.first_source());
        let recipe = recipe.find_templates(move |name| sources.find(name));
        let builds = self.clone();
        let build = build.clone();
        let cancel_if_revoked = {
            let build = build.clone();
            async move {
                build.key.clone().until_revoked().await;
                build.cancel();
            }
        };
        let task = async move {
            let watch = tokio::spawn(cancel_if_revoked);
            let result = builds.run(&build, recipe).await;
            watch.abort();
            drop(files);
            build.end(result);
        };
        tokio::spawn(task.in_current_span());
        Ok(())
    }

    async fn run(&self, build: &Arc<Build>, recipe: Recipe) -> Result<()> {
        let wait = async {
            let key_slot = build.key_slots.acquire().await;
            loop {
                let slot = self.slots.acquire().await;
                let size = self.step_size(build);
                if let Some(permit) = self.try_admit(&build.key, size)? {
                    return Result::<_>::Ok((size, (key_slot, slot, permit)));
                }
                drop(slot);
                tokio::time::sleep(ADMISSION_RETRY_DELAY).await;
            }
        };
        let (step_size, held) = tokio::select! {
            held = wait => held?,
            cancelled = build.result() => return cancelled,
        };
        if !build.advance(
            |state| matches!(state, BuildState::Queued),
            BuildState::Running,
        ) {
            return build.result().await;
        }
        let recipe = self.confine(recipe, build, step_size);
        let reporter = build.clone();
        let builder = build.template.builder().huge_pages(false);
        let builder = builder.on_progress(move |progress| reporter.report(progress));
        match spawn_blocking(move || builder.build(&recipe).map(drop)).await? {
            // The guest that ended was the build's, so the caller has lost no sandbox.
            Err(error @ Error::Stopped { .. }) => return Err(Code::Invalid.because(error)),
            // The library's message would name the templates of other keys.
            Err(Error::UnknownTemplate { .. }) => {
                return Err(Code::NotFound.because("the source template was not found"));
            }
            built => built?,
        }
        // The result may need the disk space that its steps have reserved.
        drop(held);
        let template = &build.template;
        if template.is_owned() {
            let result = BuildResult {
                id: build.id.clone(),
                size: template.size(),
                max_size: template.max_size(),
                created_at: Timestamp::now(),
            };
            self.templates
                .owned
                .add(
                    &build.key,
                    &template.name,
                    build.tags.clone(),
                    build.created_at,
                    result,
                )
                .await?;
        }
        Ok(())
    }

    /// A build never joins the queue for room, where it would hold up the starts behind it.
    fn try_admit(&self, key: &Key, size: VmSize) -> Result<Option<VmPermit>> {
        match self
            .admission
            .admit_one(key, size, StartKind::New)
            .now_or_never()
        {
            Some(Err(problem))
                if problem.code == Code::Busy
                    && self.admission.could_have_disk(key, 1, size, 0) =>
            {
                Ok(None)
            }
            result => result.transpose(),
        }
    }

    fn step_size(&self, build: &Build) -> VmSize {
        let limits = &build.key.profile.settings;
        let host_cpus = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(8) as u8;
        let memory = STEP_MEMORY.min(limits.max_memory.0).min(self.max_memory) >> 20 << 20;
        let mut size = VmSize {
            cpus: host_cpus.min(limits.max_cpus).max(1),
            memory: memory.max(build.template.size().memory),
            disk: 0,
        };
        for gib in STEP_DISKS_GIB {
            size.disk = gib << 30;
            let fits = if gib > WAITED_DISK_GIB {
                self.admission.has_disk(&build.key, 1, size)
            } else {
                self.admission.could_have_disk(&build.key, 1, size, 0)
            };
            if fits && size.disk <= limits.max_disk.0 {
                break;
            }
        }
        size
    }

    /// Leaves a recipe only what its key may have.
    fn confine(&self, recipe: Recipe, build: &Build, step_size: VmSize) -> Recipe {
        let mut recipe = recipe
            .confined()
            .ceiling(build.key.profile.build_ceiling.clone())
            .cache_scope(build.key.id())
            .cancel_when(build.is_cancelled.clone())
            .step_cpus(step_size.cpus)
            .step_memory(step_size.memory)
            .step_disk(step_size.disk);
        if let Some(network) = &self.network {
            recipe = recipe.network(network.clone());
        }
        self.mirrors.iter().cloned().fold(recipe, Recipe::mirror)
    }
}

/// Drops the oldest ended builds of `key`.
fn forget_old(all: &mut Vec<Arc<Build>>, key: &Key) {
    let is_ended = |build: &Build| build.key.id() == key.id() && build.state().has_ended();
    let excess = all
        .iter()
        .filter(|build| is_ended(build))
        .count()
        .saturating_sub(MAX_ENDED);
    all.extract_if(.., |build| is_ended(build))
        .take(excess)
        .for_each(drop);
}

fn new_uuid() -> Result<String> {
    let hex = secret::random::<16>()?;
    Ok(format!(
        "{}-{}-4{}-8{}-{}",
        &hex[..8],
        &hex[8..12],
        &hex[13..16],
        &hex[17..20],
        &hex[20..]
    ))
}
