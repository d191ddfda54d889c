//! The state file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use arrayvec::ArrayVec;
use serde::{Deserialize, Deserializer, Serialize};
use spacelet_devices::{BlockState, LayerMap, SerialState, VsockState};
use spacelet_error::{During, Result, SnapshotProblem};
use spacelet_store::Envelope;

use crate::arch::{GuestCpu, PlatformState, VcpuState};
use crate::config::{MAX_CPUS, MAX_DISKS, check_shape};
use crate::pages::Pages;

pub(super) const STATE: &str = "state";
const MAX_STATE_BYTES: u64 = 512 << 20;
/// The version of the state file. It is raised by any change to [`State`], or to what it holds.
pub const VERSION: u32 = 1;
const ENVELOPE: Envelope = Envelope {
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
    #[serde(deserialize_with = "bounded_vec::<_, _, { MAX_CPUS as usize }>")]
    pub vcpus: Vec<VcpuState>,
    pub(crate) platform: PlatformState,
    /// The serial port.
    pub serial: SerialState,
    /// The vsock device.
    pub vsock: VsockState,
    /// Each disk, in order.
    #[serde(deserialize_with = "bounded_vec::<_, _, MAX_DISKS>")]
    pub disks: Vec<DiskState>,
    /// The largest runs of pages that hold only zeros.
    pub zero_runs: Vec<Pages>,
}

/// One saved disk.
#[derive(Debug, Serialize, Deserialize)]
pub struct DiskState {
    /// The block device.
    pub device: BlockState,
    /// Which blocks the layer file holds, if the snapshot has one for this disk.
    pub layer: Option<LayerMap>,
}

impl State {
    /// Reads and checks a state file.
    pub fn read(file: &File) -> Result<Self> {
        let length = file.metadata().during("read a snapshot")?.len();
        if length > MAX_STATE_BYTES {
            return Err(SnapshotProblem::Foreign.into());
        }
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, 0)
            .during("read a snapshot")?;
        let state: Self = ENVELOPE.decode(&bytes)?;
        check_shape(state.vcpus.len() as u8, state.memory_size)
            .map_err(|_| SnapshotProblem::Damaged(STATE.into()))?;
        Ok(state)
    }

    /// Writes the state to an empty file.
    pub fn write(&self, file: &File) -> Result<()> {
        ENVELOPE
            .encode(self)
            .and_then(|bytes| file.write_all_at(&bytes, 0))
            .during("save the machine's state")
    }
}

/// Refuses a list of more than `MAX` items while it is decoded. An untrusted worker wrote the
/// file, and nine bytes of it can decode to a vCPU of 2 KiB.
fn bounded_vec<'de, D: Deserializer<'de>, T: Deserialize<'de>, const MAX: usize>(
    source: D,
) -> Result<Vec<T>, D::Error> {
    ArrayVec::<T, MAX>::deserialize(source).map(Vec::from_iter)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Result<String, SnapshotProblem> {
        Ok(ENVELOPE.decode(bytes)?)
    }

    const GOLDEN: &[u8] = b"SPLTSNAP\x01\0\0\0\x22\xe8\x94\xf9\x03abc";

    #[test]
    fn the_envelope_is_stable() {
        assert_eq!(ENVELOPE.encode(&"abc").unwrap(), GOLDEN);
        assert_eq!(decode(GOLDEN).unwrap(), "abc");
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
        assert_eq!(state.zero_runs, [100..200, 300..512]);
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
            ENVELOPE
                .decode::<State>(&ENVELOPE.encode(&state).unwrap())
                .is_ok()
        };
        let shapes = [(MAX_CPUS, MAX_DISKS), (MAX_CPUS + 1, 1), (1, MAX_DISKS + 1)];
        assert_eq!(shapes.map(decodes), [true, false, false]);
    }

    #[test]
    fn every_truncation_is_damage() {
        for length in 0..GOLDEN.len() {
            let damaged = Err(SnapshotProblem::Damaged("state".into()));
            assert_eq!(decode(&GOLDEN[..length]), damaged);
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
            assert_eq!(decode(&bytes), Err(expected));
        }
    }
}
