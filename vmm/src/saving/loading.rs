//! Opens and verifies a saved sandbox's parts, and makes a [`SandboxSource`] of them.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use rangemap::RangeSet;
use spacelet_error::{During, Result, SnapshotProblem};
use spacelet_machine::snapshot::State;
use spacelet_protocol::VERSION;
use spacelet_store::{Blob, BlobInfo, Entry};
use spacelet_worker::supervisor::{Disks, Zygote};

use super::layers::Layer;
use super::manifest::{Manifest, StoredLayer};
use super::zygote_cache::{Shared, ZygoteCache};
use super::{LayerStack, SandboxSource, SnapshotChain, TemplateBase};
use crate::embedded::ZYGOTE;
use crate::home::Home;
use crate::kernel::Kernel;
use crate::network::{Gateway, authority};
use crate::{CpuBaseline, Hypervisor, Jail};

/// A saved sandbox, which is locked against changes until this is dropped.
pub(super) struct Loader {
    pub(super) entry: Entry,
    /// The entry's folder, for error messages.
    pub(super) folder: PathBuf,
    pub(super) manifest: Manifest,
    pub(super) home: Home,
    pub(super) jail: Jail,
}

impl Loader {
    /// A source whose sandboxes continue from the saved state.
    pub(super) fn for_resume(&self, zygotes: &ZygoteCache) -> Result<SandboxSource> {
        let manifest = &self.manifest;
        if manifest.state.length == 0 {
            return Err(SnapshotProblem::OnlyDisk.into());
        }
        let state = self.part(&manifest.state)?;
        let cpu = State::read(state.file())?.cpu;
        let memory = self.stack(&manifest.memory)?;
        let disk = self.stack(&manifest.disk)?;
        // Verified even if a running zygote has its own files, so that damage is reported now and
        // not only after a restart.
        let base = Arc::new(self.base(manifest.base.memory.as_ref(), manifest.base.protocol)?);
        let shared = zygotes.get_or_start(&manifest.base, &self.jail, &base, || {
            let zygote = Zygote::without_guest(
                ZYGOTE,
                &Hypervisor::open()?,
                &self.disks(&base)?,
                base.memory_size,
                &self.jail,
            )?;
            Ok(Shared {
                base: base.clone(),
                zygote,
                gateway: start_gateway(&base)?,
            })
        })?;
        shared.zygote.hypervisor.cpu().check_compatible(&cpu)?;
        let chain = SnapshotChain::new(shared.base, memory, disk, Some(state)).with_index()?;
        Ok(SandboxSource::new(shared.zygote, shared.gateway, chain))
    }

    /// A source whose sandbox boots this release's kernel and guest-init on the saved disks.
    pub(super) fn for_boot(&self, baseline: Option<CpuBaseline>) -> Result<SandboxSource> {
        let base = self.base(None, VERSION)?;
        let disk = self.stack(&self.manifest.disk)?;
        let config = Kernel::built_in(&self.home.cache(), &|_| {})?
            .boot_config()?
            .cpus(base.cpus)
            .memory(base.memory_size);
        let zygote = Zygote::booting(
            ZYGOTE,
            &Hypervisor::open()?.with_baseline(baseline)?,
            &self.disks(&base)?,
            &config,
            &self.jail,
        )?;
        let gateway = start_gateway(&base)?;
        let chain = SnapshotChain::original(base, disk).with_index()?;
        Ok(SandboxSource::new(zygote, gateway, chain))
    }

    fn base(&self, memory: Option<&BlobInfo>, protocol: u32) -> Result<TemplateBase> {
        let stored = &self.manifest.base;
        let optional = |part: Option<&BlobInfo>| part.map(|info| self.part(info)).transpose();
        Ok(TemplateBase {
            cpus: stored.cpus,
            memory_size: stored.memory_size,
            disk_size: stored.blank.length,
            protocol,
            root: self.part(&stored.root)?,
            top: optional(stored.top.as_ref())?,
            blank: self.part(&stored.blank)?,
            memory: optional(memory)?,
            authority: optional(stored.authority.as_ref())?,
        })
    }

    fn disks(&self, base: &TemplateBase) -> Result<Disks> {
        let layer_folder = self.home.layer_folder();
        // The cache may have been deleted since the save.
        fs::create_dir_all(&layer_folder).during(format_args!("make {layer_folder:?}"))?;
        let top = base.top.as_ref().map(|top| top.file().try_clone());
        Ok(Disks {
            top: top.transpose().during("open the root disk")?,
            root: base.root.file().try_clone().during("open the root disk")?,
            blank: base
                .blank
                .file()
                .try_clone()
                .during("open the writable disk")?,
            layer_folder,
        })
    }

    fn stack(&self, layers: &[StoredLayer]) -> Result<LayerStack> {
        let layers = layers.iter().map(|layer| {
            let live = layer.live.ranges(layer.part.length);
            Ok(Layer {
                live: RangeSet::from_iter(live.map_err(|_| damaged(&layer.part))?),
                part: Arc::new(self.part(&layer.part)?),
                size: layer.size,
            })
        });
        layers.collect::<Result<_>>().map(LayerStack)
    }

    fn part(&self, info: &BlobInfo) -> Result<Blob> {
        let path = self.folder.join(&info.name);
        self.entry
            .open(info)
            .during(format_args!("open {path:?}"))?
            .ok_or_else(|| damaged(info).into())
    }
}

fn start_gateway(base: &TemplateBase) -> Result<Arc<Gateway>> {
    let authority = base
        .authority
        .as_ref()
        .map(|part| authority::read(part.file()));
    Gateway::new(authority.transpose()?)
}

fn damaged(part: &BlobInfo) -> SnapshotProblem {
    SnapshotProblem::Damaged(part.name.clone())
}
