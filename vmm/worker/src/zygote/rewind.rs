//! Keeps what a worker's guest started from, in order to go back to it.

use std::fs::File;

use spacelet_error::{During, Error, Result};
use spacelet_machine::memory::{MemoryBaseline, PageMap, RestoredMemory};
use spacelet_machine::{Snapshot, Vm};

use super::config::Guest;
use super::layers::Layers;
use crate::messages::LayerFiles;

pub(super) struct RewindPoint {
    /// The state of a guest that started from layers, and not from the zygote's snapshot.
    copy: Option<Box<Snapshot>>,
    baseline: MemoryBaseline,
}

impl RewindPoint {
    /// `layers` are those that the worker was spawned from.
    pub(super) fn new(
        zygote_guest: &Guest,
        layers: Option<LayerFiles>,
        page_map: File,
    ) -> Result<Self> {
        let load = |files| Layers::load(files, |copy| zygote_guest.map_base_memory(copy));
        let (copy, ram) = match layers
            .map(load)
            .transpose()?
            .and_then(|layers| layers.guest)
        {
            Some(Guest::Restore(copy, ram)) => (Some(copy), ram),
            _ => (None, snapshot_of(None, zygote_guest)?.map()?),
        };
        let zero_runs = &snapshot_of(copy.as_deref(), zygote_guest)?
            .state()
            .zero_runs;
        let baseline =
            MemoryBaseline::new(ram, zero_runs, PageMap(page_map)).during("read the page map")?;
        Ok(Self { copy, baseline })
    }

    pub(super) fn rewind(
        &self,
        zygote_guest: &Guest,
        vm: &Vm,
        memory: &RestoredMemory,
    ) -> Result<()> {
        let snapshot = snapshot_of(self.copy.as_deref(), zygote_guest)?;
        vm.rewind(snapshot.state(), &self.baseline, memory)
    }
}

fn snapshot_of<'a>(copy: Option<&'a Snapshot>, zygote_guest: &'a Guest) -> Result<&'a Snapshot> {
    match (copy, zygote_guest) {
        (Some(copy), _) => Ok(copy),
        (None, Guest::Restore(snapshot, _)) => Ok(snapshot),
        (None, Guest::Boot(_)) => Err(Error::invalid("the guest", "has no snapshot to go back to")),
    }
}
