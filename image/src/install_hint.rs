//! Tells the user what to install, with the package names of the host's distribution.

use std::fs;

/// Debian's name, what we need from it, and its names for dnf, pacman, apk and zypper. An empty
/// name means that the main repositories are not known to have it.
#[rustfmt::skip]
const PACKAGES: [(&str, &str, [&str; 4]); 21] = [
    ("bash", "bash", ["bash"; 4]),
    ("bc", "bc", ["bc"; 4]),
    ("binutils", "strip", ["binutils"; 4]),
    ("bison", "bison", ["bison"; 4]),
    ("curl", "curl", ["curl"; 4]),
    ("debian-archive-keyring", "debian-archive-keyring.gpg", [""; 4]),
    ("e2fsprogs", "mke2fs", ["e2fsprogs"; 4]),
    ("flex", "flex", ["flex"; 4]),
    ("gcc", "gcc", ["gcc"; 4]),
    ("kmod", "modprobe", ["kmod"; 4]),
    ("libc6-dev", "stdio.h", ["glibc-devel", "glibc", "musl-dev", "glibc-devel"]),
    ("libelf-dev", "gelf.h", ["elfutils-libelf-devel", "libelf", "elfutils-dev", "libelf-devel"]),
    ("make", "make", ["make"; 4]),
    ("mmdebstrap", "mmdebstrap", [""; 4]),
    ("python3-pip", "pip3", ["python3-pip", "python-pip", "py3-pip", "python3-pip"]),
    ("qemu-system-x86", "qemu-system-x86_64", ["qemu-system-x86", "qemu-system-x86", "qemu-system-x86_64", "qemu-x86"]),
    ("squashfs-tools", "sqfstar", ["squashfs-tools", "squashfs-tools", "squashfs-tools", "squashfs"]),
    ("squashfs-tools-ng", "tar2sqfs", ["squashfs-tools-ng", "", "squashfs-tools-ng", ""]),
    ("util-linux", "unshare", ["util-linux"; 4]),
    ("xz-utils", "xz", ["xz"; 4]),
    ("zstd", "zstd", ["zstd"; 4]),
];
/// Only distributions that derive from Debian are sure to have these.
const BOOTSTRAP_PACKAGES: [&str; 2] = ["debian-archive-keyring", "mmdebstrap"];
const BOOTSTRAP_ALTERNATIVES: &str = "the release tarball has the template base ready-made, and \
    `spacelet template build NAME --from IMAGE` works without mmdebstrap";

#[rustfmt::skip]
const DISTRIBUTIONS: [Distribution; 6] = [
    Distribution { ids: &["debian", "ubuntu"], command: "sudo apt-get install", column: None, lacks: &[] },
    Distribution { ids: &["fedora"], command: "sudo dnf install", column: Some(0), lacks: &[] },
    Distribution { ids: &["rhel", "centos"], command: "sudo dnf install", column: Some(0), lacks: &["qemu-system-x86", "squashfs-tools-ng"] },
    Distribution { ids: &["arch"], command: "sudo pacman -S", column: Some(1), lacks: &[] },
    Distribution { ids: &["alpine"], command: "sudo apk add", column: Some(2), lacks: &[] },
    Distribution { ids: &["suse", "opensuse"], command: "sudo zypper install", column: Some(3), lacks: &[] },
];

#[derive(Clone, Copy)]
struct Distribution {
    /// Its names in `os-release`.
    ids: &'static [&'static str],
    /// Installs packages.
    command: &'static str,
    /// Which of the names in [`PACKAGES`] it uses, if not Debian's.
    column: Option<usize>,
    /// Debian's names for the packages in that column that it does not have.
    lacks: &'static [&'static str],
}

impl Distribution {
    /// By `ID`, or else by the first known distribution in `ID_LIKE`.
    fn of(os_release: &str) -> Option<Self> {
        let value = |key| os_release.lines().find_map(|line| line.strip_prefix(key));
        let values = ["ID=", "ID_LIKE="].into_iter().filter_map(value);
        let mut ids = values.flat_map(|value| value.split(['"', '\'', ' ']));
        ids.find_map(|id| {
            DISTRIBUTIONS
                .into_iter()
                .find(|known| known.ids.contains(&id))
        })
    }

    fn name_for(self, package: &str) -> Option<&str> {
        let Some(column) = self.column else {
            return Some(package);
        };
        let (.., names) = PACKAGES.iter().find(|(known, ..)| *known == package)?;
        Some(names[column]).filter(|name| !name.is_empty() && !self.lacks.contains(&package))
    }
}

/// Names what is missing and how to install it on this host, given Debian's names for the
/// packages. It starts with the word "needs".
pub fn describe_missing(packages: &[&str]) -> String {
    let os_release = fs::read_to_string("/etc/os-release")
        .or_else(|_| fs::read_to_string("/usr/lib/os-release"));
    describe(packages, Distribution::of(&os_release.unwrap_or_default()))
}

fn describe(packages: &[&str], distribution: Option<Distribution>) -> String {
    let mut names = Vec::new();
    let mut others = Vec::new();
    for &package in packages {
        match distribution.and_then(|distribution| distribution.name_for(package)) {
            Some(name) => names.push(name),
            None => others.push(package),
        }
    }
    let mut parts = vec![format!("needs {}", needed_files(packages))];
    if let Some(distribution) = distribution
        && !names.is_empty()
    {
        parts.push(format!("run: {} {}", distribution.command, names.join(" ")));
    }
    if !others.is_empty() {
        parts.push(format!(
            "install what provides {}, which on Debian is {}",
            needed_files(&others),
            others.join(" ")
        ));
    }
    if packages
        .iter()
        .any(|name| BOOTSTRAP_PACKAGES.contains(name))
    {
        parts.push(BOOTSTRAP_ALTERNATIVES.into());
    }
    parts.join("; ")
}

/// The programs and files that we need from these packages.
fn needed_files(packages: &[&str]) -> String {
    let files = packages.iter().map(|&package| {
        let found = PACKAGES.iter().find(|(known, ..)| *known == package);
        found.map_or(package, |(_, file, _)| file)
    });
    Vec::from_iter(files).join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_distribution_gets_its_own_command_and_names() {
        for (os_release, hint) in [
            (
                "ID=linuxmint\nID_LIKE=\"ubuntu debian\"",
                "run: sudo apt-get install qemu-system-x86 xz-utils",
            ),
            (
                "VERSION_ID=41\nID=fedora",
                "run: sudo dnf install qemu-system-x86 xz",
            ),
            (
                "ID_LIKE=\"rhel centos fedora\"\nID=\"rocky\"",
                "run: sudo dnf install xz; \
                 install what provides qemu-system-x86_64, which on Debian is qemu-system-x86",
            ),
            (
                "ID=manjaro\nID_LIKE='arch'",
                "run: sudo pacman -S qemu-system-x86 xz",
            ),
            ("ID=alpine", "run: sudo apk add qemu-system-x86_64 xz"),
            (
                "ID=\"opensuse-leap\"\nID_LIKE=\"suse opensuse\"",
                "run: sudo zypper install qemu-x86 xz",
            ),
            (
                "ID=nixos",
                "install what provides qemu-system-x86_64, xz, \
                 which on Debian is qemu-system-x86 xz-utils",
            ),
        ] {
            assert_eq!(
                describe(
                    &["qemu-system-x86", "xz-utils"],
                    Distribution::of(os_release)
                ),
                format!("needs qemu-system-x86_64, xz; {hint}")
            );
        }
    }

    #[test]
    fn without_mmdebstrap_the_other_ways_are_named() {
        let text = describe(
            &["mmdebstrap", "squashfs-tools"],
            Distribution::of("ID=arch"),
        );
        assert_eq!(
            text,
            format!(
                "needs mmdebstrap, sqfstar; run: sudo pacman -S squashfs-tools; install what \
                 provides mmdebstrap, which on Debian is mmdebstrap; {BOOTSTRAP_ALTERNATIVES}"
            )
        );
    }
}
