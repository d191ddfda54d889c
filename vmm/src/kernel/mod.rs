//! The kernel that a sandbox boots, with guest-init as its first process.

mod initramfs;

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use spacelet_error::{During, Result};
use spacelet_image::cache::{Entry, Key};
use spacelet_machine::BootConfig;
use spacelet_machine::memory::memory_file;

use crate::home::Home;

/// Only errors reach the console: each byte costs an exit.
/// No device needs bounce buffers, which would take 64 MiB of a large guest.
/// The clocks' watchdog would wake an idle guest twice a second.
/// Protecting the kernel's code would free its padding, and so mix written pages in with it.
/// A process that joins a cgroup waits for an RCU grace period, which would take a tick or two.
pub(crate) const CMDLINE: &str =
    "quiet swiotlb=noforce tsc=nowatchdog rodata=off rcupdate.rcu_expedited=1";

pub(crate) enum Kernel {
    Ours(Entry),
    /// A researcher's file, and what tells one version of it from the next.
    Given(PathBuf, String),
}

impl Kernel {
    pub(crate) fn given(path: &Path) -> Result<Self> {
        let file = path.metadata().during(format_args!("open {path:?}"))?;
        let version = (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        Ok(Self::Given(path.into(), format!("{version:?}")))
    }

    pub(crate) fn path(&self) -> PathBuf {
        match self {
            Self::Ours(entry) => entry.path().join(spacelet_guest_kernel::IMAGE),
            Self::Given(path, _) => path.clone(),
        }
    }

    pub(crate) fn with_guest_init(&self) -> Result<BootConfig> {
        let path = self.path();
        let kernel = File::open(&path).during(format_args!("open {path:?}"))?;
        let initrd = memory_file(&initramfs::build())?;
        Ok(BootConfig::new(kernel).initrd(initrd).cmdline(CMDLINE))
    }

    pub(crate) fn add_to(&self, key: Key) -> Key {
        match self {
            Self::Ours(entry) => key.with(entry.id()),
            Self::Given(path, version) => key.with(path.as_os_str().as_bytes()).with(version),
        }
    }
}

/// Boots Spacelet's kernel, which is built if it is missing, and guest-init.
pub(crate) fn own_kernel(home: &Home) -> Result<BootConfig> {
    Kernel::Ours((home.cache()).build(&spacelet_guest_kernel::RECIPE, &|_| {})?).with_guest_init()
}
