//! The changes to a machine's memory or disk, as a bounded number of layers.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;
use spacelet_devices::LayerMap;
use spacelet_error::{During, Result};
use spacelet_machine::memory::sparse;
use spacelet_worker::supervisor::read_only;

use super::Part;

/// A tidy stack has at most this many, and a capture adds up to two.
const MOST_LAYERS: usize = 24;
/// So little overwritten data isn't worth a copy.
const TOLERATED_WASTE: u64 = 4 << 20;

/// Each byte is at its own offset in its layer's file, and no two layers hold the same one.
#[derive(Debug, Clone, Default)]
pub(crate) struct Stack(pub(super) Vec<Layer>);

#[derive(Debug, Clone)]
pub(super) struct Layer {
    pub(super) part: Arc<Part>,
    /// What no later layer has overwritten.
    pub(super) live: RangeSet<u64>,
    /// How many bytes it held at first.
    pub(super) size: u64,
}

impl Layer {
    pub(super) fn map(&self) -> LayerMap {
        LayerMap::of(self.live.iter().cloned())
    }

    fn live_bytes(&self) -> u64 {
        self.live.iter().map(|range| range.end - range.start).sum()
    }
}

impl Stack {
    /// The size of each layer's file, by a name that only that file has.
    pub(crate) fn files(&self) -> BTreeMap<String, u64> {
        let name = |part: &Part| {
            // A store has a copy of an unsettled part, under the same name.
            let suffix = if part.is_settled { "" } else { ".scratch" };
            format!("{}{suffix}", part.name)
        };
        (self.0.iter().map(|layer| (name(&layer.part), layer.size))).collect()
    }

    /// Lays `ranges` of `part` on top, and lets go of the layers that this hides.
    pub(crate) fn push(&mut self, part: Part, ranges: Vec<Range<u64>>) {
        for layer in &mut self.0 {
            ranges.iter().for_each(|it| layer.live.remove(it.clone()));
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

    /// The same contents in at most [`MOST_LAYERS`], which hold at most about twice as many bytes
    /// as are live. If that takes a new layer, its file comes from `create`.
    pub(super) fn tidied(&self, role: &str, create: impl FnOnce() -> Result<File>) -> Result<Self> {
        let (merged, kept) = self.choose();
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
                sparse::copy(&layer.part.file, layer.live.iter().cloned(), &file)?;
            }
            read_only(&file)
        };
        let file = fill().during(format_args!("merge the layers of a sandbox's {role}"))?;
        stack.push(Part::fresh(role, file)?, ranges);
        Ok(stack)
    }

    /// The layers to merge, and the rest.
    fn choose(&self) -> (Vec<Layer>, Vec<Layer>) {
        let stored: u64 = self.0.iter().map(|layer| layer.size).sum();
        let is_wasteful = stored > 2 * self.live_bytes() + TOLERATED_WASTE;
        let (mut merged, mut kept): (Vec<_>, Vec<_>) = (self.0.iter().cloned())
            .partition(|layer| is_wasteful && layer.size > 2 * layer.live_bytes());
        if kept.len() + usize::from(!merged.is_empty()) > MOST_LAYERS {
            // A layer joins only if it is at most as large as those before it together, so each
            // copy of a byte about doubles its layer, and large old layers stay where they are.
            kept.sort_by_cached_key(Layer::live_bytes);
            let (mut count, mut total) = (kept.len() + 1 - MOST_LAYERS, 0);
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

    fn scratch() -> Result<File> {
        Ok(tempfile::tempfile().unwrap())
    }

    fn push(stack: &mut Stack, units: Range<usize>, value: u8) {
        let (file, start) = (scratch().unwrap(), (units.start * UNIT) as u64);
        (file.write_all_at(&vec![value; units.len() * UNIT], start)).unwrap();
        let ranges = Vec::from_iter(std::iter::once(start..(units.end * UNIT) as u64));
        stack.push(Part::fresh("test", file).unwrap(), ranges);
    }

    /// The last byte of each unit.
    fn contents(stack: &Stack) -> Vec<Option<u8>> {
        let read = |offset| {
            let mut holders = stack.0.iter().filter(|it| it.live.contains(&offset));
            let (layer, mut byte) = (holders.next()?, [0]);
            assert!(holders.next().is_none());
            layer.part.file.read_exact_at(&mut byte, offset).unwrap();
            Some(byte[0])
        };
        Vec::from_iter((1..=UNITS).map(|unit| read((unit * UNIT) as u64 - 1)))
    }

    #[test]
    fn generations_match_the_model_in_bounded_room() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut stack, mut model) = (Stack::default(), vec![None; UNITS]);
        for _ in 0..150 {
            let length = [1, 3, rng.usize(1..100)][rng.usize(..3)];
            let start = rng.usize(..UNITS - length);
            let value = rng.u8(..8);
            push(&mut stack, start..start + length, value);
            model[start..start + length].fill(Some(value));
            stack = stack.tidied("test", scratch).unwrap();
            assert_eq!(contents(&stack), model);
            let stored: u64 = stack.0.iter().map(|layer| layer.size).sum();
            assert!(stack.0.len() <= MOST_LAYERS);
            assert!(stored <= 2 * stack.live_bytes() + TOLERATED_WASTE);
        }
    }

    #[test]
    fn a_large_old_layer_is_never_copied_for_small_changes() {
        let mut stack = Stack::default();
        push(&mut stack, 0..200, 1);
        let large = stack.0[0].part.clone();
        for unit in 200..UNITS {
            push(&mut stack, unit..unit + 1, 2);
            stack = stack.tidied("test", scratch).unwrap();
            assert!(stack.0.iter().any(|it| Arc::ptr_eq(&it.part, &large)));
        }
    }
}
