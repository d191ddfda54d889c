//! Runs one command of a build in its sandbox.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spacelet_error::{During, Error, Result};
use spacelet_image::cache::{Key, Progress};
use spacelet_image::recipe::PackageSources;
use spacelet_protocol::control::{Request, StepMount};
use spacelet_protocol::{STEP_ROOTS_FILE, Settings};
use spacelet_proxy::Policy;

use super::image::LAYER;
use super::mount_cache;
use super::output::{LineReporter, describe_failure};
use crate::home::Home;
use crate::template::STEP_KIND;
use crate::{Outcome, Program, Sandbox, Status};

/// These files are on a tmpfs, so they end up in no layer.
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
/// For receiving a step's layer. The step's own timeout may be too short, or overflow an `Instant`.
const LAYER_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Serialize, Deserialize)]
pub(super) struct StepCommand {
    pub(super) title: String,
    /// Such as "step 2 of 5".
    pub(super) position: String,
    pub(super) argv: Vec<String>,
    pub(super) settings: Settings,
    /// All else that its result depends on: the cache's scope, the indexes and the mounts.
    pub(super) inputs: Vec<String>,
    pub(super) mounts: Vec<StepMount>,
    /// Its cache mounts, by their position among the step's mounts.
    pub(super) caches: BTreeMap<usize, CacheMount>,
    /// Variables that are no part of its key.
    pub(super) secret_env: Vec<(String, Vec<u8>)>,
    pub(super) is_offline: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct CacheMount {
    /// The name of its staged folder.
    pub(super) name: String,
    pub(super) is_read_only: bool,
}

impl StepCommand {
    pub(super) fn key(&self, top_id: &str) -> Key {
        let key = Key::new(STEP_KIND)
            .with(ACCEPTANCE_RULE)
            .with(top_id)
            .with(self.settings.to_file())
            .with([u8::from(self.is_offline)])
            .with(self.inputs.len().to_le_bytes());
        self.inputs.iter().chain(&self.argv).fold(key, Key::with)
    }

    pub(super) fn failure(&self, problem: String) -> Error {
        Error::step(&self.title, problem)
    }
}

/// What the commands in one sandbox have in common.
pub(super) struct CommandRunner<'a> {
    pub(super) sandbox: &'a Sandbox,
    pub(super) home: &'a Home,
    pub(super) policy: Arc<Policy>,
    pub(super) sources: &'a PackageSources,
    /// The certificates to trust besides the image's.
    pub(super) roots: Vec<u8>,
    pub(super) timeout: Duration,
    pub(super) byte_limit: u64,
    pub(super) progress: &'a dyn Fn(Progress),
}

impl CommandRunner<'_> {
    /// Leaves the command's layer in `folder`.
    pub(super) fn run(&self, command: &StepCommand, folder: &Path) -> Result<()> {
        let sandbox = self.sandbox;
        sandbox.set_policy(if command.is_offline {
            Arc::default()
        } else {
            self.policy.clone()
        });
        let program = self.prepare(command)?;
        sandbox.set_step_mounts(command.mounts.clone())?;
        let (outcome, last_line) = self.stream(&program)?;
        let reached = sandbox.take_reached();
        if !reached.is_empty() {
            let line = format!("reached {}", reached.join(", "));
            (self.progress)(Progress::Output { line });
        }
        // A shell hides failures, as in `curl | sh`, and the next build would reuse the result.
        let was_denied =
            !command.is_offline && outcome.denied.iter().any(|denial| !denial.unreachable);
        if was_denied || outcome.status != Status::Exited(0) {
            return Err(command.failure(describe_failure(&outcome, &last_line)));
        }
        sandbox.set_step_mounts(Vec::new())?;
        for cache in command.caches.values().filter(|cache| !cache.is_read_only) {
            let name = &cache.name;
            let changes = tempfile::tempfile_in(folder).during("store a step's cache folder")?;
            self.receive(&Request::SendStagedChanges(name.clone()), &changes)?;
            mount_cache::update(&self.home.cache(), name, changes)?;
        }
        let layer = File::create(folder.join(LAYER)).during("store a step's changes")?;
        self.receive(&Request::SendLayer, &layer)
    }

    fn prepare(&self, command: &StepCommand) -> Result<Program> {
        let sandbox = self.sandbox;
        let mut settings = command.settings.clone();
        // The recipe's own variables win.
        let no_side_requests =
            NO_SIDE_REQUESTS.map(|(name, value)| (name.to_owned(), value.to_owned()));
        let defaults = no_side_requests
            .into_iter()
            .chain(self.sources.env.iter().cloned());
        settings.env.splice(..0, defaults);
        sandbox.apply_settings(settings)?;
        let (program, args) = command
            .argv
            .split_first()
            .ok_or_else(|| command.failure("is empty".into()))?;
        let mut program = Program::executable(program)
            .args(args)
            .timeout(self.timeout);
        if !self.roots.is_empty() {
            program = trust_roots(sandbox, &self.roots, program)?;
        }
        if !self.sources.npmrc.is_empty() {
            sandbox
                .files()
                .user("0")
                .write(NPM_CONFIG, self.sources.npmrc.clone())?;
            program = program.env("npm_config_globalconfig", NPM_CONFIG);
        }
        for (name, value) in &command.secret_env {
            program = program.env(name, OsStr::from_bytes(value));
        }
        Ok(program)
    }

    /// Also returns the last line of the output.
    fn stream(&self, program: &Program) -> Result<(Outcome, String)> {
        let last_line = RefCell::default();
        let [mut stdout, mut stderr] =
            [(); 2].map(|()| LineReporter::new(&last_line, self.progress));
        let outcome = self
            .sandbox
            .stream(program, None, &mut stdout, &mut stderr)?;
        stdout.end_line();
        stderr.end_line();
        Ok((outcome, last_line.take()))
    }

    fn receive(&self, request: &Request, tar: &File) -> Result<()> {
        let mut out = BufWriter::new(tar);
        self.sandbox
            .send_layer(request, &mut out, self.byte_limit, LAYER_TIMEOUT)?;
        out.flush().during("store a step's changes")
    }
}

/// Has `program` trust `roots`, besides those that the image has by now.
fn trust_roots(sandbox: &Sandbox, roots: &[u8], mut program: Program) -> Result<Program> {
    let files = sandbox.files().user("0");
    let image_roots = spacelet_protocol::CA_BUNDLES
        .iter()
        .find_map(|path| files.read(path).ok())
        .unwrap_or_default();
    files.write(STEP_ROOTS_FILE, [&image_roots[..], b"\n", roots].concat())?;
    files.write(
        APT_CONFIG,
        format!("Acquire::https::CaInfo \"{STEP_ROOTS_FILE}\";\n"),
    )?;
    program = program.env("APT_CONFIG", APT_CONFIG);
    for name in ROOTS_VARIABLES {
        program = program.env(name, STEP_ROOTS_FILE);
    }
    Ok(program)
}
