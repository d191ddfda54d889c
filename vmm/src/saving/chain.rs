//! The files that a sandbox starts from: its template's, and the layers on top of them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use spacelet_error::Result;
use spacelet_machine::memory::memory_file;
use spacelet_store::Blob;
use spacelet_worker::messages::{LayerFiles, LayerIndex};
use spacelet_worker::supervisor::{Captured, FileBacking, Zygote, layer_index_file};

use super::layers::Layer;
use super::{LayerStack, part};

/// What all descendants of one template share.
#[derive(Debug)]
pub(crate) struct TemplateBase {
    pub(crate) cpus: u8,
    pub(crate) memory_size: u64,
    pub(crate) disk_size: u64,
    /// The protocol version that their guest-init speaks.
    pub(crate) protocol: u32,
    pub(crate) root: Blob,
    /// The template's changes to `root`.
    pub(crate) top: Option<Blob>,
    pub(crate) blank: Blob,
    /// The warm snapshot's memory. `None` if the first sandbox was booted.
    pub(crate) memory: Option<Blob>,
    pub(crate) authority: Option<Blob>,
}

/// A template's files, and the layers of memory and disk that earlier captures have added.
#[derive(Debug)]
pub(crate) struct SnapshotChain {
    pub(crate) base: Arc<TemplateBase>,
    pub(crate) memory: LayerStack,
    pub(crate) disk: LayerStack,
    /// The vCPUs and devices of a captured machine.
    pub(super) state: Option<Blob>,
    /// Tells a worker how to map the layers. `None` if the zygote's own guest has them.
    index: Option<File>,
}

impl TemplateBase {
    pub(crate) fn has_journal(&self) -> io::Result<bool> {
        spacelet_image::has_journal(self.blank.file())
    }

    /// Whether the disks and the memory still have their checksums. `verified` has the same parts,
    /// and a file that is also one of those is not checked again. Over 9p that check would read the
    /// whole file once its template is removed, since its record is looked up by the removed name.
    pub(super) fn is_intact(&self, verified: &Self) -> bool {
        let mut pairs = [(&self.root, &verified.root), (&self.blank, &verified.blank)]
            .into_iter()
            .chain(self.top.iter().zip(&verified.top))
            .chain(self.memory.iter().zip(&verified.memory));
        pairs.all(|(part, other)| is_same_file(part, other) || part.is_intact().unwrap_or(false))
    }
}

impl SnapshotChain {
    /// The chain of a zygote's own guest, which has never been captured.
    pub(crate) fn original(base: TemplateBase, disk: LayerStack) -> Self {
        Self::new(Arc::new(base), LayerStack::default(), disk, None)
    }

    /// Adds the index that a worker needs. Without a state, the index covers only the disk.
    pub(crate) fn with_index(mut self) -> Result<Self> {
        let maps = |stack: &LayerStack| stack.0.iter().map(Layer::map).collect();
        let (shape, memory) = if self.is_captured() {
            (
                Some((self.base.cpus, self.base.memory_size)),
                maps(&self.memory),
            )
        } else {
            (None, Vec::new())
        };
        self.index = Some(layer_index_file(&LayerIndex {
            shape,
            memory,
            disk: maps(&self.disk),
        })?);
        Ok(self)
    }

    pub(super) fn new(
        base: Arc<TemplateBase>,
        memory: LayerStack,
        disk: LayerStack,
        state: Option<Blob>,
    ) -> Self {
        Self {
            base,
            memory,
            disk,
            state,
            index: None,
        }
    }

    /// Whether this is a paused machine, which continues rather than boots.
    pub(crate) fn is_captured(&self) -> bool {
        self.state.is_some()
    }

    /// The files that a worker maps. `None` if its zygote has them already.
    pub(crate) fn files(&self) -> Option<LayerFiles<BorrowedFd<'_>>> {
        let mut files = LayerFiles {
            index: self.index.as_ref()?.as_fd(),
            state: None,
            base_memory: None,
            memory: Vec::new(),
            disk: descriptors(&self.disk),
        };
        if let Some(state) = &self.state {
            files.state = Some(state.file().as_fd());
            files.base_memory = self.base.memory.as_ref().map(|part| part.file().as_fd());
            files.memory = descriptors(&self.memory);
        }
        Some(files)
    }

    /// The same memory and disk, compacted so that another layer fits, with an index for a running
    /// worker.
    pub(crate) fn compacted(&self, zygote: &Zygote, backing: FileBacking) -> Result<Self> {
        let memory = self.memory.compacted("memory", || backing.create(zygote))?;
        let disk = self.disk.compacted("disk", || zygote.scratch_file())?;
        Self::new(self.base.clone(), memory, disk, None).with_index()
    }

    /// Returns the captured sandbox's new chain, and the chain of its copies. The pages in
    /// `captured.memory` stay private to the sandbox, so its next capture holds them again.
    pub(crate) fn split_capture(&self, captured: Captured) -> Result<(Self, Self)> {
        let mut memory = self.memory.clone();
        let mut disk = self.disk.clone();
        memory.push(
            part::temporary("memory", captured.zero_fill.0)?,
            captured.zero_fill.1,
        );
        let own_memory = memory.clone();
        memory.push(
            part::temporary("memory", captured.memory.0)?,
            captured.memory.1,
        );
        disk.push(part::temporary("disk", captured.disk.0)?, captured.disk.1);
        let state = part::temporary("state", captured.state)?;
        Ok((
            Self::new(self.base.clone(), own_memory, disk.clone(), None),
            Self::new(self.base.clone(), memory, disk, Some(state)),
        ))
    }

    /// The disk alone, with `extents` of `top` as a new layer. An empty state marks it as
    /// disk-only.
    pub(crate) fn disk_only(&self, top: File, extents: Vec<Range<u64>>) -> Result<Self> {
        let mut disk = self.disk.clone();
        disk.push(part::temporary("disk", top)?, extents);
        let state = part::temporary("state", memory_file(&[])?)?;
        Ok(Self::new(
            self.base.clone(),
            LayerStack::default(),
            disk,
            Some(state),
        ))
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &Blob> {
        let layers = self.memory.0.iter().chain(&self.disk.0);
        [&self.base.root, &self.base.blank]
            .into_iter()
            .chain(&self.base.top)
            .chain(&self.base.memory)
            .chain(&self.base.authority)
            .chain(&self.state)
            .chain(layers.map(|layer| &*layer.part))
    }
}

fn descriptors(stack: &LayerStack) -> Vec<BorrowedFd<'_>> {
    stack
        .0
        .iter()
        .map(|layer| layer.part.file().as_fd())
        .collect()
}

fn is_same_file(left: &Blob, right: &Blob) -> bool {
    match (left.file().metadata(), right.file().metadata()) {
        (Ok(left), Ok(right)) => left.dev() == right.dev() && left.ino() == right.ino(),
        _ => false,
    }
}
