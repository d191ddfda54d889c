//! A template's files, as the saved descendants of its sandboxes will keep them.

use std::path::Path;
use std::sync::Arc;

use spacelet_error::{During, Result};
use spacelet_image::cache::Entry;
use spacelet_machine::snapshot::{MEMORY, layer_name, open_part};
use spacelet_protocol::VERSION;
use spacelet_worker::supervisor::Zygote;

use super::parts::BLANK_DISK;
use super::{Parts, Template, authority};
use crate::Snapshot;
use crate::network::Gateway;
use crate::saving::{Base, Heritage, Part, Stack};

impl Template {
    /// One whose sandboxes start from `heritage`.
    pub(crate) fn of(zygote: Arc<Zygote>, gateway: Arc<Gateway>, heritage: Heritage) -> Self {
        Self {
            zygote,
            gateway,
            disk_size: heritage.base.disk_size,
            pools: Arc::default(),
            snapshot_folder: None,
            heritage: Arc::new(heritage),
        }
    }
}

impl Parts {
    /// Of sandboxes that boot, or that are never copied.
    pub(super) fn bare_heritage(&self) -> Result<Heritage> {
        Ok(Heritage::original(self.base()?, Stack::default()))
    }

    /// Of sandboxes that restore `snapshot`, which is in `folder`. That is `entry`'s, if it is cached.
    pub(super) fn heritage(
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
