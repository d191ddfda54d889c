//! The state file: a magic, a version and a CRC-32 of the body, then the body in postcard.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use spacelet_devices::{BlockState, LayerMap, SerialState, VsockState};

use crate::SnapshotProblem;
use crate::x86::{HostCpu, PlatformState, VcpuState};

const MAGIC: [u8; 8] = *b"SPLTSNAP";
/// Raised by any change to [`State`], or to what it holds.
pub(crate) const VERSION: u32 = 1;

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
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct DiskState {
    pub(crate) device: BlockState,
    /// Which blocks the layer file holds, if the disk is writable.
    pub(crate) layer: Option<LayerMap>,
}

pub(super) fn encode(state: &impl Serialize) -> postcard::Result<Vec<u8>> {
    let body = postcard::to_stdvec(state)?;
    let checksum = crc32fast::hash(&body).to_le_bytes();
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), &checksum, &body].concat())
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, SnapshotProblem> {
    let damaged = || SnapshotProblem::Damaged(super::STATE.into());
    if bytes.iter().zip(MAGIC).any(|(byte, magic)| *byte != magic) {
        return Err(SnapshotProblem::Foreign);
    }
    let rest = bytes.get(MAGIC.len()..).ok_or_else(damaged)?;
    let (version, rest) = rest.split_first_chunk().ok_or_else(damaged)?;
    match u32::from_le_bytes(*version) {
        VERSION => {}
        other => return Err(SnapshotProblem::Version(other)),
    }
    // KVM's structs are silently padded or cut when decoded, so only this can catch damage.
    let (checksum, body) = rest.split_first_chunk().ok_or_else(damaged)?;
    if crc32fast::hash(body).to_le_bytes() != *checksum {
        return Err(damaged());
    }
    postcard::from_bytes(body).map_err(|_| damaged())
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &[u8] = b"SPLTSNAP\x01\0\0\0\x22\xe8\x94\xf9\x03abc";

    #[test]
    fn the_envelope_is_stable() {
        assert_eq!(encode(&"abc").unwrap(), GOLDEN);
        assert_eq!(decode::<String>(GOLDEN).unwrap(), "abc");
    }

    /// Saved from a guest of a few instructions, with 2 vCPUs, 2 MiB and a writable disk.
    #[test]
    fn a_state_file_of_version_1_is_read_whole() {
        let stored = include_bytes!("state-v1.golden");
        let state: State = decode(stored).unwrap();
        assert_eq!(
            (state.vcpus.len(), state.memory_size, state.disks.len()),
            (2, 2 << 20, 1)
        );
        assert!(encode(&state).unwrap() == stored);
    }

    #[test]
    fn every_truncation_is_damage() {
        for length in 0..GOLDEN.len() {
            let damaged = Err(SnapshotProblem::Damaged("state".into()));
            assert_eq!(decode::<String>(&GOLDEN[..length]), damaged);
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
            assert_eq!(decode::<String>(&bytes), Err(expected));
        }
    }
}
