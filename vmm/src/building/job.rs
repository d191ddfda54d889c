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

use super::stack::LAYER;
use crate::template::{Place, STEP_KIND, Shape};
use crate::util::progress_step;
use crate::{Hypervisor, Outcome, Program, Sandbox, SandboxBuilder, Status, TemplateBuilder};

/// In memory, so that they are in no layer.
const ROOTS: &str = "/run/spacelet/roots.pem";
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
/// Turns off the requests that pip and npm make on their own, since a denied one would fail the step.
const NO_SIDE_REQUESTS: [(&str, &str); 4] = [
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("npm_config_audit", "false"),
    ("npm_config_fund", "false"),
    ("npm_config_update_notifier", "false"),
];
/// Part of each command's key. Change it when a result that was accepted no longer would be.
const ACCEPTANCE_RULE: &str = "status 0, nothing denied";
const LONGEST_LINE: usize = 1000;
const DENIALS_NAMED: usize = 3;
/// A step's timeout may be short, or too long to add to a time.
const LAYER_PATIENCE: Duration = Duration::from_secs(3600);
const MAX_IDLE: Duration = Duration::from_secs(24 * 3600);

/// A part of a template's build that needs KVM, from [`TemplateBuilder::build_with`]. It can be
/// serialized for another process of the same release, and may hold passwords.
#[derive(Serialize, Deserialize)]
pub struct BuildJob {
    pub(super) root: Place,
    pub(super) machine: Shape,
    /// Without any, the job is to take the warm snapshot.
    pub(super) steps: Option<Steps>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Steps {
    /// What the first one builds on.
    pub(super) tip: String,
    pub(super) commands: Vec<Command>,
    pub(super) timeout: Duration,
    pub(super) byte_limit: u64,
    pub(super) access: Access,
}

/// How steps reach their packages. None of it is kept.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Access {
    pub(super) rules: Vec<String>,
    pub(super) resolve: Vec<(String, String)>,
    pub(super) env: Vec<(String, String)>,
    pub(super) npmrc: String,
    pub(super) roots_pem: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Command {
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
        self.machine.memory
    }

    /// What its VM may reach: `policy`, with the rules of its steps.
    pub fn policy(&self, policy: Policy) -> Result<Policy> {
        match &self.steps {
            Some(steps) => steps.access.widen(policy),
            None => Ok(policy),
        }
    }
}

impl Command {
    pub(super) fn key(&self, tip: &str) -> Key {
        let key = Key::new(STEP_KIND).with(ACCEPTANCE_RULE).with(tip);
        let key = key.with(self.settings.to_file());
        self.argv.iter().fold(key.with(&self.sources), Key::with)
    }
}

impl Access {
    /// `policy`, with these rules too.
    pub(super) fn widen(&self, mut policy: Policy) -> Result<Policy> {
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
    /// Its sandbox has `policy` and the rules of its steps. `equip` may give it a network.
    pub fn run_job(
        &self,
        job: &BuildJob,
        policy: &Policy,
        equip: &dyn Fn(SandboxBuilder) -> SandboxBuilder,
    ) -> Result<()> {
        let hypervisor = Hypervisor::open()?;
        let parts = self.parts_on(job.root.clone().open()?, job.machine)?;
        let progress = &*self.progress;
        let Some(steps) = &job.steps else {
            return (parts
                .warm(&hypervisor, false, progress, &self.training_failure)
                .map(drop))
            .map_err(|error| match error {
                Error::Guest { message, .. } => {
                    Error::step("warming up", format!("failed: {message}"))
                }
                other => other,
            });
        };
        hypervisor.check()?;
        progress(progress_step("booting"));
        let authority = CertificateAuthority::generate().map_err(io::Error::other);
        let authority = authority.during("make the proxy's certificate authority")?;
        let mut roots = steps.access.roots_pem.clone();
        if policy.inspects() {
            roots.extend(format!("\n{}", authority.certificate_pem()).bytes());
        }
        let template = parts.building(&hypervisor, authority)?;
        let mut policy = steps.access.widen(policy.clone())?;
        // Closing an idle connection counts as a denial, and tools keep theirs open while they compile.
        let limits = policy.limits_mut();
        if limits.idle == Limits::default().idle {
            limits.idle = steps.timeout.min(MAX_IDLE);
        }
        let settings = equip(template.sandbox()).policy(policy);
        let sandbox = settings.booting().start()?;

        let (cache, mut tip) = (self.templates()?.home.cache(), steps.tip.clone());
        for command in &steps.commands {
            let is_ours = Cell::new(None);
            let entry = cache.get_or_build(&command.key(&tip), progress, |folder| {
                is_ours.set(folder.file_name().map(ToOwned::to_owned));
                progress(progress_step(format!(
                    "{}: {}",
                    command.position, command.title
                )));
                (steps.run(&sandbox, command, &roots, folder, progress)).map_err(
                    |error| match error {
                        Error::Guest { .. } | Error::Invalid { .. } => {
                            command.failure(format!("failed: {error}"))
                        }
                        other => other,
                    },
                )
            })?;
            // Another build got there first, and the next step must see its result rather than ours.
            if is_ours.take().is_none_or(|id| id != entry.id()) {
                break;
            }
            tip = entry.id().into();
        }
        Ok(())
    }
}

impl Steps {
    fn run(
        &self,
        sandbox: &Sandbox,
        command: &Command,
        roots: &[u8],
        folder: &Path,
        progress: &dyn Fn(Progress),
    ) -> Result<()> {
        let mut settings = command.settings.clone();
        // The recipe's own variables win.
        let quiet = NO_SIDE_REQUESTS.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let defaults = quiet.into_iter().chain(self.access.env.iter().cloned());
        settings.env.splice(..0, defaults);
        sandbox.adopt(settings)?;
        let (program, args) =
            (command.argv.split_first()).ok_or_else(|| command.failure("is empty".into()))?;
        let mut program = Program::executable(program)
            .args(args)
            .timeout(self.timeout);
        if !roots.is_empty() {
            program = trust(sandbox, roots, program)?;
        }
        if !self.access.npmrc.is_empty() {
            (sandbox.files().user("0")).write(NPM_CONFIG, self.access.npmrc.clone())?;
            program = program.env("npm_config_globalconfig", NPM_CONFIG);
        }
        let last_line = RefCell::default();
        let [mut stdout, mut stderr] = [(); 2].map(|()| Lines {
            unfinished: Vec::new(),
            last: &last_line,
            progress,
        });
        let outcome = sandbox.stream(&program, None, &mut stdout, &mut stderr)?;
        stdout.end_line();
        stderr.end_line();
        // A shell hides failures, as in `curl | sh`, and the next build would reuse the result.
        let was_denied = outcome.denied.iter().any(|denial| !denial.unreachable);
        if was_denied || outcome.status != Status::Exited(0) {
            return Err(command.failure(describe(&outcome, &last_line.borrow())));
        }
        let path = folder.join(LAYER);
        let mut layer =
            BufWriter::new(File::create(&path).during(format_args!("create {path:?}"))?);
        sandbox.send_layer(&mut layer, self.byte_limit, LAYER_PATIENCE)?;
        layer.flush().during(format_args!("write {path:?}"))
    }
}

impl Command {
    fn failure(&self, problem: String) -> Error {
        let step = self.title.clone();
        Error::step(step, problem)
    }
}

/// Has `program` trust `roots`, besides those that the image has by now.
fn trust(sandbox: &Sandbox, roots: &[u8], program: Program) -> Result<Program> {
    let files = sandbox.files().user("0");
    let mut bundles = spacelet_protocol::BUNDLES.iter();
    let images = bundles
        .find_map(|path| files.read(path).ok())
        .unwrap_or_default();
    files.write(ROOTS, [&images[..], b"\n", roots].concat())?;
    files.write(APT_CONFIG, format!("Acquire::https::CaInfo \"{ROOTS}\";\n"))?;
    let variables = ROOTS_VARIABLES.into_iter();
    Ok(
        variables.fold(program.env("APT_CONFIG", APT_CONFIG), |it, name| {
            it.env(name, ROOTS)
        }),
    )
}

fn describe(outcome: &Outcome, last_line: &str) -> String {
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
    for denial in denials.iter().take(DENIALS_NAMED) {
        text += &format!("; {denial}");
    }
    text
}

/// Reports a step's output line by line.
struct Lines<'a> {
    unfinished: Vec<u8>,
    last: &'a RefCell<String>,
    progress: &'a dyn Fn(Progress),
}

impl Lines<'_> {
    fn end_line(&mut self) {
        let line = printable(
            String::from_utf8_lossy(&self.unfinished)
                .replace('\t', " ")
                .trim_end(),
        );
        self.unfinished.clear();
        if !line.is_empty() {
            self.last.replace(line.clone());
            (self.progress)(Progress::Output { line });
        }
    }
}

impl Write for Lines<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            match byte {
                b'\n' | b'\r' => self.end_line(),
                _ if self.unfinished.len() < LONGEST_LINE => self.unfinished.push(byte),
                _ => {}
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
