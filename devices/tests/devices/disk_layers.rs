//! Disks with layers, against a model that is one array of bytes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use serde_json::json;
use spacelet_devices::{Block, DeviceError, Disk, FrozenLayer, LayerMap, PollableDevice};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_OUT;

use crate::guest::Driver;
use crate::guest::block::{IOERR, OK, writable_disk};
use crate::guest::queue::Part;
use crate::host::{edited, empty_file, file_of, random_bytes, stored};

fn freeze(driver: &Driver<Block>) -> FrozenLayer {
    let file = empty_file();
    let map = driver.device.save_layer(&file).unwrap();
    FrozenLayer::new(Arc::new(file), stored(&map)).unwrap()
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn generations_of_layers_match_the_model() {
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let sectors = rng.usize(700..1400);
        let original = random_bytes(seed, sectors * 512);
        let base = file_of(&original);
        let mut model = original.clone();
        let cap = rng.usize(20..200);
        let layered = |frozen, top: &File| {
            let top = top.try_clone().unwrap();
            Disk::layered(base.clone(), frozen, top, cap as u64 * 4096).unwrap()
        };
        // The files beneath the device, as a supervisor keeps them.
        let mut top = empty_file();
        let mut stack = Vec::new();
        let mut driver = Driver::over(layered(None, &top));
        let mut allocated = BTreeSet::new();
        for _ in 0..600 {
            let first = rng.usize(..sectors);
            let count = [1, 8, rng.usize(1..200)][rng.usize(..3)].min(sectors - first);
            let bytes = &mut model[first * 512..][..count * 512];
            match rng.usize(..40) {
                0 => {
                    let state = driver.device.save();
                    let frozen = freeze(&driver);
                    top = empty_file();
                    stack = vec![frozen.clone()];
                    driver.restore(&state, layered(Some(frozen), &top)).unwrap();
                    allocated.clear();
                }
                1 => drop(freeze(&driver)),
                2 | 3 => {
                    let file = std::mem::replace(&mut top, empty_file());
                    stack.push(
                        FrozenLayer::new(file.into(), driver.device.top_layer_map()).unwrap(),
                    );
                    driver.device.freeze_top_layer(top.try_clone().unwrap());
                    allocated.clear();
                }
                4 => {
                    stack = vec![freeze(&driver)];
                    driver.device.set_frozen_layers(stack.clone()).unwrap();
                }
                5 => driver.device.set_frozen_layers(stack.clone()).unwrap(),
                6..16 => {
                    let data = random_bytes(rng.u64(..), bytes.len());
                    let needed = &allocated | &(first / 8..(first + count).div_ceil(8)).collect();
                    let fits = needed.len() <= cap;
                    assert_eq!(
                        driver.write(first as u64, &data),
                        if fits { OK } else { IOERR }
                    );
                    if fits {
                        allocated = needed;
                        bytes.copy_from_slice(&data);
                    }
                }
                _ => assert!(
                    driver.read(first as u64, bytes.len()).unwrap() == bytes,
                    "seed {seed}"
                ),
            }
        }
        assert!(contents(&base) == original);
    }
}

#[test]
fn clones_of_one_layer_do_not_see_each_other() {
    let base = file_of(&[0; 8192]);
    let over =
        |frozen| Driver::over(Disk::layered(base.clone(), frozen, empty_file(), 8192).unwrap());
    let mut parent = over(None);
    assert_eq!(parent.write(0, &[1; 1024]), OK);
    let frozen = freeze(&parent);
    let mut first = over(Some(frozen.clone()));
    let mut second = over(Some(frozen));
    assert_eq!(parent.write(0, &[2; 512]), OK);
    assert_eq!(first.write(1, &[3; 512]), OK);
    assert_eq!(first.read(0, 1024), Ok([[1; 512], [3; 512]].concat()));
    assert_eq!(second.read(0, 1024), Ok(vec![1; 1024]));
}

#[test]
fn a_map_grows_with_extents_and_not_with_the_disk() {
    let base = file_of(&[]);
    base.set_len(1 << 40).unwrap();
    let mut driver = Driver::over(Disk::layered(base, None, empty_file(), u64::MAX).unwrap());
    let far = 1 << 30;
    for sector in (0..800).step_by(8).chain([far]) {
        assert_eq!(driver.write(sector, &[1; 4096]), OK);
    }
    assert_eq!(
        driver.read(far - 1, 1024),
        Ok([[0; 512], [1; 512]].concat())
    );
    let map = driver.device.save_layer(&empty_file()).unwrap();
    assert!(postcard::to_stdvec(&map).unwrap().len() < 20);
}

#[test]
fn a_full_host_disk_is_a_fault_and_the_request_is_not_completed() {
    for (sector, len) in [(0, 4096), (9, 512)] {
        let full = File::options().read(true).write(true).open("/dev/full");
        let disk = Disk::layered(file_of(&[1; 8192]), None, full.unwrap(), u64::MAX);
        let mut driver = Driver::over(disk.unwrap());
        driver.submit(VIRTIO_BLK_T_OUT, sector, Part::Readable(&vec![2; len]));
        let fault = driver.device.process();
        assert!(
            matches!(fault, Err(DeviceError::Storage(cause)) if cause.kind() == ErrorKind::StorageFull)
        );
        assert!(driver.queues[0].collect().is_empty());
    }
}

#[test]
fn a_base_that_has_shrunk_fails_the_read() {
    let base = file_of(&[1; 8192]);
    let mut driver = Driver::over(Disk::read_only(base.clone()).unwrap());
    base.set_len(5000).unwrap();
    assert_eq!(driver.read(0, 8192), Err(IOERR));
}

#[test]
fn a_layer_must_fit_its_file_and_its_base() {
    for extents in [
        json!([[0, 4097]]),
        json!([[0, 0]]),
        json!([[0, 1], [u64::MAX, 2]]),
    ] {
        let map = edited(&LayerMap::default(), "/extents", extents);
        assert!(FrozenLayer::new(file_of(&[0; 4096]), map).is_err());
    }
    let mut driver = Driver::over(writable_disk(&[0; 8192]));
    assert_eq!(driver.write(8, &[1; 512]), OK);
    assert!(Disk::layered(file_of(&[0; 4096]), Some(freeze(&driver)), empty_file(), 0).is_err());
}
