//! What a template is made from, each taken from the cache or built into it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spacelet_error::{During, Error, Result};
use spacelet_image::cache::{Cache, Entry, Key, Progress};
use spacelet_machine::snapshot::{self, MEMORY, SnapshotFiles, layer_name, open_part};
use spacelet_protocol::{BUILD_VARIABLE, VERSION};
use spacelet_proxy::CertificateAuthority;
use spacelet_worker::messages::Hints;
use spacelet_worker::supervisor::{Disks, Zygote};

use super::unused::{self, BLANK_KIND, SNAPSHOT_KIND};
use super::{Root, Shape, Template, TrainingFailure, training};
use crate::embedded::ZYGOTE;
use crate::home::Home;
use crate::kernel::{CMDLINE, Kernel};
use crate::network::{Gateway, authority};
use crate::saving::{Base, Heritage, Origin, Part, Stack};
use crate::util::progress_step;
use crate::{BootConfig, Hypervisor, Jail, Snapshot};

const BLANK_DISK: &str = "blank.ext4";

/// Ends a snapshot's build, whose folder is then deleted. A template keeps its files open.
struct NotCached(Result<Template>);

impl From<spacelet_image::Error> for NotCached {
    fn from(error: spacelet_image::Error) -> Self {
        Self(Err(error.into()))
    }
}

/// The files from which a template's guest is booted.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct TemplateFiles {
    /// An ELF file.
    pub kernel: PathBuf,
    /// A squashfs.
    pub root_disk: PathBuf,
    /// An empty ext4, on which each sandbox has its own layer.
    pub blank_disk: PathBuf,
}

/// All that needs no KVM to make.
pub(crate) struct Parts {
    cache: Cache,
    shape: Shape,
    kernel: Kernel,
    root: Root,
    blank: Entry,
    pub(crate) disks: Disks,
    pub(crate) jail: Jail,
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

    pub(super) fn files(&self) -> TemplateFiles {
        TemplateFiles {
            kernel: self.kernel.path(),
            root_disk: self.root.place.path.clone(),
            blank_disk: self.blank.path().join(BLANK_DISK),
        }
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
        Ok(Template::new(Origin::new(
            zygote,
            Gateway::start(authority)?,
            self.bare_heritage()?,
        )))
    }

    /// The template on the warm snapshot, which is taken first if it is missing or won't do.
    pub(crate) fn warm(
        &self,
        hypervisor: &Hypervisor,
        huge_pages: bool,
        progress: &dyn Fn(Progress),
        training_failure: &dyn Fn(&TrainingFailure),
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
                ..Template::new(Origin::new(
                    zygote,
                    gateway,
                    self.heritage(folder, entry, &snapshot)?,
                ))
            })
        };
        let take = |folder: &Path| match self.take_snapshot(hypervisor, folder, progress) {
            Ok(()) => Ok(()),
            Err(training::Failure::Fatal(error)) => Err(NotCached(Err(error))),
            Err(training::Failure::Run(problem)) => {
                let failure = TrainingFailure { problem };
                progress(Progress::Output {
                    line: failure.to_string(),
                });
                training_failure(&failure);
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
            ..Template::new(Origin::new(
                zygote,
                Gateway::start(None)?,
                self.bare_heritage()?,
            ))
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
        progress(Progress::Started {
            title: "the warm snapshot".into(),
        });
        progress(progress_step("booting"));
        let sandbox = self.booting(hypervisor)?.sandbox().boot()?;
        progress(progress_step("starting the interpreters"));
        sandbox.warm(authority::create(folder)?.certificate_pem())?;
        progress(progress_step("saving"));
        sandbox.worker().save(&SnapshotFiles::create(folder, 1)?)?;
        drop(sandbox);
        progress(progress_step(
            "finding the pages that a first program needs",
        ));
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

    /// Of sandboxes that boot, or that are never copied.
    fn bare_heritage(&self) -> Result<Heritage> {
        Ok(Heritage::original(self.base()?, Stack::default()))
    }

    /// Of sandboxes that restore `snapshot`, which is in `folder`. That is `entry`'s, if it is cached.
    fn heritage(
        &self,
        folder: &Path,
        entry: Option<&Entry>,
        snapshot: &Snapshot,
    ) -> Result<Heritage> {
        let part = |role, name: &str| {
            let file = open_part(folder, name)?;
            match entry {
                Some(entry) => Ok(Part::cached(role, entry, name, file)),
                None => Part::fresh(role, file),
            }
        };
        let mut disk = Stack::default();
        if let Some(map) = (snapshot.state().disks.iter()).find_map(|disk| disk.layer.as_ref()) {
            let ranges = map.ranges(self.shape.disk).during("read a snapshot")?;
            disk.push(part("disk", &layer_name(0))?, ranges);
        }
        let base = Base {
            memory: Some(part("base", MEMORY)?),
            authority: Some(part("authority", authority::FILE)?),
            ..self.base()?
        };
        Ok(Heritage::original(base, disk))
    }

    fn base(&self) -> Result<Base> {
        let root = self.disks.root.try_clone().during("open the root disk")?;
        let blank = (self.disks.blank.try_clone()).during("open the writable disk")?;
        Ok(Base {
            cpus: self.shape.cpus,
            memory_size: self.shape.memory,
            disk_size: self.shape.disk,
            protocol: VERSION,
            root: Part::lasting("root", &self.root.place.id, root, self.root.place.checksum),
            blank: Part::cached("blank", &self.blank, BLANK_DISK, blank),
            memory: None,
            authority: None,
        })
    }
}
