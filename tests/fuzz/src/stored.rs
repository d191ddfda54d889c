//! Stored files, with their checksums made valid. An input's first byte picks the kind.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use spacelet_devices::{
    Block, BlockState, Disk, FrozenLayer, LayerMap, PollableDevice, Serial, SerialState, Vsock,
    VsockState,
};
use spacelet_machine::snapshot::State;
use spacelet_vmm::fuzzing::{read_manifest, read_working_sets};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use crate::choices::Choices;
use crate::guest::Driver;
use crate::guest::block::header;
use crate::guest::vsock::{Guest, RECEIVE};
use crate::host::{Host, Line, edited, stored};
use crate::hostile::{HostileDriver, driver, memory_file, run_until_idle};
use crate::{Harness, scratch_folder};

/// Stored files, with their checksums made valid.
pub const STORED: Harness = Harness {
    check,
    seeds,
    // serde reserves up to 1 MiB for each list, and they nest.
    heap: 5 << 20,
};

const DISK_LEN: usize = 8192;
const ENVELOPE_LEN: usize = 16;
const WORKING_SETS: &[u8] = b"SPLTWSET\x01\0\0\0";

const KINDS: [fn(&[u8]) -> bool; 6] = [
    state,
    manifest,
    working_sets,
    |bytes| postcard::from_bytes(bytes).is_ok_and(check_map),
    |bytes| postcard::from_bytes(bytes).is_ok_and(|state| block(&state)),
    |bytes| postcard::from_bytes(bytes).is_ok_and(|state| vsock(&state)),
];

fn check(bytes: &[u8]) -> bool {
    let mut input = Choices(bytes);
    input.pick(&KINDS)(input.0)
}

fn with_checksum(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    if let Some((envelope, body)) = bytes.split_at_mut_checked(ENVELOPE_LEN) {
        envelope[12..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
    }
    bytes
}

fn state(bytes: &[u8]) -> bool {
    let read = |bytes: &[u8]| {
        let mut file = memory_file(&[]);
        let mut copy = Vec::new();
        let state = State::read(&memory_file(bytes)).ok()?;
        state.write(&file).ok()?;
        file.read_to_end(&mut copy).unwrap();
        Some((state, copy))
    };
    let Some((state, copy)) = read(&with_checksum(bytes)) else {
        return false;
    };
    assert!(read(&copy).unwrap().1 == copy);
    serial(&state.serial);
    vsock(&state.vsock);
    state.disks.iter().for_each(|disk| _ = block(&disk.device));
    true
}

fn manifest(bytes: &[u8]) -> bool {
    let Some((copy, names)) = read_manifest(&with_checksum(bytes)) else {
        return false;
    };
    let is_plain = |name: &String| Path::new(name).file_name() == Some(name.as_ref());
    assert!(
        names
            .iter()
            .all(|name| is_plain(name) && name.ends_with(".part"))
    );
    assert!(
        names.len() <= 64,
        "more files than a request for a worker carries"
    );
    assert_eq!(read_manifest(&copy), Some((copy, names)));
    true
}

/// The zygote walks each page of these.
fn working_sets(bytes: &[u8]) -> bool {
    let folder = scratch_folder();
    std::fs::write(folder.path().join("working-sets"), bytes).unwrap();
    let Some(lists) = read_working_sets(folder.path()) else {
        return false;
    };
    for runs in lists {
        assert!(
            runs.iter()
                .all(|run| run.start < run.end && run.end <= 1 << 24)
        );
        assert!(runs.into_iter().flatten().nth(16_384).is_none());
    }
    true
}

/// A map is accepted only if it fits, and a disk then reads just those bytes from the layer.
pub fn check_map(map: LayerMap) -> bool {
    let Ok(extents) = map.ranges(1 << 40) else {
        return false;
    };
    assert!(
        extents
            .iter()
            .all(|extent| extent.start < extent.end && extent.end <= 1 << 40)
    );
    assert!(extents.is_sorted_by(|one, next| one.end <= next.start));
    assert_eq!(LayerMap::from_ranges(extents.iter().cloned()), map);
    let fits = extents
        .last()
        .is_none_or(|last| last.end <= DISK_LEN as u64);
    let layer = FrozenLayer::new(memory_file(&[1; DISK_LEN]).into(), map);
    assert_eq!(layer.is_ok(), fits);
    if let Ok(layer) = layer {
        let mut expected = vec![0; DISK_LEN];
        for extent in &extents {
            expected[extent.start as usize..extent.end as usize].fill(1);
        }
        assert!(Driver::over(disk(Some(layer))).read(0, DISK_LEN) == Ok(expected));
    }
    true
}

fn disk(frozen: Option<FrozenLayer>) -> Disk {
    let base = memory_file(&[0; DISK_LEN]).into();
    Disk::layered(base, frozen, memory_file(&[]), u64::MAX).unwrap()
}

fn serial(state: &SerialState) {
    if let Ok(port) = Serial::restore(state, Box::new(std::io::sink()), Arc::<Line>::default()) {
        (0..8).for_each(|register| port.write(register, port.read(register)));
    }
}

/// A device that accepts `state` becomes idle, and then accepts its own saved state.
fn block(state: &BlockState) -> bool {
    let mut hostile = driver_with_a_request();
    if hostile.driver.restore(state, disk(None)).is_err() {
        return false;
    }
    if run_until_idle(&*hostile.driver.device).is_ok() {
        let state = hostile.driver.device.save();
        hostile.driver.restore(&state, disk(None)).unwrap();
    }
    true
}

fn driver_with_a_request() -> HostileDriver<Block> {
    let plain = &mut Choices(&[]);
    let driver = driver(|memory, line| Block::new(disk(None), "id", memory, line).unwrap());
    let mut hostile = HostileDriver::new(driver, plain);
    hostile.offer(0, &header(VIRTIO_BLK_T_IN, 1), [0, 513], plain);
    hostile
}

/// As [`block`], with buffers to receive in, and bytes that wait in the first streams' host ends.
fn vsock(state: &VsockState) -> bool {
    let host = Arc::<Host>::default();
    let plain = &mut Choices(&[]);
    let driver = driver(|memory, line| Vsock::new(host.clone(), memory, line).unwrap());
    let mut hostile = HostileDriver::new(driver, plain);
    (0..4).for_each(|_| hostile.offer(RECEIVE, &[], [0, 100], plain));
    let ends = [host.prepare(), host.prepare()];
    for mut end in &ends {
        end.write_all(&[1; 99]).unwrap();
    }
    let Driver { memory, line, .. } = hostile.driver;
    let restore = |state| Vsock::restore(state, host.clone(), memory.clone(), line.clone());
    let Ok(device) = restore(state) else {
        return false;
    };
    if device
        .process()
        .and_then(|()| run_until_idle(&device))
        .is_ok()
    {
        let state = stored(&device.save());
        restore(&state).unwrap();
    }
    true
}

fn seeds() -> Vec<Vec<u8>> {
    let mut guest = Guest::new();
    let (id, _host) = guest.connect();
    guest.write(id, b"hello");
    let mut vsock = guest.driver.device.save();
    for queue in 0..3 {
        vsock = edited(
            &vsock,
            &format!("/transport/queues/{queue}/position"),
            0.into(),
        );
    }
    let sets = vec![(vec![1u32..5, 600..700], vec![0u32..9, 512..1024]); 3];
    let bodies = [
        include_bytes!("../../../vmm/machine/src/snapshot/state-v1.golden").into(),
        include_bytes!("../../../vmm/src/saving/manifest-v1.golden").into(),
        postcard::to_extend(&sets, WORKING_SETS.to_vec()).unwrap(),
        postcard::to_stdvec(&LayerMap::from_ranges([0..512, 4096..5000])).unwrap(),
        postcard::to_stdvec(&driver_with_a_request().driver.device.save()).unwrap(),
        postcard::to_stdvec(&vsock).unwrap(),
    ];
    Vec::from_iter(
        (0..)
            .zip(bodies)
            .map(|(kind, body)| [vec![kind], body].concat()),
    )
}
