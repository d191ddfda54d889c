//! Turns a saved sandbox's folder back into an origin for sandboxes.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::{Arc, Mutex, Weak};

use rangemap::RangeSet;
use spacelet_error::{During, Result, SnapshotProblem, lock};
use spacelet_machine::snapshot::State;
use spacelet_protocol::VERSION;
use spacelet_store::checksum;
use spacelet_worker::supervisor::{Disks, Zygote};

use super::folder::{Folder, is_whole};
use super::manifest::{Manifest, StoredBase, StoredLayer, StoredPart};
use super::stack::Layer;
use super::{Base, Heritage, Origin, Part, Stack};
use crate::embedded::ZYGOTE;
use crate::home::Home;
use crate::kernel::own_kernel;
use crate::network::{Gateway, authority};
use crate::{Hypervisor, Jail};

/// The helper process and the threads of each base that is in use, for its relatives to share.
#[derive(Debug, Default)]
pub(super) struct Families(Mutex<HashMap<(StoredBase, Jail), Family>>);

#[derive(Debug)]
struct Family {
    base: Weak<Base>,
    zygote: Weak<Zygote>,
    gateway: Weak<Gateway>,
}

type Members = (Arc<Base>, Arc<Zygote>, Arc<Gateway>);

impl Families {
    /// Lets the sandboxes saved with `key` be resumed on what `origin` has started.
    pub(super) fn offer(&self, key: &StoredBase, origin: &Origin) {
        let base = origin.heritage.base.clone();
        let members = (base, origin.zygote.clone(), origin.gateway.clone());
        let _ = self.find_or((key.clone(), origin.zygote.jail.clone()), || Ok(members));
    }

    fn find_or(
        &self,
        key: (StoredBase, Jail),
        found: impl FnOnce() -> Result<Members>,
    ) -> Result<Members> {
        let mut all = lock(&self.0);
        all.retain(|_, family| family.base.strong_count() > 0);
        let upgrade = |it: &Family| {
            Some((
                it.base.upgrade()?,
                it.zygote.upgrade()?,
                it.gateway.upgrade()?,
            ))
        };
        let members = all
            .get(&key)
            .and_then(upgrade)
            .filter(|it| is_sound(&it.0))
            .map_or_else(found, Ok)?;
        let family = Family {
            base: Arc::downgrade(&members.0),
            zygote: Arc::downgrade(&members.1),
            gateway: Arc::downgrade(&members.2),
        };
        all.insert(key, family);
        Ok(members)
    }
}

/// A saved sandbox, which nobody can change meanwhile.
pub(super) struct Loader {
    pub(super) folder: Folder,
    pub(super) manifest: Manifest,
    pub(super) home: Home,
    pub(super) jail: Jail,
}

impl Loader {
    /// Its sandboxes go on where the saved one was.
    pub(super) fn restoring(&self, families: &Families) -> Result<Origin> {
        let manifest = &self.manifest;
        if manifest.state.length == 0 {
            return Err(SnapshotProblem::OnlyDisk.into());
        }
        let state = self.part(&manifest.state)?;
        let cpu = State::read(&state.file)?.cpu;
        let (memory, disk) = (self.stack(&manifest.memory)?, self.stack(&manifest.disk)?);
        // Checked even if a family has files of its own, so that the next process holds no surprise.
        let base = self.base(manifest.base.memory.as_ref(), manifest.base.protocol)?;
        let (base, zygote, gateway) =
            families.find_or((manifest.base.clone(), self.jail.clone()), || {
                let zygote = Zygote::for_heirs(
                    ZYGOTE,
                    &Hypervisor::open()?,
                    &self.disks(&base)?,
                    base.memory_size,
                    &self.jail,
                )?;
                let gateway = gateway(&base)?;
                Ok((Arc::new(base), zygote, gateway))
            })?;
        zygote.hypervisor.cpu().can_stand_in_for(&cpu)?;
        let heritage = Heritage::new(base, memory, disk, Some(state)).with_plan()?;
        Ok(Origin::new(zygote, gateway, heritage))
    }

    /// Its sandbox boots this release's kernel and guest-init on the saved disks.
    pub(super) fn booting(&self) -> Result<Origin> {
        let (base, disk) = (self.base(None, VERSION)?, self.stack(&self.manifest.disk)?);
        let config = own_kernel(&self.home)?
            .cpus(base.cpus)
            .memory(base.memory_size);
        let zygote = Zygote::booting(
            ZYGOTE,
            &Hypervisor::open()?,
            &self.disks(&base)?,
            &config,
            &self.jail,
        )?;
        let gateway = gateway(&base)?;
        let heritage = Heritage::original(base, disk).with_plan()?;
        Ok(Origin::new(zygote, gateway, heritage))
    }

    fn base(&self, memory: Option<&StoredPart>, protocol: u32) -> Result<Base> {
        let stored = &self.manifest.base;
        let optional = |part: Option<&StoredPart>| part.map(|it| self.part(it)).transpose();
        Ok(Base {
            cpus: stored.cpus,
            memory_size: stored.memory_size,
            disk_size: stored.blank.length,
            protocol,
            root: self.part(&stored.root)?,
            blank: self.part(&stored.blank)?,
            memory: optional(memory)?,
            authority: optional(stored.authority.as_ref())?,
        })
    }

    fn disks(&self, base: &Base) -> Result<Disks> {
        let layer_folder = self.home.layer_folder();
        // The cache may have been deleted since the save.
        std::fs::create_dir_all(&layer_folder).during(format_args!("make {layer_folder:?}"))?;
        Ok(Disks {
            root: base.root.file.try_clone().during("open the root disk")?,
            blank: (base.blank.file.try_clone()).during("open the writable disk")?,
            layer_folder,
        })
    }

    fn stack(&self, layers: &[StoredLayer]) -> Result<Stack> {
        let layers = layers.iter().map(|layer| {
            let live = layer.live.ranges(layer.part.length);
            Ok(Layer {
                live: RangeSet::from_iter(live.map_err(|_| damaged(&layer.part))?),
                part: Arc::new(self.part(&layer.part)?),
                size: layer.size,
            })
        });
        layers.collect::<Result<_>>().map(Stack)
    }

    fn part(&self, stored: &StoredPart) -> Result<Part> {
        let path = self.folder.path.join(&stored.name);
        let open = || {
            let file = self.folder.open(&stored.name)?;
            let is_whole = is_whole(&file, stored.length, stored.checksum)?;
            std::io::Result::Ok(is_whole.then_some(file))
        };
        match open() {
            Ok(Some(file)) => Ok(Part::settled(
                stored.name.clone(),
                file,
                Some(stored.checksum),
            )),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(error).during(format_args!("open {path:?}"))
            }
            _ => Err(damaged(stored).into()),
        }
    }
}

/// A family's files need not be the store's, and may have been harmed since it began.
fn is_sound(base: &Base) -> bool {
    let mut parts = [&base.root, &base.blank].into_iter().chain(&base.memory);
    parts.all(|part| {
        part.checksum()
            .and_then(|sum| checksum::verify(&part.file, sum))
            .unwrap_or(false)
    })
}

fn gateway(base: &Base) -> Result<Arc<Gateway>> {
    let authority = base.authority.as_ref();
    Gateway::start(authority.map(|it| authority::read(&it.file)).transpose()?)
}

fn damaged(part: &StoredPart) -> SnapshotProblem {
    SnapshotProblem::Damaged(part.name.clone())
}
