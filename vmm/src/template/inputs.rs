//! The kernel, the disks and the warm snapshot of a template, each taken from the cache or built
//! into it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use spacelet_error::{During, Error, Result};
use spacelet_image::cache::{Cache, Entry, Key, Progress};
use spacelet_machine::snapshot::{self, MEMORY, SnapshotFiles, layer_name, open_file};
use spacelet_protocol::{BUILD_VARIABLE, VERSION};
use spacelet_proxy::CertificateAuthority;
use spacelet_store::Blob;
use spacelet_worker::messages::RestoreOptions;
use spacelet_worker::supervisor::{Disks, Zygote};
use tracing::debug;

use super::prune::{self, BLANK_KIND, SNAPSHOT_KIND};
use super::training::{self, Training};
use super::{DiskInfo, MachineSize, RootDisk, Template, working_set_file};
use crate::embedded::ZYGOTE;
use crate::home::Home;
use crate::kernel::{CMDLINE, Kernel};
use crate::network::{Gateway, authority};
use crate::saving::{LayerStack, SandboxSource, SnapshotChain, TemplateBase, part};
use crate::util::progress_step;
use crate::{Hypervisor, Jail, Snapshot};

const BLANK_DISK: &str = "blank.ext4";

/// Aborts the caching of a snapshot, whose folder is then deleted. It holds the error, or else a
/// template that still works because it has the snapshot's files open.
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

/// A template's kernel and disks, which are made without KVM.
pub(crate) struct TemplateInputs {
    home: Home,
    cache: Cache,
    size: MachineSize,
    kernel: Kernel,
    root: RootDisk,
    blank: Entry,
    pub(crate) disks: Disks,
    pub(crate) jail: Jail,
}

impl TemplateInputs {
    pub(super) fn prepare(
        home: &Home,
        root: RootDisk,
        size: MachineSize,
        kernel: Option<&Path>,
        jail: Jail,
        progress: &dyn Fn(Progress),
    ) -> Result<Self> {
        let cache = home.cache();
        let kernel = match kernel {
            Some(path) => Kernel::custom(path)?,
            None => Kernel::built_in(&cache, progress)?,
        };
        let key = Key::new(BLANK_KIND)
            .with(size.disk.to_le_bytes())
            .with(env!("EMBEDDED_DIGEST"));
        let blank = cache.get_or_build(&key, progress, |folder| {
            spacelet_image::format_scratch_disk(&folder.join(BLANK_DISK), size.disk)?;
            prune::write_origin(folder, None)
        })?;
        let top = root.top.as_ref().map(File::try_clone);
        let disks = Disks {
            root: root.base.try_clone().during("open the root disk")?,
            top: top.transpose().during("open the root disk")?,
            blank: open_file(blank.path(), BLANK_DISK)?,
            layer_folder: home.layer_folder(),
        };
        Ok(Self {
            home: home.clone(),
            cache,
            size,
            kernel,
            root,
            blank,
            disks,
            jail,
        })
    }

    pub(super) fn files(&self, progress: &dyn Fn(Progress)) -> Result<TemplateFiles> {
        Ok(TemplateFiles {
            kernel: self.kernel.path(),
            root_disk: self.root.info.single_disk(&self.home, progress)?,
            blank_disk: self.blank.path().join(BLANK_DISK),
        })
    }

    /// A template whose sandboxes start from the kernel's first instruction.
    pub(crate) fn cold_template(&self, hypervisor: &Hypervisor) -> Result<Template> {
        self.template_with_cmdline(hypervisor, CMDLINE, None)
    }

    /// A cold template for the steps of a template's build.
    pub(crate) fn build_step_template(
        &self,
        hypervisor: &Hypervisor,
        authority: CertificateAuthority,
    ) -> Result<Template> {
        self.template_with_cmdline(
            hypervisor,
            &format!("{CMDLINE} {BUILD_VARIABLE}=1"),
            Some(authority),
        )
    }

    fn template_with_cmdline(
        &self,
        hypervisor: &Hypervisor,
        cmdline: &str,
        authority: Option<CertificateAuthority>,
    ) -> Result<Template> {
        let config = self
            .kernel
            .boot_config()?
            .cmdline(cmdline)
            .cpus(self.size.cpus)
            .memory(self.size.memory);
        let zygote = Zygote::booting(ZYGOTE, hypervisor, &self.disks, &config, &self.jail)?;
        Ok(Template::new(SandboxSource::new(
            zygote,
            Gateway::new(authority)?,
            self.base_chain()?,
        )))
    }

    /// The template on the warm snapshot, which is taken first if it is missing or unusable.
    pub(crate) fn warm_template(
        &self,
        hypervisor: &Hypervisor,
        huge_pages: bool,
        progress: &dyn Fn(Progress),
    ) -> Result<Template> {
        let key = self.snapshot_key(hypervisor);
        let open = |folder: &Path, entry: Option<&Entry>| -> Result<Template> {
            let working_sets = entry.map(|_| working_set_file::load(folder)).transpose()?;
            let options = RestoreOptions {
                working_sets: working_sets.unwrap_or_default(),
                huge_pages,
            };
            let gateway = Gateway::new(Some(authority::load(folder)?))?;
            let (zygote, snapshot) = self.start_zygote(hypervisor, folder, options)?;
            Ok(Template {
                snapshot_folder: entry.map(|entry| entry.path().into()),
                ..Template::new(SandboxSource::new(
                    zygote,
                    gateway,
                    self.snapshot_chain(folder, entry, &snapshot)?,
                ))
            })
        };
        let take = |folder: &Path| match self.take_snapshot(hypervisor, folder, progress) {
            Ok(()) => Ok(()),
            Err(training::Failure::Fatal(error)) => Err(NotCached(Err(error))),
            Err(training::Failure::Run(problem)) => {
                debug!(problem, "training failed");
                progress(Progress::Warning {
                    message: format!(
                        "training failed, so this snapshot is not kept and its first programs are slower: {problem}"
                    ),
                });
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
            debug!(folder = ?entry.path(), "opening the warm snapshot");
            match open(entry.path(), Some(&entry)) {
                Err(Error::Snapshot(problem)) if !is_retry => {
                    debug!(%problem, "discarding an unusable warm snapshot");
                    self.cache.discard(&entry)?;
                }
                result => return result,
            }
            is_retry = true;
        }
    }

    /// A template on a snapshot that is in no cache, whose sandboxes are never copied.
    pub(crate) fn uncached_template(
        &self,
        hypervisor: &Hypervisor,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<Template> {
        let (zygote, _) = self.start_zygote(hypervisor, folder, options)?;
        Ok(Template {
            snapshot_folder: Some(folder.into()),
            ..Template::new(SandboxSource::new(
                zygote,
                Gateway::new(None)?,
                self.base_chain()?,
            ))
        })
    }

    fn start_zygote(
        &self,
        hypervisor: &Hypervisor,
        folder: &Path,
        options: RestoreOptions,
    ) -> Result<(Arc<Zygote>, Snapshot)> {
        let mut files = Vec::new();
        let snapshot = Snapshot::load(|name| {
            let file = open_file(folder, name)?;
            files.push(file.try_clone().during("open a snapshot")?);
            Ok(file)
        })?;
        snapshot.check_cpu(hypervisor)?;
        let zygote = Zygote::restoring(
            ZYGOTE,
            hypervisor,
            &self.disks,
            &files,
            self.size.memory,
            options,
            &self.jail,
        )?;
        Ok((zygote, snapshot))
    }

    fn snapshot_key(&self, hypervisor: &Hypervisor) -> Key {
        self.kernel
            .add_to_key(Key::new(SNAPSHOT_KIND))
            .with(snapshot::VERSION.to_le_bytes())
            .with(env!("EMBEDDED_DIGEST"))
            .with(self.root.info.id())
            .with(self.blank.id())
            .with(CMDLINE)
            .with([self.size.cpus])
            .with(self.size.memory.to_le_bytes())
            .with(hypervisor.cpu().fingerprint())
    }

    fn take_snapshot(
        &self,
        hypervisor: &Hypervisor,
        folder: &Path,
        progress: &dyn Fn(Progress),
    ) -> Result<(), training::Failure> {
        hypervisor.check()?;
        debug!(size = ?self.size, "taking the warm snapshot");
        progress(Progress::Started {
            title: "the warm snapshot".into(),
        });
        progress(progress_step("booting"));
        let sandbox = self.cold_template(hypervisor)?.sandbox().boot()?;
        progress(progress_step("starting the interpreters"));
        sandbox.warm_up(authority::create(folder)?.certificate_pem())?;
        progress(progress_step("saving"));
        sandbox.worker().save(&SnapshotFiles::create(folder, 1)?)?;
        progress(progress_step(
            "finding the pages that a first program needs",
        ));
        let open = |working_sets| {
            let options = RestoreOptions {
                working_sets,
                huge_pages: false,
            };
            self.uncached_template(hypervisor, folder, options)
        };
        let training = Training::begin(&open(Vec::new())?)?;
        sandbox.gather_pages(training.page_groups())?;
        sandbox.worker().save(&SnapshotFiles::replace(folder, 1)?)?;
        drop(sandbox);
        working_set_file::store(folder, &training.finish(open)?)?;
        prune::write_origin(folder, Some(&self.root))?;
        progress(Progress::Finished);
        Ok(())
    }

    /// The chain of sandboxes that boot, or that are never copied.
    fn base_chain(&self) -> Result<SnapshotChain> {
        Ok(SnapshotChain::original(self.base()?, LayerStack::default()))
    }

    /// The chain of sandboxes that restore `snapshot` from `folder`. `entry` is its cache entry, if
    /// any.
    fn snapshot_chain(
        &self,
        folder: &Path,
        entry: Option<&Entry>,
        snapshot: &Snapshot,
    ) -> Result<SnapshotChain> {
        let open = |role, name: &str| {
            let file = open_file(folder, name)?;
            match entry {
                Some(entry) => Ok(part::cached(role, entry, name, file)),
                None => part::temporary(role, file),
            }
        };
        let mut disk = LayerStack::default();
        if let Some(map) = snapshot
            .state()
            .disks
            .iter()
            .find_map(|disk| disk.layer.as_ref())
        {
            let ranges = map.ranges(self.size.disk).during("read a snapshot")?;
            disk.push(open("disk", &layer_name(0))?, ranges);
        }
        let base = TemplateBase {
            memory: Some(open("base", MEMORY)?),
            authority: Some(open("authority", authority::FILE)?),
            ..self.base()?
        };
        Ok(SnapshotChain::original(base, disk))
    }

    fn base(&self) -> Result<TemplateBase> {
        let disk = |role, info: &DiskInfo, file: &File| -> Result<Blob> {
            let file = file.try_clone().during("open the root disk")?;
            Ok(part::durable(role, &info.id, file, info.checksum))
        };
        let root = &self.root;
        let top = root.info.top.as_ref().zip(root.top.as_ref());
        let blank = self
            .disks
            .blank
            .try_clone()
            .during("open the writable disk")?;
        Ok(TemplateBase {
            cpus: self.size.cpus,
            memory_size: self.size.memory,
            disk_size: self.size.disk,
            protocol: VERSION,
            root: disk("root", &root.info.base, &root.base)?,
            top: top
                .map(|(info, file)| disk("top", info, file))
                .transpose()?,
            blank: part::cached("blank", &self.blank, BLANK_DISK, blank),
            memory: None,
            authority: None,
        })
    }
}
