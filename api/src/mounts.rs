//! The value of `--mount`.

use std::env;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use spacelet_vmm::Mount;

use crate::failure::{Failure, Result};

const DEFAULT_GUEST_PATH: &str = "/workspace";

/// `HOST[:GUEST][:ro|:rw]`. It is read from the right, since `HOST` may have colons.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MountArgument {
    pub source: PathBuf,
    pub guest: PathBuf,
    pub writable: bool,
}

impl FromStr for MountArgument {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (paths, writable) = match text.rsplit_once(':') {
            Some((paths, access)) if access.eq_ignore_ascii_case("rw") => (paths, true),
            Some((paths, access)) if access.eq_ignore_ascii_case("ro") => (paths, false),
            _ => (text, false),
        };
        let (source, guest) = paths
            .rsplit_once(':')
            .unwrap_or((paths, DEFAULT_GUEST_PATH));
        if !guest.starts_with('/') {
            return Err(format!(
                "{guest:?} is neither an absolute path in the sandbox, nor ro or rw; write it as .:/workspace:rw"
            ));
        }
        if source.is_empty() {
            return Err("name the folder to mount, as in .:/workspace".into());
        }
        // An MCP client's settings pass through no shell.
        let source = match (Path::new(source).strip_prefix("~"), env::home_dir()) {
            (Ok(below_home), Some(home)) => home.join(below_home),
            _ => source.into(),
        };
        Ok(Self {
            source,
            guest: Path::new(guest).components().collect(),
            writable,
        })
    }
}

impl MountArgument {
    pub fn open(&self) -> Result<Mount> {
        let mount = Mount::new(&self.source, &self.guest).map_err(Failure::usage)?;
        Ok(mount.writable(self.writable))
    }

    /// Where the sandbox sees a file of this machine, if it is in the folder. The file's path must
    /// be canonical.
    pub fn guest_path_of(&self, file: &Path) -> Option<PathBuf> {
        let below = file.strip_prefix(self.source.canonicalize().ok()?).ok()?;
        Some(self.guest.join(below))
    }
}

/// Fails if two mounts have one path in the sandbox.
pub fn check_distinct(mounts: &[MountArgument]) -> Result<()> {
    for (index, mount) in mounts.iter().enumerate() {
        if let Some(other) = mounts[..index]
            .iter()
            .find(|other| other.guest == mount.guest)
        {
            return Err(Failure::usage(format!(
                "{:?} and {:?} would both be mounted at {:?}; give one another path, as in HOST:/data",
                other.source, mount.source, mount.guest
            )));
        }
    }
    Ok(())
}

pub fn open_all(mounts: &[MountArgument]) -> Result<Vec<Mount>> {
    check_distinct(mounts)?;
    mounts.iter().map(MountArgument::open).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_read_only_unless_it_says_rw() {
        for (text, source, guest, writable) in [
            (".", ".", "/workspace", false),
            (".:rw", ".", "/workspace", true),
            ("my data:/data/", "my data", "/data", false),
            ("a:b:/data:RW", "a:b", "/data", true),
            ("/a:/b:ro", "/a", "/b", false),
            ("rw", "rw", "/workspace", false),
        ] {
            let expected = MountArgument {
                source: source.into(),
                guest: guest.into(),
                writable,
            };
            assert_eq!(text.parse(), Ok(expected));
        }
    }

    #[test]
    fn a_mistyped_mount_is_refused_and_never_guessed() {
        for text in [
            "",
            ":/data",
            ".:data",
            ".:/data:wr",
            ".:/data:rw,z",
            ".:/data:",
            ".:/a:ro:rw",
        ] {
            assert!(text.parse::<MountArgument>().is_err(), "{text}");
        }
    }
}
