//! Mounts what a step of a build asks for with `RUN --mount`.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, UnmountFlags, mount, mount_bind, mount_remount, unmount};
use spacelet_protocol::control::{STAGED_FOLDER, StepMount, StepMountSource};

use crate::error::{Context, Result};
use crate::files::make_folder;

/// Briefly shows the root disk without the mounts that are on it.
const BARE_ROOT: &str = "/run/spacelet/root";
const SECRET_FILE: &str = "/run/spacelet/secret";

/// What must be undone after the step, in the order in which it was done.
#[derive(Default)]
pub struct StepMounts(Vec<Change>);

enum Change {
    Created(PathBuf),
    Mounted(PathBuf),
}

impl StepMounts {
    pub fn replace(&mut self, mounts: &[StepMount]) -> Result<()> {
        self.clear()?;
        if mounts.is_empty() {
            return Ok(());
        }
        make_folder(BARE_ROOT)?;
        mount_bind("/", BARE_ROOT).context("open the files of the mounts")?;
        let added = mounts.iter().try_for_each(|mount| {
            self.add(mount)
                .context(format_args!("mount {:?}", mount.target))
        });
        unmount(BARE_ROOT, UnmountFlags::DETACH).context("close the files of the mounts")?;
        added
    }

    fn clear(&mut self) -> Result<()> {
        while let Some(change) = self.0.pop() {
            match change {
                Change::Mounted(path) => {
                    unmount(&path, UnmountFlags::DETACH)
                        .context(format_args!("unmount {path:?}"))?;
                }
                // A folder stays if the step has put files in it.
                Change::Created(path) => {
                    _ = fs::remove_dir(&path).or_else(|_| fs::remove_file(&path))
                }
            }
        }
        Ok(())
    }

    fn add(&mut self, request: &StepMount) -> io::Result<()> {
        let target = Path::new(&request.target);
        match &request.source {
            StepMountSource::Staged(name) => {
                self.bind(
                    Path::new(&format!("{BARE_ROOT}{STAGED_FOLDER}/{name}")),
                    target,
                )?;
            }
            StepMountSource::Secret { bytes, mode, owner } => {
                fs::write(SECRET_FILE, &bytes[..])?;
                chown(SECRET_FILE, Some(owner.0), Some(owner.1))?;
                fs::set_permissions(SECRET_FILE, Permissions::from_mode((*mode).into()))?;
                self.bind(Path::new(SECRET_FILE), target)?;
                fs::remove_file(SECRET_FILE)?;
            }
            StepMountSource::Tmpfs(size) => {
                let options = size
                    .map(|bytes| format!("size={bytes}"))
                    .unwrap_or_default();
                self.create(target, true)?;
                mount(
                    "tmpfs",
                    target,
                    "tmpfs",
                    MountFlags::NOSUID,
                    &*CString::new(options)?,
                )?;
            }
        }
        self.0.push(Change::Mounted(target.into()));
        if request.is_read_only {
            mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, c"")?;
        }
        Ok(())
    }

    fn bind(&mut self, source: &Path, target: &Path) -> io::Result<()> {
        self.create(target, source.metadata()?.is_dir())?;
        Ok(mount_bind(source, target)?)
    }

    /// Makes a place to mount on, with its parents.
    fn create(&mut self, target: &Path, is_folder: bool) -> io::Result<()> {
        let missing = Vec::from_iter(target.ancestors().take_while(|path| !path.exists()));
        for path in missing.into_iter().rev() {
            if path == target && !is_folder {
                File::create(path)?;
            } else {
                fs::create_dir(path)?;
            }
            self.0.push(Change::Created(path.into()));
        }
        Ok(())
    }
}
