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
    let host = spacelet_vmm::host::describe();
    json!({
        "linux": host.linux,
        "system": host.system,
        "cpu": host.cpu,
        "microcode": host.microcode,
        "cpu_flags": host.cpu_flags,
        "cores": host.cores,
        "memory": host.memory_kib.map(|kib| format!("{kib} kB")),
        "kvm_parameters": kvm_parameters(),
        "settings": BTreeMap::from(SETTINGS.map(|path| (path, read_line(path)))),
    })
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
