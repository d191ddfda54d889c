//! The block device's queue and requests.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use spacelet_devices::{Block, Disk, Fault, FrozenLayer};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};

use crate::Harness;
use crate::choices::{Choices, random_seeds};
use crate::guest::block::header;
use crate::host::stored;
use crate::rogue::{Rogue, driver, memory_file};

/// The block device's queue and requests.
pub const BLOCK: Harness = Harness {
    check,
    seeds: random_seeds,
    heap: 4 << 20,
};

/// It ends inside a sector.
const BASE: &[u8] = &[0xb5; 5 * 4096 + 700];
const SECTORS: u64 = BASE.len().div_ceil(512) as u64;
const CAP: u64 = 4 * 4096;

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
                Disk::layered(self.base.clone(), frozen, top.try_clone().unwrap(), CAP)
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
    let mut rogue = Rogue::new(driver, &mut input);
    let mut result = Ok(());
    while result.is_ok() && !input.is_spent() {
        result = step(&mut rogue, &mut files, &mut input);
    }
    let result = result.and_then(|()| rogue.kick(0));

    let mut base = vec![0; BASE.len() + 1];
    let len = files.base.read_at(&mut base, 0).unwrap();
    assert!(base[..len] == *BASE, "the base changed");
    let held = rogue.driver.device.top_map().ranges(SECTORS * 512).unwrap();
    assert!(held.iter().map(|it| it.end - it.start).sum::<u64>() <= CAP);
    let top_len = files.top.map_or(0, |top| top.metadata().unwrap().len());
    assert_eq!(top_len, held.last().map_or(0, |last| last.end));
    result.is_ok() && rogue.finished[0] > 0
}

fn step(rogue: &mut Rogue<Block>, files: &mut Files, input: &mut Choices<'_>) -> Result<(), Fault> {
    match input.below(32) {
        0..18 => request(rogue, input),
        18..27 => rogue.kick(0)?,
        27..30 => rogue.vandalize(input),
        30 => rogue.restart(input),
        _ => {
            let (state, layer) = (rogue.driver.device.save(), memory_file(&[]));
            let map = rogue.driver.device.save_layer(&layer).unwrap();
            let disk = files.disk(Some(FrozenLayer::new(layer.into(), stored(&map)).unwrap()));
            rogue.driver.restore(&state, disk).unwrap();
            rogue.watch(|_| Ok(()))?;
        }
    }
    Ok(())
}

fn request(rogue: &mut Rogue<Block>, input: &mut Choices<'_>) {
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
    let lens = match (kind == VIRTIO_BLK_T_OUT) != input.rarely() {
        true => [len, 1],
        false => [0, len + 1],
    };
    rogue.offer(0, &header(kind, sector), lens, input);
}
