//! The state file.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use spacelet_devices::{BlockState, LayerMap, SerialState, VsockState};

use super::Envelope;
use crate::arch::{GuestCpu, PlatformState, VcpuState};
use crate::config::{MAX_CPUS, MAX_DISKS};

pub(super) const STATE: &str = "state";
/// Raised by any change to [`State`], or to what it holds.
pub const VERSION: u32 = 1;
pub(super) const ENVELOPE: Envelope = Envelope {
    file: STATE,
    magic: *b"SPLTSNAP",
    version: VERSION,
};

/// All of a machine but its memory and the data of its disks.
#[derive(Debug, Serialize, Deserialize)]
pub struct State {
    /// The CPU that the guest was told it has.
    pub cpu: GuestCpu,
    /// The memory in bytes.
    pub memory_size: u64,
    /// Each vCPU's registers.
    #[serde(deserialize_with = "at_most::<_, _, { MAX_CPUS as usize }>")]
    pub vcpus: Vec<VcpuState>,
    pub(crate) platform: PlatformState,
    /// The serial port.
    pub serial: SerialState,
    /// The vsock device.
    pub vsock: VsockState,
    /// Each disk, in order.
    #[serde(deserialize_with = "at_most::<_, _, MAX_DISKS>")]
    pub disks: Vec<DiskState>,
    /// The largest runs of pages that hold only zeros.
    pub blank: Vec<Range<u32>>,
}

/// One saved disk.
#[derive(Debug, Serialize, Deserialize)]
pub struct DiskState {
    /// The block device.
    pub device: BlockState,
    /// Which blocks the layer file holds, if the snapshot has one for this disk.
    pub layer: Option<LayerMap>,
}

/// Refuses a longer list before it is built. A worker wrote it, and nine bytes make a vCPU of 2 KiB.
fn at_most<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MOST: usize>(
    source: D,
) -> Result<Vec<T>, D::Error> {
    struct List<T>(usize, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for List<T> {
        type Value = Vec<T>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(formatter, "at most {} items", self.0)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Vec<T>, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = source.next_element()? {
                if items.len() == self.0 {
                    return Err(A::Error::invalid_length(self.0 + 1, &self));
                }
                items.push(item);
            }
            Ok(items)
        }
    }

    source.deserialize_seq(List(MOST, PhantomData))
}

#[cfg(test)]
mod tests {
    use spacelet_error::SnapshotProblem;

    use super::*;

    const GOLDEN: &[u8] = b"SPLTSNAP\x01\0\0\0\x22\xe8\x94\xf9\x03abc";

    #[test]
    fn the_envelope_is_stable() {
        assert_eq!(ENVELOPE.encode(&"abc").unwrap(), GOLDEN);
        assert_eq!(ENVELOPE.decode::<String>(GOLDEN).unwrap(), "abc");
    }

    /// Saved from a guest of a few instructions, with 2 vCPUs, 2 MiB and a writable disk.
    #[test]
    fn a_state_file_of_version_1_is_read_whole() {
        let stored = include_bytes!("state-v1.golden");
        let state: State = ENVELOPE.decode(stored).unwrap();
        assert_eq!(
            (state.vcpus.len(), state.memory_size, state.disks.len()),
            (2, 2 << 20, 1)
        );
        assert_eq!(state.blank, [100..200, 300..512]);
        assert!(ENVELOPE.encode(&state).unwrap() == stored);
    }

    #[test]
    fn more_vcpus_or_disks_than_a_machine_can_have_are_not_decoded() {
        let golden = || {
            ENVELOPE
                .decode::<State>(include_bytes!("state-v1.golden"))
                .unwrap()
        };
        let decodes = |(cpus, disks)| {
            let state = State {
                vcpus: Vec::from_iter((0..cpus).map(|_| golden().vcpus.remove(0))),
                disks: Vec::from_iter((0..disks).map(|_| golden().disks.remove(0))),
                ..golden()
            };
            (ENVELOPE.decode::<State>(&ENVELOPE.encode(&state).unwrap())).is_ok()
        };
        let shapes = [(MAX_CPUS, MAX_DISKS), (MAX_CPUS + 1, 1), (1, MAX_DISKS + 1)];
        assert_eq!(shapes.map(decodes), [true, false, false]);
    }

    #[test]
    fn every_truncation_is_damage() {
        for length in 0..GOLDEN.len() {
            let damaged = Err(SnapshotProblem::Damaged("state".into()));
            assert_eq!(ENVELOPE.decode::<String>(&GOLDEN[..length]), damaged);
        }
    }

    #[test]
    fn every_flipped_bit_is_named() {
        for bit in 0..GOLDEN.len() * 8 {
            let mut bytes = GOLDEN.to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            let expected = match bit / 8 {
                0..8 => SnapshotProblem::Foreign,
                8..12 => SnapshotProblem::Version(1 ^ 1 << (bit - 64)),
                _ => SnapshotProblem::Damaged("state".into()),
            };
            assert_eq!(ENVELOPE.decode::<String>(&bytes), Err(expected));
        }
    }
}
