//! A folder of the host, and where a sandbox sees it.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{self, Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{Mode, OFlags, Stat, fstat, stat};
use spacelet_error::{During, Error, Result};
use spacelet_worker::supervisor::{Jail, MountQuota, ServedFolder};

use crate::embedded::MOUNT_SERVER;

/// The guest's own machinery is in these folders.
const RESERVED_FOLDERS: [&str; 4] = ["/proc", "/sys", "/dev", "/run/spacelet"];

/// A folder of the host that a sandbox can use, for [`SandboxBuilder::mount`](crate::SandboxBuilder::mount).
///
/// Changes show on both sides at once. Each sandbox's requests are answered by a process of its
/// own, which is jailed to the folder.
///
/// ```no_run
/// # fn main() -> spacelet_vmm::Result<()> {
/// use spacelet_vmm::{Mount, Template};
///
/// let project = Mount::new(".", "/workspace")?.writable(true);
/// let sandbox = Template::open("base")?.sandbox().mount(project).start()?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Mount {
    source: Source,
    guest_path: PathBuf,
    writable: bool,
    quota: Option<Arc<dyn MountQuota>>,
}

#[derive(Clone)]
enum Source {
    Folder(Arc<OwnedFd>),
    Forwarded(Arc<dyn Fn(UnixStream) + Send + Sync>),
}

impl Mount {
    /// A read-only mount of `host_folder` at the absolute `guest_path`. The folder is opened now,
    /// so whatever later takes its path is not served.
    pub fn new(host_folder: impl AsRef<Path>, guest_path: impl AsRef<Path>) -> Result<Self> {
        let path = host_folder.as_ref();
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::open(path, flags, Mode::empty())
            .during(format_args!("mount the folder {path:?}"))?;
        Self::with_source(Source::Folder(folder.into()), guest_path.as_ref(), false)
    }

    /// A mount whose folder is elsewhere, such as on another machine.
    ///
    /// `forward` gets the guest's stream each time that a sandbox starts, forks or resumes. It must
    /// not block, and should join that stream to one that is given to [`serve`](Self::serve). The
    /// guest's calls wait meanwhile, and fail once the stream is dropped.
    pub fn forwarded(
        guest_path: impl AsRef<Path>,
        writable: bool,
        forward: impl Fn(UnixStream) + Send + Sync + 'static,
    ) -> Result<Self> {
        let source = Source::Forwarded(Arc::new(forward));
        Self::with_source(source, guest_path.as_ref(), writable)
    }

    fn with_source(source: Source, guest_path: &Path, writable: bool) -> Result<Self> {
        Ok(Self {
            source,
            guest_path: check_guest_path(guest_path)?,
            writable,
            quota: None,
        })
    }

    /// Lets the sandbox change the folder, as far as this process's user may.
    #[must_use]
    pub fn writable(mut self, writable: bool) -> Self {
        self.writable = writable;
        self
    }

    /// Limits the space that the sandbox takes in the folder. By default, only the disk does.
    #[must_use]
    pub fn quota(mut self, quota: Arc<dyn MountQuota>) -> Self {
        self.quota = Some(quota);
        self
    }

    /// Where the sandbox sees the folder.
    pub fn guest_path(&self) -> &Path {
        &self.guest_path
    }

    /// Whether the sandbox may change the folder.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Whether the sandbox could put a link somewhere along a path of the host, and so choose where
    /// the path leads.
    pub fn can_redirect(&self, host_path: impl AsRef<Path>) -> bool {
        let (Source::Folder(folder), true) = (&self.source, self.writable) else {
            return false;
        };
        let id = |stat: Stat| (stat.st_dev, stat.st_ino);
        let own_id = fstat(folder).map(id);
        let is_own = |path: &Path| stat(path).map(id) == own_id;
        let path = path::absolute(host_path).unwrap_or_default();
        let resolved = path.canonicalize().unwrap_or_default();
        let parents = path.ancestors().skip(1).chain(resolved.parent());
        parents
            .flat_map(Path::canonicalize)
            .any(|parent| parent.ancestors().any(is_own))
    }

    /// Starts serving the folder to the guest at the other end of `stream`, until that closes.
    /// Only the other end of a [forwarded](Self::forwarded) mount needs to call this.
    pub fn serve(&self, stream: UnixStream, jail: &Jail) -> Result<()> {
        match &self.source {
            Source::Forwarded(forward) => {
                forward(stream);
                Ok(())
            }
            Source::Folder(folder) => {
                let served = ServedFolder {
                    folder: folder.as_fd(),
                    writable: self.writable,
                    quota: self.quota.as_ref(),
                };
                let action = format_args!("serve the mount at {:?}", self.guest_path);
                served.serve(MOUNT_SERVER, stream, jail).during(action)
            }
        }
    }
}

impl fmt::Debug for Mount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Mount")
            .field("guest_path", &self.guest_path)
            .field("writable", &self.writable)
            .finish_non_exhaustive()
    }
}

/// Returns the path without repeated or final slashes.
fn check_guest_path(path: &Path) -> Result<PathBuf> {
    let invalid =
        |problem: String| Err(Error::invalid(format!("the mount point {path:?}"), problem));
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return invalid("must be an absolute path without `..`, such as /workspace".into());
    }
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.contains(&0) || bytes.len() >= libc::PATH_MAX as usize {
        return invalid("has a NUL byte, or more than 4095 bytes".into());
    }
    for reserved in RESERVED_FOLDERS.map(Path::new) {
        if path.starts_with(reserved) || reserved.starts_with(path) {
            return invalid(format!(
                "would cover files in {reserved:?}, which the guest needs"
            ));
        }
    }
    Ok(path.components().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_is_absolute_and_spares_the_guests_own_folders() {
        for path in [
            "", "work", "/a/../b", "/", "/run", "/dev/shm", "/proc/", "/a\0",
        ] {
            let error = Mount::new(".", path).unwrap_err().to_string();
            assert!(error.contains("the mount point"), "{error}");
        }
        let mount = Mount::new(".", "//run/./data/").unwrap();
        assert_eq!(mount.guest_path().as_os_str(), "/run/data");
        assert!(!mount.is_writable());
    }

    #[test]
    fn a_writable_mount_can_redirect_the_paths_that_pass_through_it() {
        let top = tempfile::tempdir().unwrap();
        let path = |name| top.path().join(name);
        std::fs::create_dir_all(path("mount/sub")).unwrap();
        std::os::unix::fs::symlink(path(""), path("mount/out")).unwrap();
        std::os::unix::fs::symlink("mount/sub", path("into")).unwrap();
        let mount = Mount::new(path("mount"), "/work").unwrap();
        assert!(!mount.can_redirect(path("mount/out")));
        let mount = mount.writable(true);
        for name in ["mount/new/er", "mount/out", "mount/out/x", "into", "into/x"] {
            assert!(mount.can_redirect(path(name)), "{name}");
        }
        for name in ["", "mount", "beside"] {
            assert!(!mount.can_redirect(path(name)), "{name}");
        }
    }
}
