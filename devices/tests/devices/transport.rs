//! The rules of virtio-mmio and its queues, shown on a block device.

use serde_json::json;
use spacelet_devices::{Block, DeviceError, MMIO_SIZE, MmioDevice, PollableDevice};
use virtio_bindings::virtio_mmio::*;

use crate::guest::block::{header, writable_disk};
use crate::guest::queue::{FIRST_BUFFER, INDIRECT, NEXT, Part, SIZE, WRITE};
use crate::guest::{ACKNOWLEDGE_AND_DRIVER, DRIVER_OK, Driver, EVENT_IDX, FEATURES_OK, MEMORY_LEN};
use crate::host::{edited, is_ready, random_bytes, run_until_idle};

fn driver() -> Driver<Block> {
    Driver::over(writable_disk(&random_bytes(0, 4096)))
}

fn fault_for(descriptors: &[(u64, u32, u16, u16)]) -> DeviceError {
    let mut driver = driver();
    let queue = &mut driver.queues[0];
    for (index, &descriptor) in descriptors.iter().enumerate() {
        queue.describe(queue.descriptors, index as u16, descriptor);
    }
    queue.publish(0);
    driver.device.process().unwrap_err()
}

#[test]
fn identifies_itself_as_a_modern_device() {
    let driver = driver();
    let identity = [0, 4, 8].map(|register| driver.get(register));
    assert_eq!(identity, [0x7472_6976, 2, 2]);
    let wanted = 1 << 32 | 1 << 28 | EVENT_IDX;
    assert_eq!(driver.offered_features() & wanted, wanted);
}

#[test]
fn refuses_legacy_drivers_and_features_it_never_offered() {
    let driver = driver();
    let offered = driver.offered_features();
    for features in [offered & !(1 << 32), offered | 1 << 34] {
        assert!(!driver.negotiate(features));
        assert!(driver.try_set(VIRTIO_MMIO_STATUS, DRIVER_OK).is_err());
    }
}

#[test]
fn refuses_to_activate_an_invalid_queue() {
    let settings = [
        (VIRTIO_MMIO_QUEUE_NUM, 0),
        (VIRTIO_MMIO_QUEUE_NUM, 3),
        (VIRTIO_MMIO_QUEUE_NUM, 512),
        (VIRTIO_MMIO_QUEUE_NUM, 0x1_0100),
        (VIRTIO_MMIO_QUEUE_READY, 0),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 8),
        (VIRTIO_MMIO_QUEUE_DESC_HIGH, u32::MAX),
        (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, 1),
        (VIRTIO_MMIO_QUEUE_USED_LOW, MEMORY_LEN as u32 - 16),
    ];
    let mut driver = driver();
    for (register, value) in settings {
        driver.prepare(driver.offered_features());
        driver.set(VIRTIO_MMIO_QUEUE_SEL, 0);
        driver.set(register, value);
        let result = driver.try_set(VIRTIO_MMIO_STATUS, DRIVER_OK);
        assert!(
            matches!(result, Err(DeviceError::Queue(_))),
            "{register:#x} = {value}"
        );
        assert_eq!(driver.get(VIRTIO_MMIO_STATUS), FEATURES_OK);
    }
}

#[test]
fn settings_stay_fixed_after_activation() {
    let mut driver = driver();
    driver.set(VIRTIO_MMIO_QUEUE_SEL, 0);
    for (register, value) in [
        (VIRTIO_MMIO_QUEUE_NUM, 2),
        (VIRTIO_MMIO_QUEUE_READY, 0),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 0),
        (VIRTIO_MMIO_QUEUE_AVAIL_LOW, 0),
        (VIRTIO_MMIO_QUEUE_USED_HIGH, 1),
        (VIRTIO_MMIO_DRIVER_FEATURES, 0),
        (VIRTIO_MMIO_STATUS, ACKNOWLEDGE_AND_DRIVER),
    ] {
        let result = driver.try_set(register, value);
        assert!(
            matches!(result, Err(DeviceError::Register { .. })),
            "{register:#x}"
        );
    }
    assert_eq!(driver.read(0, 4096), Ok(random_bytes(0, 4096)));
}

#[test]
fn works_after_a_reset_after_any_register_traffic() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut driver = driver();
    for _ in 0..50_000 {
        let offset = [4 * rng.u64(..0x44), rng.u64(..MMIO_SIZE)][rng.usize(..2)];
        let value = [0, 1, rng.u64(..16), rng.u64(..)][rng.usize(..4)];
        let data = &mut value.to_le_bytes()[..[4, 4, 4, 0, 1, 8][rng.usize(..6)]];
        let _ = driver.device.write(offset, data);
        let _ = driver.device.process();
        driver.device.read(offset, data);
    }
    driver.start();
    assert_eq!(driver.read(0, 4096), Ok(random_bytes(0, 4096)));
}

#[test]
fn faults_on_more_entries_than_the_queue_holds() {
    let mut driver = driver();
    (0..=SIZE).for_each(|_| driver.queues[0].publish(0));
    assert!(matches!(
        driver.device.process(),
        Err(DeviceError::Queue(_))
    ));
}

#[test]
fn faults_on_a_head_outside_the_table() {
    let mut driver = driver();
    driver.queues[0].publish(SIZE);
    assert!(matches!(
        driver.device.process(),
        Err(DeviceError::Request(_))
    ));
}

#[test]
fn faults_on_chains_that_it_cannot_follow() {
    let at = FIRST_BUFFER;
    let head = (at, 16, NEXT, 1);
    let table = driver().queues[0].descriptors;
    let huge = (1..=40).map(|index| (0, 128 << 20, WRITE | NEXT, index + 1));
    let huge = [vec![head], huge.collect(), vec![(at, 1, WRITE, 0)]].concat();
    let cases: [(&[_], _); 9] = [
        (&[head, (at, 1, WRITE | NEXT, 1)], "loops"),
        (&[head, (at, 1, WRITE | NEXT, SIZE)], "broken"),
        (&huge, "4 GiB"),
        (&[(table, 16, INDIRECT, 0)], "broken"),
        (&[(at, 17, INDIRECT, 0)], "broken"),
        (&[(MEMORY_LEN, 16, INDIRECT, 0)], "broken"),
        (&[head, (MEMORY_LEN - 1, 2, WRITE, 0)], "outside"),
        (&[head, (u64::MAX, 2, WRITE, 0)], "outside"),
        (
            &[(at, 1, WRITE | NEXT, 1), (at, 16, 0, 0)],
            "after a writable",
        ),
    ];
    for (descriptors, cause) in cases {
        let fault = fault_for(descriptors).to_string();
        assert!(fault.contains(cause), "{descriptors:?}: {fault}");
    }
}

#[test]
fn an_indirect_table_holds_no_more_than_a_queue() {
    for (len, allowed) in [(SIZE, true), (SIZE + 1, false)] {
        let mut driver = driver();
        let flush = header(4, 0);
        let mut parts = vec![Part::Readable(&flush)];
        parts.resize_with(len.into(), || Part::Writable(1));
        driver.queues[0].offer(&parts, true);
        assert_eq!(driver.device.process().is_ok(), allowed);
    }
}

#[test]
fn notifications_and_interrupts_continue_after_the_indices_wrap() {
    for without in [0, EVENT_IDX] {
        let mut driver = driver();
        driver.start_with(driver.offered_features() & !without);
        // 64 requests end a batch just as the queue runs empty.
        for batch in [1, 64, 65, 256].into_iter().cycle().take(700) {
            (0..batch).for_each(|_| driver.submit(4, 0, Part::Writable(0)));
            assert_eq!(driver.completions().len(), batch);
        }
    }
}

#[test]
fn interrupts_once_until_the_driver_asks_again() {
    let mut driver = driver();
    for _ in 0..10 {
        driver.submit(4, 0, Part::Writable(0));
        run_until_idle(&*driver.device);
    }
    assert_eq!(driver.line.take(), 1);
}

#[test]
fn restore_repeats_an_interrupt_that_the_guest_had_not_seen() {
    let mut driver = driver();
    driver.submit(0, 0, Part::Writable(512));
    run_until_idle(&*driver.device);
    assert_eq!(driver.line.take(), 1);
    let state = driver.device.save();
    driver.restore(&state, writable_disk(&[0; 4096])).unwrap();
    assert_eq!(
        driver.line.take(),
        0,
        "the controller may not be restored yet"
    );
    assert_eq!(driver.outcome().0, random_bytes(0, 512));
}

#[test]
fn restore_checks_the_transport() {
    let mut driver = driver();
    let state = driver.device.save();
    for (field, value) in [
        ("queues", json!([])),
        ("queues/0/size", json!(0)),
        ("queues/0/size", json!(1024)),
        ("queues/0/ready", json!(false)),
        ("queues/0/descriptors", json!(1)),
        ("queues/0/used", json!(MEMORY_LEN)),
        ("driver_features", json!(u64::MAX)),
        ("status", json!(4)),
    ] {
        let state = edited(&state, &format!("/transport/{field}"), value);
        let result = driver.restore(&state, writable_disk(&[0; 4096]));
        assert!(matches!(result, Err(DeviceError::State(_))), "{field}");
    }
}

#[test]
fn a_setup_goes_on_after_a_restore() {
    let mut driver = driver();
    driver.prepare(driver.offered_features());
    let state = driver.device.save();
    driver.restore(&state, writable_disk(&[7; 4096])).unwrap();
    assert!(!is_ready(&*driver.device));
    driver.set(VIRTIO_MMIO_STATUS, DRIVER_OK);
    assert_eq!(driver.read(1, 512), Ok(vec![7; 512]));
}
