//! The details of the machine, which go with every figure.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use spacelet_vmm::host;

use crate::bench::Setup;
use crate::error::{During, Error, Result};

/// Describes this host and the setup. It fails if the peer is no Firecracker.
pub fn describe(setup: &Setup) -> Result<BTreeMap<String, Value>, Error> {
    let build = match cfg!(debug_assertions) {
        true => "debug",
        false => "release",
    };
    let host = host::describe();
    let kernel = setup.kernel.as_deref().map(Path::to_string_lossy);
    let peer = setup.firecracker.as_deref().map(peer_version).transpose()?;
    let details = [
        ("spacelet", json!(env!("CARGO_PKG_VERSION"))),
        ("build", json!(build)),
        ("firecracker", json!(peer)),
        ("cpu", json!(host.cpu)),
        ("cores", json!(host.cores.unwrap_or(0))),
        ("memory_mib", json!(memory_kib("MemTotal")? >> 10)),
        ("kernel", json!(host.linux)),
        ("guest_cpus", json!(setup.cpus)),
        ("guest_memory_mib", json!(setup.memory >> 20)),
        ("guest_kernel", json!(kernel)),
    ];
    Ok(details.map(|(name, value)| (name.into(), value)).into())
}

fn peer_version(binary: &Path) -> Result<String> {
    let mut command = Command::new(binary);
    let output = command.arg("--version").stdin(Stdio::null()).output();
    let output = output.during(format_args!("run {binary:?}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let version = (text.lines()).find_map(|line| line.strip_prefix("Firecracker v"));
    version.map(str::to_owned).ok_or_else(|| {
        Error::Firecracker(format!(
            "is not {binary:?}, whose --version doesn't name it"
        ))
    })
}

/// A line of `/proc/meminfo`.
pub(crate) fn memory_kib(name: &str) -> Result<u64> {
    host::meminfo_kib(name)
        .ok_or(ErrorKind::NotFound)
        .during(format_args!("read {name} in /proc/meminfo"))
}

pub(crate) fn descendants(ancestor: u32) -> Vec<u32> {
    let parent_of = |entry: fs::DirEntry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        let parent = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?;
        Some((pid, parent.parse().ok()?))
    };
    let all: Vec<(u32, u32)> = listing("/proc").filter_map(parent_of).collect();
    let (mut found, mut next) = (vec![ancestor], 0);
    while let Some(&parent) = found.get(next) {
        found.extend(all.iter().filter(|it| it.1 == parent).map(|it| it.0));
        next += 1;
    }
    found.split_off(1)
}

pub(crate) fn listing(folder: impl AsRef<Path>) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}
