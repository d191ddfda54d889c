//! What a template is made from, each taken from the cache or built into it.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spacelet_error::{During, Error, Result};
use spacelet_image::cache::{Cache, Entry, Key, Progress};
use spacelet_machine::memory::memory_file;
use spacelet_machine::snapshot::{self, SnapshotFiles, open_part};
use spacelet_protocol::BUILD_VARIABLE;
use spacelet_proxy::CertificateAuthority;
use spacelet_worker::messages::Hints;
use spacelet_worker::supervisor::{Disks, Zygote};

use super::{Home, Root, Shape, Template, authority, initramfs, training, unused};
use crate::embedded::ZYGOTE;
use crate::network::Gateway;
use crate::{BootConfig, Hypervisor, Jail, Snapshot};

/// Only errors reach the console: each byte costs an exit.
/// No device needs bounce buffers, which would take 64 MiB of a large guest.
/// The clocks' watchdog would wake an idle guest twice a second.
/// Protecting the kernel's code would free its padding, and so mix written pages in with it.
/// A process that joins a cgroup waits for an RCU grace period, which would take a tick or two.
const CMDLINE: &str = "quiet swiotlb=noforce tsc=nowatchdog rodata=off rcupdate.rcu_expedited=1";
pub(super) const BLANK_KIND: &str = "blank-disk";
pub(super) const SNAPSHOT_KIND: &str = "snapshot";
pub(super) const BLANK_DISK: &str = "blank.ext4";

/// Ends a snapshot's build, whose folder is then deleted. A template keeps its files open.
struct NotCached(Result<Template>);

impl From<spacelet_image::Error> for NotCached {
    fn from(error: spacelet_image::Error) -> Self {
        Self(Err(error.into()))
    }
}

/// All that needs no KVM to make.
pub(crate) struct Parts {
    cache: Cache,
    pub(super) shape: Shape,
    kernel: Kernel,
    pub(super) root: Root,
    pub(super) blank: Entry,
    pub(crate) disks: Disks,
    pub(crate) jail: Jail,
}

enum Kernel {
    Ours(Entry),
    /// A researcher's file, and what tells one version of it from the next.
    Given(PathBuf, String),
}

impl Kernel {
    fn given(path: &Path) -> Result<Self> {
        let file = path.metadata().during(format_args!("open {path:?}"))?;
        let version = (file.ino(), file.len(), file.mtime(), file.mtime_nsec());
        Ok(Self::Given(path.into(), format!("{version:?}")))
    }

    fn path(&self) -> PathBuf {
        match self {
            Self::Ours(entry) => entry.path().join(spacelet_guest_kernel::IMAGE),
            Self::Given(path, _) => path.clone(),
        }
    }

    fn with_guest_init(&self) -> Result<BootConfig> {
        let path = self.path();
        let kernel = File::open(&path).during(format_args!("open {path:?}"))?;
        let initrd = memory_file(&initramfs::build())?;
        Ok(BootConfig::new(kernel).initrd(initrd).cmdline(CMDLINE))
    }

    fn add_to(&self, key: Key) -> Key {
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

impl Parts {
    pub(super) fn gather(
        home: &Home,
        root: Root,
        shape: Shape,
        kernel: Option<&Path>,
        jail: Jail,
        progress: &dyn Fn(Progress),
    ) -> Result<Self> {
        let cache = home.cache();
        let kernel = match kernel {
            Some(path) => Kernel::given(path)?,
            None => Kernel::Ours(cache.build(&spacelet_guest_kernel::RECIPE, progress)?),
        };
        let key = Key::new(BLANK_KIND)
            .with(shape.disk.to_le_bytes())
            .with(env!("EMBEDDED_DIGEST"));
        let blank = cache.get_or_build(&key, progress, |folder| {
            spacelet_image::format_scratch_disk(&folder.join(BLANK_DISK), shape.disk)?;
            unused::note_origin(folder, None)
        })?;
        let disks = Disks {
            root: root.file.try_clone().during("open the root disk")?,
            blank: open_part(blank.path(), BLANK_DISK)?,
            layer_folder: home.layer_folder(),
        };
        Ok(Self {
            cache,
            shape,
            kernel,
            root,
            blank,
            disks,
            jail,
        })
    }

    /// The kernel, the root disk and the empty writable disk.
    pub(crate) fn paths(&self) -> [PathBuf; 3] {
        [
            self.kernel.path(),
            self.root.place.path.clone(),
            self.blank.path().join(BLANK_DISK),
        ]
    }

    pub(crate) fn boot_config(&self, kernel: File) -> BootConfig {
        BootConfig::new(kernel)
            .cpus(self.shape.cpus)
            .memory(self.shape.memory)
    }

    /// A template whose sandboxes start from the kernel's first instruction.
    pub(crate) fn booting(&self, hypervisor: &Hypervisor) -> Result<Template> {
        self.booting_with(hypervisor, CMDLINE, None)
    }

    /// Likewise, for the steps of a template's build.
    pub(crate) fn building(
        &self,
        hypervisor: &Hypervisor,
        authority: CertificateAuthority,
    ) -> Result<Template> {
        self.booting_with(
            hypervisor,
            &format!("{CMDLINE} {BUILD_VARIABLE}=1"),
            Some(authority),
        )
    }

    fn booting_with(
        &self,
        hypervisor: &Hypervisor,
        cmdline: &str,
        authority: Option<CertificateAuthority>,
    ) -> Result<Template> {
        let config = self.kernel.with_guest_init()?.cmdline(cmdline);
        let config = config.cpus(self.shape.cpus).memory(self.shape.memory);
        let zygote = Zygote::booting(ZYGOTE, hypervisor, &self.disks, &config, &self.jail)?;
        Ok(Template::of(
            zygote,
            Gateway::start(authority)?,
            self.bare_heritage()?,
        ))
    }

    /// The template on the warm snapshot, which is taken first if it is missing or won't do.
    pub(crate) fn warm(
        &self,
        hypervisor: &Hypervisor,
        huge_pages: bool,
        progress: &dyn Fn(Progress),
    ) -> Result<Template> {
        let key = self.snapshot_key(hypervisor);
        let open = |folder: &Path, entry: Option<&Entry>| -> Result<Template> {
            let working_sets = entry.map(|_| training::load(folder)).transpose()?;
            let hints = Hints {
                working_sets: working_sets.unwrap_or_default(),
                huge_pages,
            };
            let gateway = Gateway::start(Some(authority::load(folder)?))?;
            let (zygote, snapshot) = self.zygote(hypervisor, folder, hints)?;
            Ok(Template {
                snapshot_folder: entry.map(|entry| entry.path().into()),
                ..Template::of(zygote, gateway, self.heritage(folder, entry, &snapshot)?)
            })
        };
        let take = |folder: &Path| match self.take_snapshot(hypervisor, folder, progress) {
            Ok(()) => Ok(()),
            Err(training::Failure::Fatal(error)) => Err(NotCached(Err(error))),
            Err(training::Failure::Run(problem)) => {
                let line = format!(
                    "{}, so this snapshot is not kept and its first programs are slower: {problem}",
                    training::FAILED
                );
                progress(Progress::Output { line });
                progress(Progress::Finished);
                Err(NotCached(open(folder, None)))
            }
        };
        let mut is_retry = false;
        loop {
            let entry = match self.cache.get_or_build(&key, progress, take) {
                Ok(entry) => entry,
                Err(NotCached(result)) => return result,
            };
            match open(entry.path(), Some(&entry)) {
                Err(Error::Snapshot(_)) if !is_retry => self.cache.discard(&entry)?,
                result => return result,
            }
            is_retry = true;
        }
    }

    /// A template on a snapshot that is in no cache, whose sandboxes are never copied.
    pub(crate) fn restoring(
        &self,
        hypervisor: &Hypervisor,
        folder: &Path,
        hints: Hints,
    ) -> Result<Template> {
        let (zygote, _) = self.zygote(hypervisor, folder, hints)?;
        Ok(Template {
            snapshot_folder: Some(folder.into()),
            ..Template::of(zygote, Gateway::start(None)?, self.bare_heritage()?)
        })
    }

    fn zygote(
        &self,
        hypervisor: &Hypervisor,
        folder: &Path,
        hints: Hints,
    ) -> Result<(Arc<Zygote>, Snapshot)> {
        let mut files = Vec::new();
        let snapshot = Snapshot::load(|name| {
            let file = open_part(folder, name)?;
            files.push(file.try_clone().during("open a snapshot")?);
            Ok(file)
        })?;
        snapshot.check_cpu(hypervisor)?;
        let zygote = Zygote::restoring(
            ZYGOTE,
            hypervisor,
            &self.disks,
            &files,
            self.shape.memory,
            hints,
            &self.jail,
        )?;
        Ok((zygote, snapshot))
    }

    fn snapshot_key(&self, hypervisor: &Hypervisor) -> Key {
        (self.kernel.add_to(Key::new(SNAPSHOT_KIND)))
            .with(snapshot::VERSION.to_le_bytes())
            .with(env!("EMBEDDED_DIGEST"))
            .with(&self.root.place.id)
            .with(self.blank.id())
            .with(CMDLINE)
            .with([self.shape.cpus])
            .with(self.shape.memory.to_le_bytes())
            .with(hypervisor.cpu().fingerprint())
    }

    fn take_snapshot(
        &self,
        hypervisor: &Hypervisor,
        folder: &Path,
        progress: &dyn Fn(Progress),
    ) -> Result<(), training::Failure> {
        hypervisor.check()?;
        let step = |name: &str| {
            progress(Progress::Step {
                name: name.into(),
                count: None,
            })
        };
        progress(Progress::Started {
            title: "the warm snapshot".into(),
        });
        step("booting");
        let sandbox = self.booting(hypervisor)?.sandbox().boot()?;
        step("starting the interpreters");
        sandbox.warm(authority::create(folder)?.certificate_pem())?;
        step("saving");
        sandbox.worker().save(&SnapshotFiles::create(folder, 1)?)?;
        drop(sandbox);
        step("finding the pages that a first program needs");
        training::train(folder, |working_sets| {
            let hints = Hints {
                working_sets,
                huge_pages: false,
            };
            self.restoring(hypervisor, folder, hints)
        })?;
        unused::note_origin(folder, Some(&self.root))?;
        progress(Progress::Finished);
        Ok(())
    }
}
