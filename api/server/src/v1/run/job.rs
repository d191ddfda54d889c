//! One program in a sandbox of its own, which ends with the request or is rewound.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt, stream};
use spacelet_vmm::{Error, KillHandle, Program, Sandbox, SandboxBuilder};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::outputs::Outputs;
use super::relay::{OutputRelay, RelayWriter};
use super::request::RunPlan;
use crate::core::{AdmittedVm, Key, RestoreScope, RunSettings, Server, VmClaims, start_failure};
use crate::report::{Report, RunRecord};
use crate::sync::lock;
use crate::v1::events::Line;
use crate::v1::output::OutputStream;
use crate::{Code, Result};

/// Lets the response go out before the VM's teardown competes with it for the CPU.
const TEARDOWN_DELAY: Duration = Duration::from_millis(2);

/// The room for one run's VM.
pub struct Admitted {
    server: Arc<Server>,
    key: Arc<Key>,
    /// The key's, at the time of the request.
    secret_hash: String,
    vm: AdmittedVm,
}

impl Admitted {
    /// Waits in the server's queue if need be.
    pub async fn new(
        server: &Arc<Server>,
        key: &Arc<Key>,
        secret_hash: String,
        plan: &RunPlan,
    ) -> Result<Self> {
        let vm = server
            .sandboxes
            .prepare_vm(
                key,
                plan.template.as_deref(),
                plan.size,
                &plan.policy,
                &plan.mounts,
                RestoreScope::Everything,
            )
            .await?;
        Ok(Self {
            server: server.clone(),
            key: key.clone(),
            secret_hash,
            vm,
        })
    }

    /// Runs the program to its end. Dropping the future ends the sandbox.
    pub async fn report(self, plan: RunPlan) -> Result<Report> {
        let key = self.key.clone();
        let (respond, result) = oneshot::channel();
        let _cancel_on_drop = self.spawn(plan, None, |_, result| _ = respond.send(result));
        tokio::select! {
            report = result => report.map_err(|_| Code::Internal.because("the run's thread failed"))?,
            () = key.until_revoked() => Err(Code::Unauthorized.because("the key is revoked")),
        }
    }

    /// Runs the program, and yields its output and then its result. Dropping the stream ends the sandbox.
    pub fn stream(self, plan: RunPlan) -> impl Stream<Item = Line> + use<> {
        let key = self.key.clone();
        let (relay, mut lines) = OutputRelay::new(plan.timeout);
        let cancel_on_drop = self.spawn(plan, Some(relay), |relay, result| {
            if let Some(relay) = relay {
                relay.finish(result);
            }
        });
        let lines = stream::poll_fn(move |context| {
            let _guard = &cancel_on_drop;
            lines.poll_recv(context)
        });
        lines.take_until(key.until_revoked())
    }

    /// Starts the run's thread. Dropping the result ends the sandbox.
    fn spawn(
        self,
        plan: RunPlan,
        relay: Option<OutputRelay>,
        respond: impl FnOnce(Option<&OutputRelay>, Result<Report>) + Send + 'static,
    ) -> CancelOnDrop {
        let Self {
            server,
            key,
            secret_hash,
            vm,
        } = self;
        key.usage.count_run();
        let language = plan.language;
        let rewinds = plan.rewind && !vm.has_mounts() && server.mounts.common.is_empty();
        if !rewinds {
            server.ready.count_start(&vm.source, Some(language));
        }
        let rewind_settings =
            rewinds.then(|| RunSettings::new(&key, secret_hash, vm.source, plan.policy, language));
        let rewound = rewind_settings
            .as_ref()
            .and_then(|settings| server.rewound.take(settings));
        let mut program = plan.program;
        for (name, value) in vm.env.into_iter().chain(plan.env) {
            program = program.env(name, value);
        }
        let cancellation = Arc::<Mutex<Cancellation>>::default();
        let job = Job {
            program,
            files: plan.files,
            outputs: plan.outputs,
            rewound,
            rewind_settings,
            memory: vm.size.memory,
            cancellation: cancellation.clone(),
            server,
        };
        let builder = vm.builder.language(language).will_rewind(rewinds);
        spawn_blocking(move || {
            let relay = relay.as_ref();
            job.run(builder, vm.claims, relay, |result| respond(relay, result));
        });
        CancelOnDrop(cancellation)
    }
}

/// The part of a run that happens on a blocking thread.
struct Job {
    program: Program,
    files: BTreeMap<String, Vec<u8>>,
    outputs: Option<Outputs>,
    /// A sandbox from an earlier run, to use instead of a new one.
    rewound: Option<Sandbox>,
    /// Set if the sandbox is to be rewound and kept.
    rewind_settings: Option<RunSettings>,
    memory: u64,
    cancellation: Arc<Mutex<Cancellation>>,
    server: Arc<Server>,
}

/// Shared by the request and the run's thread.
#[derive(Default)]
struct Cancellation {
    /// Set while the program runs.
    kill_handle: Option<KillHandle>,
    is_cancelled: bool,
}

struct CancelOnDrop(Arc<Mutex<Cancellation>>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let mut cancellation = lock(&self.0);
        cancellation.is_cancelled = true;
        if let Some(kill_handle) = cancellation.kill_handle.take() {
            spawn_blocking(move || kill_handle.kill());
        }
    }
}

impl Job {
    fn run(
        mut self,
        builder: SandboxBuilder,
        claims: VmClaims,
        relay: Option<&OutputRelay>,
        respond: impl FnOnce(Result<Report>),
    ) {
        let requested = Instant::now();
        let rewound = self.rewound.take().filter(|sandbox| !sandbox.has_ended());
        let is_rewound = rewound.is_some();
        let sandbox = match rewound.map_or_else(|| builder.start(), Ok) {
            Ok(sandbox) => sandbox,
            Err(error) => return respond(Err(start_failure(error))),
        };
        {
            let mut cancellation = lock(&self.cancellation);
            if cancellation.is_cancelled {
                return;
            }
            cancellation.kill_handle = Some(sandbox.kill_handle());
        }
        let mut record = RunRecord::default();
        let ran = self.execute(&sandbox, relay, &mut record);
        let was_killed = lock(&self.cancellation).kill_handle.take().is_none();
        let can_rewind = ran.is_ok() && !was_killed;
        let result = match ran {
            Ok(()) => {
                let first_result = *record.first_result.insert(requested.elapsed());
                if is_rewound {
                    self.server.metrics.rewound_runs.inc();
                } else if let Ok(timings) = sandbox.timings() {
                    record.timings = Some(timings);
                    self.server.metrics.observe_run(timings, first_result);
                }
                Ok(record.report(self.server.clock, None))
            }
            // The program's output is kept even if its files can't be brought back.
            Err(error) if record.outcome.is_some() || matches!(error, Error::Stopped { .. }) => {
                Ok(record.report(self.server.clock, Some(error.into())))
            }
            Err(error) => Err(error.into()),
        };
        let finish = || {
            // Before the response, so that the client's next request is admitted.
            drop(claims);
            respond(result);
        };
        if let Some(settings) = self.rewind_settings.filter(|_| can_rewind) {
            // The VM counts against the limits until it is kept, and the next request finds it.
            let rewound = &self.server.rewound;
            rewound.rewind_and_keep(sandbox, settings, self.memory);
            finish();
        } else {
            finish();
            thread::sleep(TEARDOWN_DELAY);
        }
    }

    fn execute(
        &self,
        sandbox: &Sandbox,
        relay: Option<&OutputRelay>,
        record: &mut RunRecord,
    ) -> Result<(), Error> {
        for (path, contents) in &self.files {
            sandbox.write_file(path, &contents[..])?;
        }
        if self.outputs.is_some() {
            sandbox.mark_files()?;
        }
        record.outcome = Some(match relay {
            Some(relay) => sandbox.stream(
                &self.program,
                None,
                &mut RelayWriter(relay, OutputStream::Stdout),
                &mut RelayWriter(relay, OutputStream::Stderr),
            )?,
            None => sandbox.stream(&self.program, None, &mut record.stdout, &mut record.stderr)?,
        });
        if let Some(outputs) = &self.outputs {
            outputs.collect(sandbox, self.server.run_timeout, &mut record.files)?;
        }
        Ok(())
    }
}
