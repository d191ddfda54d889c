//! The block device's queue and requests.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use spacelet_devices::{Block, DeviceError, Disk, FrozenLayer};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use crate::Harness;
use crate::choices::{Choices, random_seeds};
use crate::guest::block::header;
use crate::host::stored;
use crate::hostile::{HostileDriver, driver, memory_file};

/// The block device's queue and requests.
pub const BLOCK: Harness = Harness {
    check,
    seeds: random_seeds,
    heap: 4 << 20,
};

/// The base disk, which ends inside a sector.
const BASE: &[u8] = &[0xb5; 5 * 4096 + 700];
const SECTORS: u64 = BASE.len().div_ceil(512) as u64;
/// The most bytes that the top layer may hold.
const MAX_TOP_BYTES: u64 = 4 * 4096;

struct Files {
    base: Arc<File>,
    /// `None` for a read-only disk.
    top: Option<File>,
}

impl Files {
    fn disk(&mut self, frozen: Option<FrozenLayer>) -> Disk {
        match &mut self.top {
            Some(top) => {
                *top = memory_file(&[]);
                Disk::layered(
                    self.base.clone(),
                    frozen,
                    top.try_clone().unwrap(),
                    MAX_TOP_BYTES,
                )
            }
            None => Disk::read_only(self.base.clone()),
        }
        .unwrap()
    }
}

fn check(bytes: &[u8]) -> bool {
    let mut input = Choices(bytes);
    let mut files = Files {
        base: memory_file(BASE).into(),
        top: (input.below(4) < 3).then(|| memory_file(&[])),
    };
    let driver = driver(|memory, line| Block::new(files.disk(None), "id", memory, line).unwrap());
    let mut hostile = HostileDriver::new(driver, &mut input);
    let mut result = Ok(());
    while result.is_ok() && !input.is_empty() {
        result = step(&mut hostile, &mut files, &mut input);
    }
    let result = result.and_then(|()| hostile.kick(0));

    let mut base = vec![0; BASE.len() + 1];
    let len = files.base.read_at(&mut base, 0).unwrap();
    assert!(base[..len] == *BASE, "the base changed");
    let held = hostile
        .driver
        .device
        .top_layer_map()
        .ranges(SECTORS * 512)
        .unwrap();
    assert!(
        held.iter()
            .map(|range| range.end - range.start)
            .sum::<u64>()
            <= MAX_TOP_BYTES
    );
    let top_len = files.top.map_or(0, |top| top.metadata().unwrap().len());
    assert_eq!(top_len, held.last().map_or(0, |last| last.end));
    result.is_ok() && hostile.finished[0] > 0
}

fn step(
    hostile: &mut HostileDriver<Block>,
    files: &mut Files,
    input: &mut Choices<'_>,
) -> Result<(), DeviceError> {
    match input.below(32) {
        0..18 => request(hostile, input),
        18..27 => hostile.kick(0)?,
        27..30 => hostile.corrupt_queue(input),
        30 => hostile.restart(input),
        _ => {
            let state = hostile.driver.device.save();
            let layer = memory_file(&[]);
            let map = hostile.driver.device.save_layer(&layer).unwrap();
            let disk = files.disk(Some(FrozenLayer::new(layer.into(), stored(&map)).unwrap()));
            hostile.driver.restore(&state, disk).unwrap();
            hostile.run_checked(|_| Ok(()))?;
        }
    }
    Ok(())
}

fn request(hostile: &mut HostileDriver<Block>, input: &mut Choices<'_>) {
    let kinds = [
        VIRTIO_BLK_T_IN,
        VIRTIO_BLK_T_OUT,
        VIRTIO_BLK_T_FLUSH,
        VIRTIO_BLK_T_GET_ID,
    ];
    let kind = input.mostly(&kinds.map(u64::from), 4) as u32;
    let sector = input.below(SECTORS as usize + 2) as u64;
    let sector = input.mostly(&[sector, sector, sector, u64::MAX / 512], 8);
    let len = input.mostly(&[512, 1024, 4096, 8704, 0, 20], 2);
    let lens = if (kind == VIRTIO_BLK_T_OUT) != input.rarely() {
        [len, 1]
    } else {
        [0, len + 1]
    };
    hostile.offer(0, &header(kind, sector), lens, input);
}
