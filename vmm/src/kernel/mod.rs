//! The kernel that a sandbox boots, with guest-init as its first process.

mod initramfs;

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use spacelet_error::{During, Result};
use spacelet_image::cache::{Cache, Entry, Key, Progress};
use spacelet_machine::BootConfig;
use spacelet_machine::memory::memory_file;

/// - `quiet`: each byte on the console costs a VM exit.
/// - `swiotlb`: no device needs bounce buffers, which would take 64 MiB of a large guest.
/// - `tsc`: the clock source's watchdog would wake an idle guest twice a second.
/// - `rodata`: protecting the kernel's code would free its padding, and so mix written pages in
///   with the code.
/// - `rcu_expedited`: joining a cgroup waits for an RCU grace period, which would take a tick or
///   two.
pub(crate) const CMDLINE: &str =
    "quiet swiotlb=noforce tsc=nowatchdog rodata=off rcupdate.rcu_expedited=1";

pub(crate) enum Kernel {
    BuiltIn(Entry),
    /// The caller's own kernel. `version` changes whenever the file does.
    Custom {
        path: PathBuf,
        version: String,
    },
}

impl Kernel {
    /// Spacelet's kernel, which is built if it is missing.
    pub(crate) fn built_in(cache: &Cache, progress: &dyn Fn(Progress)) -> Result<Self> {
        Ok(Self::BuiltIn(
            cache.build(&spacelet_guest_kernel::RECIPE, progress)?,
        ))
    }

    pub(crate) fn custom(path: &Path) -> Result<Self> {
        let file = path.metadata().during(format_args!("open {path:?}"))?;
        let version = (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        Ok(Self::Custom {
            path: path.into(),
            version: format!("{version:?}"),
        })
    }

    pub(crate) fn path(&self) -> PathBuf {
        match self {
            Self::BuiltIn(entry) => entry.path().join(spacelet_guest_kernel::IMAGE),
            Self::Custom { path, .. } => path.clone(),
        }
    }

    /// Boots this kernel, with guest-init in its initramfs.
    pub(crate) fn boot_config(&self) -> Result<BootConfig> {
        let path = self.path();
        let kernel = File::open(&path).during(format_args!("open {path:?}"))?;
        let initrd = memory_file(&initramfs::build().during("pack the initramfs")?)?;
        Ok(BootConfig::new(kernel).initrd(initrd).cmdline(CMDLINE))
    }

    pub(crate) fn add_to_key(&self, key: Key) -> Key {
        match self {
            Self::BuiltIn(entry) => key.with(entry.id()),
            Self::Custom { path, version } => key.with(path.as_os_str().as_bytes()).with(version),
        }
    }
}
