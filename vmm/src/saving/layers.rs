//! The changes to a machine's memory or disk, as a bounded number of layers.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;
use spacelet_devices::LayerMap;
use spacelet_error::{During, Result};
use spacelet_store::{Blob, sparse};
use spacelet_worker::supervisor::read_only;

use super::part;

/// The most layers in a compacted stack. A capture adds up to two more.
const MAX_LAYERS: usize = 24;
/// Less overwritten data than this isn't worth a merge.
const MAX_DEAD_BYTES: u64 = 4 << 20;

/// Each byte is at its own offset in its layer's file, and is live in at most one layer.
#[derive(Debug, Clone, Default)]
pub(crate) struct LayerStack(pub(super) Vec<Layer>);

#[derive(Debug, Clone)]
pub(super) struct Layer {
    pub(super) part: Arc<Blob>,
    /// The ranges that no later layer has overwritten.
    pub(super) live: RangeSet<u64>,
    /// How many bytes were live when the layer was made.
    pub(super) size: u64,
}

impl Layer {
    pub(super) fn map(&self) -> LayerMap {
        LayerMap::from_ranges(self.live.iter().cloned())
    }

    fn live_bytes(&self) -> u64 {
        self.live.iter().map(|range| range.end - range.start).sum()
    }
}

impl LayerStack {
    /// The size of each layer's file, by a name that only that file has.
    pub(crate) fn files(&self) -> BTreeMap<String, u64> {
        let name = |part: &Blob| {
            // A store has a copy of a temporary part, under the same name.
            let suffix = if part.is_durable() { "" } else { ".scratch" };
            format!("{}{suffix}", part.name())
        };
        self.0
            .iter()
            .map(|layer| (name(&layer.part), layer.size))
            .collect()
    }

    /// Adds `ranges` of `part` as the top layer, and drops the layers that are then wholly hidden.
    pub(crate) fn push(&mut self, part: Blob, ranges: Vec<Range<u64>>) {
        for layer in &mut self.0 {
            for range in &ranges {
                layer.live.remove(range.clone());
            }
        }
        self.0.push(Layer {
            part: Arc::new(part),
            size: ranges.iter().map(|range| range.end - range.start).sum(),
            live: RangeSet::from_iter(ranges),
        });
        self.0.retain(|layer| !layer.live.is_empty());
    }

    pub(crate) fn live_bytes(&self) -> u64 {
        self.0.iter().map(Layer::live_bytes).sum()
    }

    /// The same contents in at most [`MAX_LAYERS`], which hold at most about twice as many bytes
    /// as are live. If that takes a new layer, its file comes from `create`.
    pub(super) fn compacted(
        &self,
        role: &str,
        create: impl FnOnce() -> Result<File>,
    ) -> Result<Self> {
        let (merged, kept) = self.partition_for_merge();
        let mut stack = Self(kept);
        if merged.is_empty() {
            return Ok(stack);
        }
        let file = create()?;
        let ranges = merged.iter().flat_map(|layer| layer.live.iter().cloned());
        let ranges = Vec::from_iter(RangeSet::from_iter(ranges));
        let fill = || {
            file.set_len(ranges.last().map_or(0, |last| last.end))?;
            for layer in &merged {
                sparse::copy(layer.part.file(), layer.live.iter().cloned(), &file)?;
            }
            read_only(&file)
        };
        let file = fill().during(format_args!("merge the layers of a sandbox's {role}"))?;
        stack.push(part::temporary(role, file)?, ranges);
        Ok(stack)
    }

    /// The layers to merge, and the rest.
    fn partition_for_merge(&self) -> (Vec<Layer>, Vec<Layer>) {
        let stored: u64 = self.0.iter().map(|layer| layer.size).sum();
        let is_wasteful = stored > 2 * self.live_bytes() + MAX_DEAD_BYTES;
        let (mut merged, mut kept): (Vec<_>, Vec<_>) = self
            .0
            .iter()
            .cloned()
            .partition(|layer| is_wasteful && layer.size > 2 * layer.live_bytes());
        if kept.len() + usize::from(!merged.is_empty()) > MAX_LAYERS {
            // A layer is merged only if it is no larger than all smaller layers together. So each
            // copy of a byte about doubles its layer, and large old layers stay where they are.
            kept.sort_by_cached_key(Layer::live_bytes);
            let mut count = kept.len() + 1 - MAX_LAYERS;
            let mut total = 0;
            for (index, layer) in kept.iter().enumerate() {
                if layer.live_bytes() <= total {
                    count = count.max(index + 1);
                }
                total += layer.live_bytes();
            }
            merged.extend(kept.drain(..count));
        }
        (merged, kept)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    const UNIT: usize = 64 << 10;
    const UNITS: usize = 256;

    fn temporary_file() -> Result<File> {
        Ok(tempfile::tempfile().unwrap())
    }

    fn push(stack: &mut LayerStack, units: Range<usize>, value: u8) {
        let file = temporary_file().unwrap();
        let start = (units.start * UNIT) as u64;
        file.write_all_at(&vec![value; units.len() * UNIT], start)
            .unwrap();
        let ranges = Vec::from_iter(std::iter::once(start..(units.end * UNIT) as u64));
        stack.push(part::temporary("test", file).unwrap(), ranges);
    }

    /// The last byte of each unit.
    fn contents(stack: &LayerStack) -> Vec<Option<u8>> {
        let read = |offset| {
            let mut holders = stack.0.iter().filter(|layer| layer.live.contains(&offset));
            let layer = holders.next()?;
            let mut byte = [0];
            assert!(holders.next().is_none());
            layer.part.file().read_exact_at(&mut byte, offset).unwrap();
            Some(byte[0])
        };
        Vec::from_iter((1..=UNITS).map(|unit| read((unit * UNIT) as u64 - 1)))
    }

    #[test]
    fn generations_match_the_model_in_bounded_space() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut stack = LayerStack::default();
        let mut model = vec![None; UNITS];
        for _ in 0..150 {
            let length = [1, 3, rng.usize(1..100)][rng.usize(..3)];
            let start = rng.usize(..UNITS - length);
            let value = rng.u8(..8);
            push(&mut stack, start..start + length, value);
            model[start..start + length].fill(Some(value));
            stack = stack.compacted("test", temporary_file).unwrap();
            assert_eq!(contents(&stack), model);
            let stored: u64 = stack.0.iter().map(|layer| layer.size).sum();
            assert!(stack.0.len() <= MAX_LAYERS);
            assert!(stored <= 2 * stack.live_bytes() + MAX_DEAD_BYTES);
        }
    }

    #[test]
    fn a_large_old_layer_is_never_copied_for_small_changes() {
        let mut stack = LayerStack::default();
        push(&mut stack, 0..200, 1);
        let large = stack.0[0].part.clone();
        for unit in 200..UNITS {
            push(&mut stack, unit..unit + 1, 2);
            stack = stack.compacted("test", temporary_file).unwrap();
            assert!(stack.0.iter().any(|layer| Arc::ptr_eq(&layer.part, &large)));
        }
    }
}
