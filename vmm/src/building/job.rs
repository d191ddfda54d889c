//! The parts of a build that need KVM. They are plain data, so that another process can do them.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spacelet_error::{During, Error, Result};
use spacelet_proxy::{CertificateAuthority, Limits, Policy};
use tracing::debug;

use super::access::NetworkAccess;
use super::command::{CommandRunner, StepCommand};
use crate::template::{MachineSize, RootDiskInfo};
use crate::util::progress_step;
use crate::{Hypervisor, KillHandle, SandboxBuilder, TemplateBuilder};

const MAX_IDLE: Duration = Duration::from_secs(24 * 3600);
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A part of a template's build that needs KVM, from [`TemplateBuilder::build_with`]. It can be
/// serialized for another process of the same release, and may hold passwords.
#[derive(Serialize, Deserialize)]
pub struct BuildJob {
    pub(super) root: RootDiskInfo,
    pub(super) size: MachineSize,
    /// If `None`, the job is to take the warm snapshot.
    pub(super) steps: Option<StepBatch>,
}

/// Consecutive commands, which run in one sandbox.
#[derive(Serialize, Deserialize)]
pub(super) struct StepBatch {
    /// The id of the image that the first command runs on.
    pub(super) top_id: String,
    pub(super) commands: Vec<StepCommand>,
    pub(super) timeout: Duration,
    pub(super) byte_limit: u64,
    pub(super) access: NetworkAccess,
    #[serde(skip)]
    pub(super) is_cancelled: Arc<AtomicBool>,
}

impl BuildJob {
    /// The memory of its VM, in bytes.
    pub fn memory(&self) -> u64 {
        self.size.memory
    }

    /// What its VM may reach: `policy`, with the rules of its steps.
    pub fn policy(&self, policy: Policy) -> Result<Policy> {
        match &self.steps {
            Some(steps) => steps.access.for_steps(policy),
            None => Ok(policy),
        }
    }
}

impl TemplateBuilder {
    /// Does a `job` from [`build_with`](Self::build_with), and leaves its results in the cache.
    /// Its sandbox has `policy` and the rules of its steps. `configure` may give it a network.
    pub fn run_job(
        &self,
        job: &BuildJob,
        policy: &Policy,
        configure: &dyn Fn(SandboxBuilder) -> SandboxBuilder,
    ) -> Result<()> {
        let hypervisor = Hypervisor::open()?;
        let inputs = self.inputs_with(job.root.clone().open()?, job.size)?;
        let progress = &*self.progress;
        let Some(steps) = &job.steps else {
            return match inputs.warm_template(&hypervisor, false, progress) {
                Ok(_) => Ok(()),
                Err(Error::Guest { message, .. }) => {
                    Err(Error::step("warming up", format!("failed: {message}")))
                }
                Err(other) => Err(other),
            };
        };
        hypervisor.check()?;
        progress(progress_step("booting"));
        let authority = CertificateAuthority::generate()
            .map_err(io::Error::other)
            .during("make the proxy's certificate authority")?;
        let mut policy = steps.access.for_steps(policy.clone())?;
        let mut roots = steps.access.sources.roots_pem.clone();
        if policy.inspects() {
            roots.extend(format!("\n{}", authority.certificate_pem()).bytes());
        }
        let template = inputs.build_step_template(&hypervisor, authority)?;
        // Closing an idle connection counts as a denial, and tools keep theirs open while they
        // compile.
        let limits = policy.limits_mut();
        if limits.idle == Limits::default().idle {
            limits.idle = steps.timeout.min(MAX_IDLE);
        }
        let sandbox = configure(template.sandbox()).booting().start()?;
        let _watch = kill_when_set(steps.is_cancelled.clone(), sandbox.kill_handle())?;
        steps.run(&CommandRunner {
            sandbox: &sandbox,
            home: &self.templates()?.home,
            policy: policy.into(),
            sources: &steps.access.sources,
            roots,
            timeout: steps.timeout,
            byte_limit: steps.byte_limit,
            progress,
        })
    }
}

impl StepBatch {
    fn run(&self, runner: &CommandRunner) -> Result<()> {
        let cache = runner.home.cache();
        let progress = runner.progress;
        let mut top_id = self.top_id.clone();
        for command in &self.commands {
            let built_id = Cell::new(None);
            let entry = cache.get_or_build(&command.key(&top_id), progress, |folder| {
                built_id.set(folder.file_name().map(ToOwned::to_owned));
                progress(progress_step(format!(
                    "{}: {}",
                    command.position, command.title
                )));
                debug!(
                    step = command.position,
                    sandbox = runner.sandbox.id(),
                    "running a build step"
                );
                runner.run(command, folder).map_err(|error| match error {
                    Error::Guest { .. } | Error::Invalid { .. } => {
                        command.failure(format!("failed: {error}"))
                    }
                    other => other,
                })
            })?;
            // Another build cached this step first. The next step must run on that result, which
            // this sandbox lacks.
            if built_id.take().is_none_or(|id| id != entry.id()) {
                break;
            }
            top_id = entry.id().into();
        }
        Ok(())
    }
}

/// Watches `flag` until the result is dropped.
fn kill_when_set(flag: Arc<AtomicBool>, sandbox: KillHandle) -> Result<mpsc::Sender<()>> {
    let (guard, dropped) = mpsc::channel();
    let watch = move || {
        while dropped.recv_timeout(CANCEL_CHECK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if flag.load(Relaxed) {
                return sandbox.kill();
            }
        }
    };
    thread::Builder::new()
        .spawn(watch)
        .during("watch the build")?;
    Ok(guard)
}
