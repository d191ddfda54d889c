//! Reads the interpreters and their libraries into the page cache, one after another.
//!
//! Their code then lies together in the guest's memory, apart from all that is written, so the host
//! can map it in huge pages. And no program waits for the disk to reach a part of it.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Instant;

use spacelet_protocol::Language;

use super::memory_layout;
use super::runner::START_TIMEOUT;
use crate::cgroup::Cgroups;
use crate::poll::{readable, wait_until};
use crate::process::program::interpreter;
use crate::process::spawn::{SpawnOptions, spawn};

/// Tens of megabytes of tables, of which a program reads a few pages.
const SKIPPED_LIBRARY: &str = "libicudata";

/// Runs the commonest tools, which also reads their libraries, and reads the others.
const READ_TOOLS: &str = "ls / | grep . | sed 1d | sort | awk 1 | cat
for tool in basename chmod cp cut date diff dirname env expr find head jq mkdir mktemp mv paste \
    rev rm seq sh sha256sum sleep stat tail tee touch tr uname uniq wc whoami xargs
do command -v $tool; done | xargs cat >/dev/null";

/// Commands that leave their files in the page cache. Python's also makes the folder that pip
/// installs into, since an interpreter only searches that folder if it exists at start-up.
const COMMON_COMMANDS: [(Language, &[&str]); 2] = [
    (Language::Bash, &["-c", READ_TOOLS]),
    (
        Language::Python,
        &[
            "-IBc",
            "import collections, csv, datetime, json, math, os, pathlib, random, re, site, \
             subprocess, traceback, typing; os.makedirs(site.getusersitepackages())",
        ],
    ),
];

pub fn run_common_commands(cgroups: &Cgroups) {
    for (language, arguments) in COMMON_COMMANDS {
        if let Ok(mut command) = interpreter(language) {
            command.args(arguments);
            if let Ok(process) = spawn(cgroups, command, SpawnOptions::default()) {
                wait_until(readable(&process.pidfd), Instant::now() + START_TIMEOUT);
            }
        }
    }
}

/// Reads at most `budget` bytes, leaving out the files that don't fit.
pub fn read_interpreters(mut budget: u64) {
    let languages = [Language::Python, Language::JavaScript, Language::Bash];
    let files = Vec::from_iter(
        languages
            .into_iter()
            .filter_map(program_and_libraries)
            .flatten(),
    );
    memory_layout::start_new_region();
    for path in files {
        let size = path.metadata().map_or(u64::MAX, |file| file.len());
        if let Some(left) = budget.checked_sub(size)
            && let Ok(mut file) = File::open(path)
        {
            budget = left;
            let _ = io::copy(&mut file, &mut io::sink());
        }
    }
    memory_layout::start_new_region();
}

fn program_and_libraries(language: Language) -> Option<Vec<PathBuf>> {
    let mut command = interpreter(language).ok()?;
    // With the variable, glibc lists the libraries and runs nothing. The flag is for other libcs.
    command.env("LD_TRACE_LOADED_OBJECTS", "1").arg("--version");
    let listing = command.stderr(Stdio::null()).output().ok()?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let libraries = listing
        .split_whitespace()
        .filter(|word| word.starts_with('/') && !word.contains(SKIPPED_LIBRARY));
    let program = PathBuf::from(command.get_program());
    Some(Vec::from_iter(
        [program].into_iter().chain(libraries.map(PathBuf::from)),
    ))
}
