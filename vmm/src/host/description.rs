//! Reads the details of this machine.

use std::path::Path;
use std::{fs, thread};

/// The details of this machine, for a bug report or a benchmark. None of them names the machine
/// or its user. What can't be read is `None`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The kernel's release, such as `6.12.0-1-amd64`.
    pub linux: String,
    /// The distribution's name and version.
    pub system: Option<String>,
    /// The CPU's model.
    pub cpu: Option<String>,
    /// The revision of the CPU's microcode.
    pub microcode: Option<String>,
    /// The CPU's feature flags, with spaces between them.
    pub cpu_flags: Option<String>,
    /// How many CPUs this process may use.
    pub cores: Option<usize>,
    /// The size of its memory in KiB.
    pub memory_kib: Option<u64>,
}

/// Describes this machine.
pub fn describe() -> Description {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    Description {
        linux: rustix::system::uname().release().to_string_lossy().into(),
        system: field(&release, '=', "PRETTY_NAME").map(|name| name.trim_matches('"').into()),
        cpu: field(&cpu, ':', "model name"),
        microcode: field(&cpu, ':', "microcode"),
        cpu_flags: field(&cpu, ':', "flags"),
        cores: thread::available_parallelism().map(usize::from).ok(),
        memory_kib: meminfo_kib("MemTotal"),
    }
}

/// The amount that `/proc/meminfo` gives for `name`, such as `MemAvailable`.
pub fn meminfo_kib(name: &str) -> Option<u64> {
    proc_field("/proc/meminfo", name)?
        .strip_suffix(" kB")?
        .parse()
        .ok()
}

/// The first value for `name` in a file of `name: value` lines, such as `/proc/self/status`.
pub fn proc_field(path: impl AsRef<Path>, name: &str) -> Option<String> {
    field(&fs::read_to_string(path).ok()?, ':', name)
}

fn field(text: &str, separator: char, name: &str) -> Option<String> {
    let (_, value) = text
        .lines()
        .filter_map(|line| line.split_once(separator))
        .find(|(key, _)| key.trim() == name)?;
    Some(value.trim().into())
}
