//! The details of this machine that a bug report needs. None of them names the machine or its user.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};

/// Ubuntu's setting. At 1, a user namespace gives no capabilities without an AppArmor profile.
pub const APPARMOR_RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
const KVM_MODULES: [&str; 3] = ["kvm", "kvm_amd", "kvm_intel"];
const SETTINGS: [&str; 5] = [
    APPARMOR_RESTRICTION,
    "/proc/sys/user/max_user_namespaces",
    "/sys/devices/system/clocksource/clocksource0/current_clocksource",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/sys/kernel/security/lsm",
];

/// What can't be read is null, or left out.
pub fn describe() -> Value {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let system = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let settings = SETTINGS.map(|path| (path, read_line(path)));
    json!({
        "linux": rustix::system::uname().release().to_string_lossy(),
        "system": field(&system, '=', "PRETTY_NAME").map(|name| name.trim_matches('"')),
        "cpu": field(&cpu, ':', "model name"),
        "microcode": field(&cpu, ':', "microcode"),
        "cpu_flags": field(&cpu, ':', "flags"),
        "cores": std::thread::available_parallelism().map(usize::from).ok(),
        "memory": field(&memory, ':', "MemTotal"),
        "kvm_parameters": kvm_parameters(),
        "settings": BTreeMap::from(settings),
    })
}

fn field<'a>(text: &'a str, separator: char, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(separator));
    let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
    Some(value.trim())
}

pub fn read_line(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

fn kvm_parameters() -> BTreeMap<String, Option<String>> {
    let mut parameters = BTreeMap::new();
    for module in KVM_MODULES {
        let listing = fs::read_dir(format!("/sys/module/{module}/parameters"));
        for entry in listing.into_iter().flatten().flatten() {
            let name = format!("{module}.{}", entry.file_name().display());
            parameters.insert(name, read_line(entry.path()));
        }
    }
    parameters
}
