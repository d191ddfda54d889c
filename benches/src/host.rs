//! The details of the machine, which go with every figure.

use std::collections::BTreeMap;

use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use spacelet_vmm::host;

use crate::bench::Setup;
use crate::error::{During, Error, Result};

/// Describes this host and the setup. It fails if the Firecracker binary is some other program.
pub fn describe(setup: &Setup) -> Result<BTreeMap<String, Value>, Error> {
    let build = if cfg!(debug_assertions) {
        "debug"
    } else {
        "release"
    };
    let host = host::describe();
    let kernel = setup.kernel.as_deref().map(Path::to_string_lossy);
    let firecracker = setup
        .firecracker
        .as_deref()
        .map(firecracker_version)
        .transpose()?;
    let details = [
        ("spacelet", json!(env!("CARGO_PKG_VERSION"))),
        ("build", json!(build)),
        ("firecracker", json!(firecracker)),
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

fn firecracker_version(binary: &Path) -> Result<String> {
    let output = Command::new(binary)
        .arg("--version")
        .stdin(Stdio::null())
        .output()
        .during(format_args!("run {binary:?}"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.lines()
        .find_map(|line| line.strip_prefix("Firecracker v"))
        .map(str::to_owned)
        .ok_or_else(|| {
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
