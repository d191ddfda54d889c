//! The parts of a build that need KVM. They are plain data, so that another process can do them.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spacelet_error::{During, Error, Result, printable};
use spacelet_image::cache::{Key, Progress};
use spacelet_protocol::Settings;
use spacelet_proxy::{CertificateAuthority, Limits, Policy};
use tracing::debug;

use super::image::LAYER;
use crate::template::{MachineSize, RootDiskInfo, STEP_KIND};
use crate::util::progress_step;
use crate::{Hypervisor, Outcome, Program, Sandbox, SandboxBuilder, Status, TemplateBuilder};

/// These files are on a tmpfs, so they end up in no layer.
const ROOTS_FILE: &str = "/run/spacelet/roots.pem";
const APT_CONFIG: &str = "/run/spacelet/apt.conf";
const NPM_CONFIG: &str = "/run/spacelet/npmrc";
const ROOTS_VARIABLES: [&str; 7] = [
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "SSL_CERT_FILE",
    "npm_config_cafile",
];
/// Turns off the requests that pip and npm make on their own, since a denied one would fail the
/// step.
const NO_SIDE_REQUESTS: [(&str, &str); 4] = [
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("npm_config_audit", "false"),
    ("npm_config_fund", "false"),
    ("npm_config_update_notifier", "false"),
];
/// Part of each command's key. Change it when a result that was accepted no longer would be.
const ACCEPTANCE_RULE: &str = "status 0, nothing denied";
const MAX_LINE_BYTES: usize = 1000;
const MAX_DENIALS_SHOWN: usize = 3;
/// For receiving a step's layer. The step's own timeout may be too short, or overflow an `Instant`.
const LAYER_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_IDLE: Duration = Duration::from_secs(24 * 3600);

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
    pub(super) access: PackageAccess,
}

/// How steps reach their packages. The template keeps none of these settings.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PackageAccess {
    pub(super) rules: Vec<String>,
    pub(super) resolve: Vec<(String, String)>,
    pub(super) env: Vec<(String, String)>,
    pub(super) npmrc: String,
    pub(super) roots_pem: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StepCommand {
    pub(super) title: String,
    /// Such as "step 2 of 5".
    pub(super) position: String,
    pub(super) argv: Vec<String>,
    pub(super) settings: Settings,
    /// Where its packages come from.
    pub(super) sources: String,
}

impl BuildJob {
    /// The memory of its VM, in bytes.
    pub fn memory(&self) -> u64 {
        self.size.memory
    }

    /// What its VM may reach: `policy`, with the rules of its steps.
    pub fn policy(&self, policy: Policy) -> Result<Policy> {
        match &self.steps {
            Some(steps) => steps.access.extend_policy(policy),
            None => Ok(policy),
        }
    }
}

impl StepCommand {
    pub(super) fn key(&self, top_id: &str) -> Key {
        let key = Key::new(STEP_KIND)
            .with(ACCEPTANCE_RULE)
            .with(top_id)
            .with(self.settings.to_file())
            .with(&self.sources);
        self.argv.iter().fold(key, Key::with)
    }

    fn failure(&self, problem: String) -> Error {
        Error::step(&self.title, problem)
    }
}

impl PackageAccess {
    /// `policy`, with these rules too.
    pub(super) fn extend_policy(&self, mut policy: Policy) -> Result<Policy> {
        let invalid = |error| Error::invalid("a rule of the recipe is wrong:", format!("{error}"));
        for rule in &self.rules {
            policy.allow(rule).map_err(invalid)?;
        }
        for (name, address) in &self.resolve {
            policy.resolve(name, address).map_err(invalid)?;
        }
        Ok(policy)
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
        let mut roots = steps.access.roots_pem.clone();
        if policy.inspects() {
            roots.extend(format!("\n{}", authority.certificate_pem()).bytes());
        }
        let template = inputs.build_step_template(&hypervisor, authority)?;
        let mut policy = steps.access.extend_policy(policy.clone())?;
        // Closing an idle connection counts as a denial, and tools keep theirs open while they
        // compile.
        let limits = policy.limits_mut();
        if limits.idle == Limits::default().idle {
            limits.idle = steps.timeout.min(MAX_IDLE);
        }
        let sandbox = configure(template.sandbox())
            .policy(policy)
            .booting()
            .start()?;

        let cache = self.templates()?.home.cache();
        let mut top_id = steps.top_id.clone();
        for command in &steps.commands {
            let built_id = Cell::new(None);
            let entry = cache.get_or_build(&command.key(&top_id), progress, |folder| {
                built_id.set(folder.file_name().map(ToOwned::to_owned));
                progress(progress_step(format!(
                    "{}: {}",
                    command.position, command.title
                )));
                debug!(
                    step = command.position,
                    sandbox = sandbox.id(),
                    "running a build step"
                );
                steps
                    .run(&sandbox, command, &roots, folder, progress)
                    .map_err(|error| match error {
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

impl StepBatch {
    fn run(
        &self,
        sandbox: &Sandbox,
        command: &StepCommand,
        roots: &[u8],
        folder: &Path,
        progress: &dyn Fn(Progress),
    ) -> Result<()> {
        let mut settings = command.settings.clone();
        // The recipe's own variables win.
        let no_side_requests =
            NO_SIDE_REQUESTS.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let defaults = no_side_requests
            .into_iter()
            .chain(self.access.env.iter().cloned());
        settings.env.splice(..0, defaults);
        sandbox.apply_settings(settings)?;
        let (program, args) = command
            .argv
            .split_first()
            .ok_or_else(|| command.failure("is empty".into()))?;
        let mut program = Program::executable(program)
            .args(args)
            .timeout(self.timeout);
        if !roots.is_empty() {
            program = trust_roots(sandbox, roots, program)?;
        }
        if !self.access.npmrc.is_empty() {
            sandbox
                .files()
                .user("0")
                .write(NPM_CONFIG, self.access.npmrc.clone())?;
            program = program.env("npm_config_globalconfig", NPM_CONFIG);
        }
        let last_line = RefCell::default();
        let [mut stdout, mut stderr] = [(); 2].map(|()| LineReporter {
            partial_line: Vec::new(),
            last: &last_line,
            progress,
        });
        let outcome = sandbox.stream(&program, None, &mut stdout, &mut stderr)?;
        stdout.end_line();
        stderr.end_line();
        // A shell hides failures, as in `curl | sh`, and the next build would reuse the result.
        let was_denied = outcome.denied.iter().any(|denial| !denial.unreachable);
        if was_denied || outcome.status != Status::Exited(0) {
            return Err(command.failure(describe_failure(&outcome, &last_line.borrow())));
        }
        let path = folder.join(LAYER);
        let mut layer =
            BufWriter::new(File::create(&path).during(format_args!("create {path:?}"))?);
        sandbox.send_layer(&mut layer, self.byte_limit, LAYER_TIMEOUT)?;
        layer.flush().during(format_args!("write {path:?}"))
    }
}

/// Has `program` trust `roots`, besides those that the image has by now.
fn trust_roots(sandbox: &Sandbox, roots: &[u8], mut program: Program) -> Result<Program> {
    let files = sandbox.files().user("0");
    let image_roots = spacelet_protocol::CA_BUNDLES
        .iter()
        .find_map(|path| files.read(path).ok())
        .unwrap_or_default();
    files.write(ROOTS_FILE, [&image_roots[..], b"\n", roots].concat())?;
    files.write(
        APT_CONFIG,
        format!("Acquire::https::CaInfo \"{ROOTS_FILE}\";\n"),
    )?;
    program = program.env("APT_CONFIG", APT_CONFIG);
    for name in ROOTS_VARIABLES {
        program = program.env(name, ROOTS_FILE);
    }
    Ok(program)
}

fn describe_failure(outcome: &Outcome, last_line: &str) -> String {
    let mut text = match outcome.status {
        Status::Exited(0) => "was denied a connection".into(),
        Status::Exited(code) => format!("ended with status {code}"),
        Status::Signaled(signal) => format!("got signal {signal}"),
        Status::TimedOut => "ran out of time".into(),
        Status::OutOfMemory => "was killed".into(),
    };
    if !last_line.is_empty() {
        text += &format!(", after: {last_line}");
    }
    if outcome.memory_ran_out {
        text += "; the steps' memory ran out";
    }
    if outcome.disk_full {
        text += "; the steps' disk is full";
    }
    let mut denials = Vec::from_iter(&outcome.denied);
    denials.sort_by_key(|denial| denial.unreachable);
    for denial in denials.iter().take(MAX_DENIALS_SHOWN) {
        text += &format!("; {denial}");
    }
    text
}

/// Reports a step's output line by line.
struct LineReporter<'a> {
    partial_line: Vec<u8>,
    last: &'a RefCell<String>,
    progress: &'a dyn Fn(Progress),
}

impl LineReporter<'_> {
    fn end_line(&mut self) {
        let line = printable(
            String::from_utf8_lossy(&self.partial_line)
                .replace('\t', " ")
                .trim_end(),
        );
        self.partial_line.clear();
        if !line.is_empty() {
            self.last.replace(line.clone());
            (self.progress)(Progress::Output { line });
        }
    }
}

impl Write for LineReporter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            match byte {
                b'\n' | b'\r' => self.end_line(),
                _ if self.partial_line.len() < MAX_LINE_BYTES => self.partial_line.push(byte),
                _ => {}
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
