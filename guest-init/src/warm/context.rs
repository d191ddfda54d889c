//! The warm context: a Python context that is started before the snapshot, with IPython and the
//! template's modules loaded. It is a [runner](super::runner) whose job is a context's script.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{fs, io};

use spacelet_protocol::Language;

use super::context_folder::{ContextFolder, script};
use super::runner::Runner;
use crate::cgroup::Cgroups;
use crate::cgroup::memory_limit::MIB;
use crate::error::{Context, Result};
use crate::process::program::interpreter;
use crate::user::profile;

/// The first is the main script.
const FILES: [(&str, &str); 4] = [
    script!("spacelet_warm_context.py"),
    script!("spacelet_hidden.py"),
    script!("spacelet_import_log.py"),
    script!("spacelet_preload.py"),
];
/// Roughly what IPython adds to a Python's memory.
const IPYTHON_BYTES: u64 = 40 * MIB;
/// The warm context takes at most this share of the memory for programs.
const MEMORY_DIVISOR: u64 = 3;
/// The highest adjustment of a process's OOM score.
const KILL_FIRST: &str = "1000";

pub struct WarmContext {
    pub runner: Runner,
    pub folder: ContextFolder,
    /// Until this is dropped, the process gives way to a program that needs its memory.
    _pidfds: Arc<Vec<OwnedFd>>,
}

/// A runner that no program can use any more. Its teardown would delay a context's first cell, so
/// it lives until it is dropped or a program needs its memory.
pub struct RetiredRunner {
    pub runner: Runner,
    _pidfds: Arc<Vec<OwnedFd>>,
}

impl RetiredRunner {
    /// After a failure the runner is killed at once.
    pub fn new(runner: Runner, cgroups: &Cgroups) -> io::Result<Self> {
        for pid in runner.pids() {
            fs::write(format!("/proc/{pid}/oom_score_adj"), KILL_FIRST)?;
        }
        Ok(Self {
            _pidfds: runner.make_expendable(cgroups)?,
            runner,
        })
    }
}

impl WarmContext {
    /// Whether there is room for it beside `python`, whose modules it imports too.
    pub fn fits(python: &Runner, memory_limit: u64) -> bool {
        heap_bytes(python).is_some_and(|heap| heap + IPYTHON_BYTES <= memory_limit / MEMORY_DIVISOR)
    }

    pub fn start(cgroups: &Cgroups) -> Result<Self> {
        let profile = profile::current();
        let owner = profile.account.credentials.uid;
        let folder = ContextFolder::create("warm", Language::Python, owner)?;
        FILES
            .iter()
            .try_for_each(|(name, source)| folder.write(name, source.as_bytes()))
            .context("prepare the warm context")?;
        let mut command = interpreter(Language::Python)?;
        command.arg(format!("{}/{}", folder.path, FILES[0].0));
        let imports = &profile.settings.python_imports;
        let runner = Runner::spawn(cgroups, Language::Python, command, imports)?;
        let pidfds = runner
            .make_expendable(cgroups)
            .context("prepare the warm context")?;
        Ok(Self {
            runner,
            folder,
            _pidfds: pidfds,
        })
    }
}

fn heap_bytes(runner: &Runner) -> Option<u64> {
    let pid = runner.process.tree.pid();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))?;
    let kibibytes: u64 = field.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes << 10)
}
