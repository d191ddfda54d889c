//! What a worker takes over from an earlier sandbox, in place of the zygote's own guest.

use std::fs::File;

use spacelet_devices::FrozenLayer;
use spacelet_error::{During, Error, Result};
use spacelet_machine::snapshot::{Snapshot, State};

use super::seed::{Guest, Seed};
use crate::link::{next_file, read_enclosure};
use crate::messages::Plan;

pub(super) struct Inheritance {
    /// `None` if only the disk is handed down.
    pub(super) guest: Option<Guest>,
    pub(super) disk: Vec<FrozenLayer>,
}

impl Inheritance {
    /// Takes the files of a [`Plan`].
    pub(super) fn receive(seed: &Seed, mut files: impl Iterator<Item = File>) -> Result<Self> {
        let mut next = || next_file(&mut files);
        let plan: Plan = read_enclosure(&next()?).during("read a sandbox's layers")?;
        let mut guest = None;
        if let Some((cpus, memory_size)) = plan.shape {
            // Another worker wrote it, and could have asked for more.
            let state = State::read(&next()?)?;
            if (state.vcpus.len(), state.memory_size) != (cpus.into(), memory_size) {
                return Err(Error::invalid("the machine's state", "has another size"));
            }
            let base = plan.has_base_memory.then(&mut next).transpose()?;
            let snapshot = Snapshot::beneath_layers(state, base);
            let layers = plan.memory.into_iter().map(|map| Ok((next()?, map)));
            let layers = layers.collect::<Result<Vec<_>>>()?;
            let ram = match &seed.guest {
                // Only its own guest's descendants come to such a zygote, so it has their base.
                Guest::Restore(_, ram) => ram.clone(),
                Guest::Boot(_) => snapshot.map()?,
            };
            ram.lay(&layers).during("lay changes on guest memory")?;
            guest = Some(Guest::Restore(Box::new(snapshot), ram));
        }
        let disk = (plan.disk.into_iter())
            .map(|map| FrozenLayer::new(next()?.into(), map).during("read a disk's layer"));
        Ok(Self {
            guest,
            disk: disk.collect::<Result<_>>()?,
        })
    }
}
