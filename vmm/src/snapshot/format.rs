//! The state file.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use spacelet_devices::{BlockState, LayerMap, SerialState, VsockState};

use super::Envelope;
use crate::x86::{HostCpu, PlatformState, VcpuState};

/// Raised by any change to [`State`], or to what it holds.
pub(crate) const VERSION: u32 = 1;
pub(super) const ENVELOPE: Envelope = Envelope {
    file: super::STATE,
    magic: *b"SPLTSNAP",
    version: VERSION,
};

/// All of a machine but its memory and the data of its disks.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) cpu: HostCpu,
    pub(crate) memory_size: u64,
    pub(crate) vcpus: Vec<VcpuState>,
    pub(crate) platform: PlatformState,
    pub(crate) serial: SerialState,
    pub(crate) vsock: VsockState,
    pub(crate) disks: Vec<DiskState>,
    /// The largest runs of pages that hold only zeros.
    pub(crate) blank: Vec<Range<u32>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DiskState {
    pub(crate) device: BlockState,
    /// Which blocks the layer file holds, if the snapshot has one for this disk.
    pub(crate) layer: Option<LayerMap>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SnapshotProblem;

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
