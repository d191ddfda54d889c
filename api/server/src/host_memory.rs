//! How much memory this process and its children may use.

use std::fs;
use std::path::Path;

/// The machine's memory in bytes, or the limit of this process's container or service if that is lower.
pub fn usable() -> u64 {
    let system = rustix::system::sysinfo();
    let installed = system.totalram * u64::from(system.mem_unit);
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(&memberships, Path::new("/sys/fs/cgroup"))
        .map_or(installed, |limit| limit.min(installed))
}

/// The lowest memory limit of the cgroups in `memberships` and of their ancestors.
fn cgroup_limit(memberships: &str, mount: &Path) -> Option<u64> {
    let limits = memberships.lines().filter_map(|line| {
        let (_, line) = line.split_once(':')?;
        let (controllers, cgroup) = line.split_once(":/")?;
        let (hierarchy, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        // A container may have only its own cgroup mounted, so that just the last ancestor exists.
        Path::new(cgroup)
            .ancestors()
            .filter_map(|ancestor| fs::read_to_string(hierarchy.join(ancestor).join(file)).ok())
            .filter_map(|limit| limit.trim().parse().ok())
            .min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit(memberships: &str, files: &[(&str, &str)]) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        cgroup_limit(memberships, mount.path())
    }

    #[test]
    fn the_lowest_limit_above_a_service_applies() {
        let files = [
            ("system.slice/memory.max", "8192\n"),
            ("system.slice/a.service/memory.max", "4096\n"),
            ("system.slice/a.service/supervisor/memory.max", "max\n"),
            ("system.slice/b.service/memory.max", "1024\n"),
        ];
        let memberships = "0::/system.slice/a.service/supervisor\n";
        assert_eq!(limit(memberships, &files), Some(4096));
    }

    #[test]
    fn a_containers_limit_applies_with_either_version_of_cgroups() {
        assert_eq!(limit("0::/\n", &[("memory.max", "4096\n")]), Some(4096));
        let memberships = "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n";
        let files = [("memory/memory.limit_in_bytes", "2048\n")];
        assert_eq!(limit(memberships, &files), Some(2048));
    }

    #[test]
    fn a_host_may_set_no_limit() {
        assert_eq!(limit("0::/a\n", &[("a/memory.max", "max\n")]), None);
        assert_eq!(limit("", &[]), None);
    }
}
