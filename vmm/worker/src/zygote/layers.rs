//! Loads the layers of an earlier sandbox, which take the place of the zygote's own guest.

use std::fs::File;

use spacelet_devices::{FrozenLayer, LayerMap};
use spacelet_error::{During, Error, Result};
use spacelet_machine::memory::Ram;
use spacelet_machine::snapshot::{Snapshot, State};

use super::config::Guest;
use crate::ipc::read_value;
use crate::messages::{LayerFiles, LayerIndex};

pub(super) struct Layers {
    /// `None` if there are only layers of the disk.
    pub(super) guest: Option<Guest>,
    pub(super) disk: Vec<FrozenLayer>,
}

impl Layers {
    /// The layers of memory are applied to what `base_memory` returns.
    pub(super) fn load(
        files: LayerFiles,
        base_memory: impl FnOnce(&Snapshot) -> Result<Ram>,
    ) -> Result<Self> {
        let index: LayerIndex = read_value(&files.index).during("read a sandbox's layers")?;
        let mut guest = None;
        if let Some(state) = files.state {
            // Another worker wrote the state, and could have asked for a larger machine.
            let state = State::read(&state)?;
            if index.shape != Some((state.vcpus.len() as u8, state.memory_size)) {
                return Err(Error::invalid("the machine's state", "has another size"));
            }
            let snapshot = Snapshot::from_state(state, files.base_memory);
            let ram = base_memory(&snapshot)?;
            ram.apply_layers(&with_maps(files.memory, index.memory)?)
                .during("lay changes on guest memory")?;
            guest = Some(Guest::Restore(Box::new(snapshot), ram));
        }
        let disk = with_maps(files.disk, index.disk)?
            .into_iter()
            .map(|(file, map)| FrozenLayer::new(file.into(), map).during("read a disk's layer"))
            .collect::<Result<_>>()?;
        Ok(Self { guest, disk })
    }
}

fn with_maps(files: Vec<File>, maps: Vec<LayerMap>) -> Result<Vec<(File, LayerMap)>> {
    if files.len() != maps.len() {
        return Err(Error::invalid(
            "the index of layers",
            "does not match their files",
        ));
    }
    Ok(files.into_iter().zip(maps).collect())
}
