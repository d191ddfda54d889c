//! A disk: an immutable base, and the layers over it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use super::layer::{FrozenLayer, LayerMap, file_len, invalid_data};
use crate::virtio::Buffers;

pub const SECTOR_SIZE: u64 = 512;
/// The unit in which the top layer grows.
const BLOCK_SIZE: u64 = 4096;
const COPY_CHUNK_SIZE: usize = 256 << 10;

/// What a [`Block`](super::Block) device stores its data on.
///
/// It is as long as its base file, padded with zeros to a whole sector.
#[derive(Debug)]
pub struct Disk {
    base: Arc<File>,
    base_len: u64,
    /// The read-only layers, from the lowest to the uppermost.
    frozen: Vec<FrozenLayer>,
    top: Option<TopLayer>,
}

/// The writable layer.
#[derive(Debug)]
struct TopLayer {
    file: File,
    /// The byte ranges of the disk that the file holds.
    extents: RangeSet<u64>,
    /// The ranges that count against `cap`. They exceed `extents` after a failed write, which may
    /// still take space.
    charged: RangeSet<u64>,
    /// The most bytes that the file may hold.
    cap: u64,
    /// The bytes left under `cap`.
    bytes_left: u64,
}

impl Disk {
    /// A disk that refuses writes.
    pub fn read_only(base: Arc<File>) -> io::Result<Disk> {
        Ok(Self {
            base_len: file_len(&base)?,
            base,
            frozen: Vec::new(),
            top: None,
        })
    }

    /// A writable disk. Reads fall through `top`, then `frozen`, to `base`.
    ///
    /// Writes go to `top`, an empty file that is open for reading and writing, and grows sparsely
    /// in blocks of 4 KiB. A write that would take it past `cap` bytes gives the guest an I/O
    /// error. A write that fails on the host is a [`DeviceError`](crate::DeviceError).
    pub fn layered(
        base: Arc<File>,
        frozen: Option<FrozenLayer>,
        top: File,
        cap: u64,
    ) -> io::Result<Disk> {
        let mut disk = Self::read_only(base)?;
        disk.set_frozen_layers(Vec::from_iter(frozen))?;
        disk.top = Some(TopLayer::new(top, cap));
        Ok(disk)
    }

    pub(super) fn set_frozen_layers(&mut self, frozen: Vec<FrozenLayer>) -> io::Result<()> {
        if frozen
            .iter()
            .filter_map(|layer| layer.extents.last())
            .any(|last| last.end > self.len())
        {
            return Err(invalid_data("a disk layer is longer than its base"));
        }
        self.frozen = frozen;
        Ok(())
    }

    pub(super) fn top_layer_map(&self) -> LayerMap {
        LayerMap::from_ranges(self.top.iter().flat_map(|top| top.extents.iter().cloned()))
    }

    pub(super) fn freeze_top_layer(&mut self, next: File) {
        let next_top = self.top.as_ref().map(|top| TopLayer::new(next, top.cap));
        self.make_read_only();
        self.top = next_top;
    }

    pub(super) fn clear_top_layer(&mut self) -> io::Result<()> {
        let Some(top) = self.top.take_if(|top| !top.charged.is_empty()) else {
            return Ok(());
        };
        let top = self.top.insert(TopLayer::new(top.file, top.cap));
        top.file.set_len(0)
    }

    pub(super) fn make_read_only(&mut self) {
        if let Some(TopLayer { file, extents, .. }) = self.top.take() {
            self.frozen.push(FrozenLayer {
                file: file.into(),
                extents: extents.into(),
            });
        }
    }

    pub(super) fn reopen_last_frozen_layer(&mut self, file: File) {
        if let Some(layer) = self.frozen.last_mut() {
            layer.file = file.into();
        }
    }

    pub(super) fn len(&self) -> u64 {
        self.base_len.next_multiple_of(SECTOR_SIZE)
    }

    pub(super) fn is_writable(&self) -> bool {
        self.top.is_some()
    }

    pub(super) fn read(&self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        let range = self.checked_range(offset, buffers)?;
        let mut start = range.start;
        while start < range.end {
            let (file, end) = self.locate(start..range.end);
            let part = buffers.part((start - offset) as usize..(end - offset) as usize);
            match file {
                Some(file) => part.read_exact_at(file, start)?,
                None => part.copy_from(&[0; SECTOR_SIZE as usize]),
            }
            start = end;
        }
        Ok(())
    }

    pub(super) fn write(&mut self, offset: u64, buffers: &Buffers) -> io::Result<()> {
        let range = self.checked_range(offset, buffers)?;
        if range.is_empty() {
            return self.top().map(drop);
        }
        let first = self.block_at(range.start);
        let last = self.block_at(range.end - 1);
        self.top()?.charge(first.start..last.end)?;
        for block in [first, last] {
            if block.start < range.start || range.end < block.end {
                self.copy_up(block)?;
            }
        }
        self.top()?.write(range, buffers)
    }

    /// Writes all that differs from the base into `into`.
    pub(super) fn save_layer(&self, into: &File) -> io::Result<LayerMap> {
        let extents: RangeSet<u64> = self
            .layers()
            .flat_map(|(_, extents)| extents.iter().cloned())
            .collect();
        let mut chunk = vec![0; COPY_CHUNK_SIZE];
        for range in extents.iter() {
            for start in range.clone().step_by(COPY_CHUNK_SIZE) {
                let len = COPY_CHUNK_SIZE.min((range.end - start) as usize);
                let buffers = Buffers::from(&mut chunk[..len]);
                self.read(start, &buffers)?;
                buffers.write_all_at(into, start)?;
            }
        }
        Ok(LayerMap::from_ranges(extents))
    }

    fn top(&mut self) -> io::Result<&mut TopLayer> {
        self.top
            .as_mut()
            .ok_or(ErrorKind::ReadOnlyFilesystem.into())
    }

    /// The layers over the base, uppermost first.
    fn layers(&self) -> impl Iterator<Item = (&File, &RangeSet<u64>)> {
        let top = self.top.iter().map(|top| (&top.file, &top.extents));
        let frozen = self.frozen.iter().rev();
        top.chain(frozen.map(|layer| (&*layer.file, &*layer.extents)))
    }

    /// The file to read the start of `range` from, or `None` for padding, and the offset at which
    /// to stop reading from it.
    fn locate(&self, mut range: Range<u64>) -> (Option<&File>, u64) {
        for (file, extents) in self.layers() {
            match extents.overlapping(&range).next().cloned() {
                Some(extent) if extent.start <= range.start => {
                    return (Some(file), extent.end.min(range.end));
                }
                Some(extent) => range.end = extent.start,
                None => {}
            }
        }
        if range.start < self.base_len {
            (Some(&self.base), range.end.min(self.base_len))
        } else {
            (None, range.end)
        }
    }

    /// The bytes of the disk that a request covers. Fails if they go past the disk's end.
    fn checked_range(&self, offset: u64, buffers: &Buffers) -> io::Result<Range<u64>> {
        match offset.checked_add(buffers.len() as u64) {
            Some(end) if end <= self.len() => Ok(offset..end),
            _ => Err(ErrorKind::InvalidInput.into()),
        }
    }

    fn block_at(&self, offset: u64) -> Range<u64> {
        let start = offset - offset % BLOCK_SIZE;
        start..self.len().min(start + BLOCK_SIZE)
    }

    /// Brings a block into the top layer, so that part of it can be overwritten.
    fn copy_up(&mut self, block: Range<u64>) -> io::Result<()> {
        if self.top()?.extents.contains(&block.start) {
            return Ok(());
        }
        let mut bytes = [0; BLOCK_SIZE as usize];
        let buffers = Buffers::from(&mut bytes[..(block.end - block.start) as usize]);
        self.read(block.start, &buffers)?;
        self.top()?.write(block, &buffers)
    }
}

impl TopLayer {
    fn new(file: File, cap: u64) -> Self {
        Self {
            file,
            extents: RangeSet::new(),
            charged: RangeSet::new(),
            cap,
            bytes_left: cap,
        }
    }

    /// Counts against the cap those of `blocks` that are new to this layer.
    fn charge(&mut self, blocks: Range<u64>) -> io::Result<()> {
        let cost = self
            .charged
            .gaps(&blocks)
            .map(|gap| (gap.end - gap.start).next_multiple_of(BLOCK_SIZE))
            .sum();
        self.bytes_left = self
            .bytes_left
            .checked_sub(cost)
            .ok_or(ErrorKind::StorageFull)?;
        self.charged.insert(blocks);
        Ok(())
    }

    fn write(&mut self, range: Range<u64>, buffers: &Buffers) -> io::Result<()> {
        buffers.write_all_at(&self.file, range.start)?;
        self.extents.insert(range);
        Ok(())
    }
}
