//! All the files that a sandbox starts from.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use spacelet_error::Result;
use spacelet_machine::memory::memory_file;
use spacelet_worker::messages::Plan;
use spacelet_worker::supervisor::{Captured, Medium, Zygote, plan_file};

use super::stack::Layer;
use super::{Part, Stack};

/// What all descendants of one template share.
#[derive(Debug)]
pub(crate) struct Base {
    pub(crate) cpus: u8,
    pub(crate) memory_size: u64,
    pub(crate) disk_size: u64,
    /// The version that their guest-init speaks.
    pub(crate) protocol: u32,
    pub(crate) root: Part,
    pub(crate) blank: Part,
    /// `None` if the first of them was booted.
    pub(crate) memory: Option<Part>,
    pub(crate) authority: Option<Part>,
}

#[derive(Debug)]
pub(crate) struct Heritage {
    pub(crate) base: Arc<Base>,
    pub(crate) memory: Stack,
    pub(crate) disk: Stack,
    /// Of a captured machine.
    pub(super) state: Option<Part>,
    /// `None` if the zygote's own guest has these layers.
    plan: Option<File>,
}

impl Base {
    pub(crate) fn has_journal(&self) -> io::Result<bool> {
        spacelet_image::has_journal(&self.blank.file)
    }
}

impl Heritage {
    /// That of a zygote's own guest.
    pub(crate) fn original(base: Base, disk: Stack) -> Self {
        Self::new(Arc::new(base), Stack::default(), disk, None)
    }

    /// Readies it to be given to workers. Without a state, only its disk counts.
    pub(crate) fn with_plan(mut self) -> Result<Self> {
        let maps = |stack: &Stack| Vec::from_iter(stack.0.iter().map(Layer::map));
        let base = &self.base;
        self.plan = Some(plan_file(&Plan {
            shape: self.state.as_ref().map(|_| (base.cpus, base.memory_size)),
            has_base_memory: base.memory.is_some(),
            memory: (self.state.as_ref()).map_or_else(Vec::new, |_| maps(&self.memory)),
            disk: maps(&self.disk),
        })?);
        Ok(self)
    }

    pub(super) fn new(base: Arc<Base>, memory: Stack, disk: Stack, state: Option<Part>) -> Self {
        Self {
            base,
            memory,
            disk,
            state,
            plan: None,
        }
    }

    /// Whether it is a machine that was running, and waits to be woken.
    pub(crate) fn is_captured(&self) -> bool {
        self.state.is_some()
    }

    /// What a worker needs to take it on, unless its zygote has it already.
    pub(crate) fn files(&self) -> Option<Vec<BorrowedFd<'_>>> {
        let mut files = vec![self.plan.as_ref()?.as_fd()];
        let mut parts = Vec::new();
        if let Some(state) = &self.state {
            parts.push(state);
            parts.extend(&self.base.memory);
            parts.extend(self.memory.0.iter().map(|layer| &*layer.part));
        }
        parts.extend(self.disk.0.iter().map(|layer| &*layer.part));
        files.extend(parts.into_iter().map(|part| part.file.as_fd()));
        Some(files)
    }

    /// The same memory and disk with room for another layer, planned for a running worker.
    pub(crate) fn tidied(&self, zygote: &Zygote, medium: Medium) -> Result<Self> {
        let memory = self.memory.tidied("memory", || medium.create(zygote))?;
        let disk = self.disk.tidied("disk", || zygote.scratch_file())?;
        Self::new(self.base.clone(), memory, disk, None).with_plan()
    }

    /// What the captured sandbox now stands on, and what its copies do. Its other changes to
    /// memory stay private, so its next capture holds them again.
    pub(crate) fn divide(&self, captured: Captured) -> Result<(Self, Self)> {
        let (mut memory, mut disk) = (self.memory.clone(), self.disk.clone());
        memory.push(Part::fresh("memory", captured.growth.0)?, captured.growth.1);
        let own_memory = memory.clone();
        memory.push(Part::fresh("memory", captured.memory.0)?, captured.memory.1);
        disk.push(Part::fresh("disk", captured.disk.0)?, captured.disk.1);
        let state = Part::fresh("state", captured.state)?;
        Ok((
            Self::new(self.base.clone(), own_memory, disk.clone(), None),
            Self::new(self.base.clone(), memory, disk, Some(state)),
        ))
    }

    /// Its disk with `extents` of `top` laid over it. The empty state marks that there is no more.
    pub(crate) fn only_disk(&self, top: File, extents: Vec<Range<u64>>) -> Result<Self> {
        let mut disk = self.disk.clone();
        disk.push(Part::fresh("disk", top)?, extents);
        let state = Part::fresh("state", memory_file(&[])?)?;
        Ok(Self::new(
            self.base.clone(),
            Stack::default(),
            disk,
            Some(state),
        ))
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &Part> {
        let (base, layers) = (&self.base, self.memory.0.iter().chain(&self.disk.0));
        let optional = [&base.memory, &base.authority, &self.state];
        ([&base.root, &base.blank].into_iter())
            .chain(optional.into_iter().flatten())
            .chain(layers.map(|layer| &*layer.part))
    }
}
