//! What a template is made from, each taken from the cache or built into it.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use spacelet_image::cache::{Cache, Entry, Key, Progress, Recipe};
use spacelet_proxy::CertificateAuthority;

use super::{Home, Shape, Template, authority, initramfs};
use crate::error::{During, Error, Result};
use crate::network::Gateway;
use crate::snapshot::{self, SnapshotFiles, open_part};
use crate::supervisor::{Disks, Zygote};
use crate::vm::memory_file;
use crate::{BootConfig, Hypervisor, Sandbox, Snapshot};

/// The templates that Spacelet builds itself.
pub const TEMPLATES: [(&str, &Recipe); 1] = [("base", &spacelet_image::BASE)];

/// Only errors reach the console: each byte costs an exit.
/// No device needs bounce buffers, which would take 64 MiB of a large guest.
const CMDLINE: &str = "quiet swiotlb=noforce";
const BLANK_DISK: &str = "blank.ext4";

/// The recipe for a template's root disk.
pub fn root_recipe(name: &str) -> Result<&'static Recipe> {
    let found = TEMPLATES.iter().find(|(known, _)| *known == name);
    found
        .map(|(_, recipe)| *recipe)
        .ok_or_else(|| Error::UnknownTemplate {
            name: name.into(),
            known: TEMPLATES
                .iter()
                .map(|(known, _)| known.to_string())
                .collect(),
        })
}

impl From<spacelet_image::Error> for Error {
    fn from(error: spacelet_image::Error) -> Self {
        Self::Build(Box::new(error))
    }
}

/// All that needs no KVM to make.
pub(crate) struct Parts {
    cache: Cache,
    shape: Shape,
    kernel: Entry,
    root: Entry,
    blank: Entry,
    pub(crate) disks: Disks,
}

impl Parts {
    pub(super) fn gather(
        home: &Home,
        name: &str,
        shape: Shape,
        progress: &dyn Fn(Progress),
    ) -> Result<Self> {
        let cache = home.cache();
        let root = cache.build(root_recipe(name)?, progress)?;
        let kernel = cache.build(&spacelet_guest_kernel::RECIPE, progress)?;
        let key = Key::new("blank-disk")
            .with(shape.disk.to_le_bytes())
            .with(env!("EMBEDDED_DIGEST"));
        let blank = cache.get_or_build(&key, progress, |folder| {
            spacelet_image::format_scratch_disk(&folder.join(BLANK_DISK), shape.disk)
        })?;
        let disks = Disks {
            root: open_part(root.path(), spacelet_image::ROOT_DISK)?,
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
        })
    }

    pub(crate) fn boot_config(&self, kernel: File) -> BootConfig {
        BootConfig::new(kernel)
            .cpus(self.shape.cpus)
            .memory(self.shape.memory)
    }

    /// A template whose sandboxes start from the kernel's first instruction.
    pub(crate) fn booting(&self, hypervisor: &Hypervisor) -> Result<Template> {
        let kernel = open_part(self.kernel.path(), spacelet_guest_kernel::IMAGE)?;
        let config = self
            .boot_config(kernel)
            .initrd(memory_file(&initramfs::build())?)
            .cmdline(CMDLINE);
        self.template(Zygote::booting(hypervisor, &self.disks, &config)?, None)
    }

    /// The template on the warm snapshot, which is taken first if it is missing or won't do.
    pub(super) fn warm(
        &self,
        hypervisor: &Hypervisor,
        progress: &dyn Fn(Progress),
    ) -> Result<Template> {
        let key = self.snapshot_key(hypervisor);
        let find_or_take = || {
            self.cache.get_or_build(&key, progress, |folder| {
                self.take_snapshot(hypervisor, folder, progress)
            })
        };
        let open = |entry: &Entry| {
            self.restoring(
                hypervisor,
                entry.path(),
                Some(authority::load(entry.path())?),
            )
        };
        let entry = find_or_take()?;
        match open(&entry) {
            Err(Error::Snapshot(_)) => {
                self.cache.discard(&entry)?;
                open(&find_or_take()?)
            }
            result => result,
        }
    }

    pub(crate) fn restoring(
        &self,
        hypervisor: &Hypervisor,
        folder: &Path,
        authority: Option<CertificateAuthority>,
    ) -> Result<Template> {
        let mut files = Vec::new();
        let snapshot = Snapshot::load(|name| {
            let file = open_part(folder, name)?;
            files.push(file.try_clone().during("open a snapshot")?);
            Ok(file)
        })?;
        snapshot.check_cpu(hypervisor)?;
        self.template(
            Zygote::restoring(hypervisor, &self.disks, &files)?,
            authority,
        )
    }

    fn template(
        &self,
        zygote: Arc<Zygote>,
        authority: Option<CertificateAuthority>,
    ) -> Result<Template> {
        Ok(Template {
            zygote,
            gateway: Gateway::start(authority)?,
            disk_size: self.shape.disk,
        })
    }

    fn snapshot_key(&self, hypervisor: &Hypervisor) -> Key {
        Key::new("snapshot")
            .with(snapshot::VERSION.to_le_bytes())
            .with(env!("EMBEDDED_DIGEST"))
            .with(self.kernel.id())
            .with(self.root.id())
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
    ) -> Result<()> {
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
        let sandbox = Sandbox::boot(&self.booting(hypervisor)?)?;
        step("starting the interpreters");
        sandbox.warm(authority::create(folder)?.certificate_pem())?;
        step("saving");
        sandbox.worker().save(&SnapshotFiles::create(folder, 1)?)?;
        progress(Progress::Finished);
        Ok(())
    }
}
