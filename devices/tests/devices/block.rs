//! Block requests.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use spacelet_devices::{Block, DeviceError, Disk, PollableDevice};
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_QUEUE_NOTIFY};
use vm_memory::{Bytes, GuestAddress};

use crate::guest::block::{IOERR, OK, UNSUPPORTED, header, writable_disk};
use crate::guest::queue::{NEXT, Part, WRITE};
use crate::guest::{Driver, memory};
use crate::host::{DeviceThread, Line, file_of, is_ready, random_bytes, run_until_idle};

const DISK_LEN: usize = 1 << 20;
const SECTORS: u64 = DISK_LEN as u64 / 512;

fn driver() -> Driver<Block> {
    Driver::over(writable_disk(&random_bytes(0, DISK_LEN)))
}

#[test]
fn a_read_only_disk_says_so_and_refuses_writes() {
    let mut read_only = Driver::over(Disk::read_only(file_of(&[1; 1024])).unwrap());
    assert_ne!(read_only.offered_features() & 1 << VIRTIO_BLK_F_RO, 0);
    assert_eq!(driver().offered_features() & 1 << VIRTIO_BLK_F_RO, 0);
    assert_eq!(read_only.write(0, &[2; 512]), IOERR);
    assert_eq!(read_only.read(0, 1024), Ok(vec![1; 1024]));
}

#[test]
fn a_base_is_padded_to_a_whole_sector() {
    let mut driver = Driver::over(writable_disk(&[1; 513]));
    assert_eq!(driver.get(VIRTIO_MMIO_CONFIG), 2);
    assert_eq!(driver.read(1, 512), Ok([&[1][..], &[0; 511]].concat()));
}

#[test]
fn answers_flush_and_get_id_and_reports_other_requests_as_unsupported() {
    let mut driver = driver();
    driver.submit(VIRTIO_BLK_T_FLUSH, 0, Part::Writable(0));
    assert_eq!(driver.outcome(), (vec![], OK));
    driver.submit(VIRTIO_BLK_T_GET_ID, 0, Part::Writable(20));
    assert_eq!(driver.outcome(), ([&b"root"[..], &[0; 16]].concat(), OK));
    driver.submit(VIRTIO_BLK_T_GET_ID, 0, Part::Writable(2));
    assert_eq!(driver.outcome(), (b"ro".to_vec(), OK));
    driver.submit(VIRTIO_BLK_T_DISCARD, 0, Part::Readable(&[0; 16]));
    assert_eq!(driver.outcome(), (vec![], UNSUPPORTED));
}

#[test]
fn an_id_has_at_most_20_bytes() {
    for (len, allowed) in [(20, true), (21, false)] {
        let line = Arc::<Line>::default();
        let device = Block::new(writable_disk(&[]), &"x".repeat(len), memory(), line);
        assert_eq!(device.is_ok(), allowed);
    }
}

#[test]
fn fails_requests_that_are_out_of_range_or_malformed() {
    let mut driver = driver();
    for (sector, len) in [
        (SECTORS, 512),
        (SECTORS - 1, 1024),
        (1 << 55, 512),
        (u64::MAX >> 9, 512),
        (0, 100),
    ] {
        assert_eq!(driver.read(sector, len), Err(IOERR));
        assert_eq!(driver.write(sector, &vec![0; len]), IOERR);
    }
    driver.submit(VIRTIO_BLK_T_IN, 0, Part::Readable(&[0; 512]));
    assert_eq!(driver.outcome().1, IOERR);
    driver.submit(VIRTIO_BLK_T_OUT, 0, Part::Writable(512));
    assert_eq!(driver.outcome().1, IOERR);
    assert_eq!(
        driver.read(SECTORS - 1, 512).unwrap(),
        random_bytes(0, DISK_LEN)[DISK_LEN - 512..]
    );
}

/// The buffer for large reads, which overlaps none of the queue's own buffers.
const LARGE_BUFFER: GuestAddress = GuestAddress(128 << 20);

fn driver_with_1_gib_of_zeros() -> Driver<Block> {
    let base = file_of(&[]);
    base.set_len(1 << 30).unwrap();
    Driver::over(Disk::read_only(base).unwrap())
}

/// Offers a read into `LARGE_BUFFER`, which must be the only request in flight.
fn submit_large_read(driver: &mut Driver<Block>, len: u32) {
    driver.start();
    let read = header(VIRTIO_BLK_T_IN, 0);
    let queue = &mut driver.queues[0];
    queue.offer(
        &[Part::Readable(&read), Part::Writable(0), Part::Writable(1)],
        false,
    );
    queue.describe(queue.descriptors, 1, (LARGE_BUFFER.0, len, WRITE | NEXT, 2));
    driver.try_kick(0).unwrap();
}

#[test]
fn fails_a_request_larger_than_it_advertises() {
    let mut driver = driver_with_1_gib_of_zeros();
    let advertised = driver.get(VIRTIO_MMIO_CONFIG + 8) * driver.get(VIRTIO_MMIO_CONFIG + 12);
    for (len, status) in [(advertised, OK), (advertised + 512, IOERR)] {
        submit_large_read(&mut driver, len);
        assert_eq!(driver.outcome().1, status);
    }
}

#[test]
fn the_registers_answer_in_the_middle_of_a_read() {
    const LEN: u32 = 30 << 20;
    let mut driver = driver_with_1_gib_of_zeros();
    let memory = driver.memory.clone();
    let [first, last] = [0, LEN - 1].map(|at| GuestAddress(LARGE_BUFFER.0 + u64::from(at)));
    let is_filled = |at| memory.load::<u8>(at, Ordering::SeqCst).unwrap() == 0;
    // The scheduler may let a read end unobserved, but a lock held over I/O would fail every try.
    let answered = (0..500).any(|_| {
        for at in [first, last] {
            memory.write_obj(1u8, at).unwrap();
        }
        submit_large_read(&mut driver, LEN);
        std::thread::scope(|scope| {
            let disk_thread = scope.spawn(|| driver.device.process().unwrap());
            while !is_filled(first) && !disk_thread.is_finished() {
                std::hint::spin_loop();
            }
            driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
            !is_filled(last)
        })
    });
    assert!(answered);
}

#[test]
fn assumes_no_descriptor_layout() {
    let mut driver = driver();
    for (seed, indirect) in [(1, false), (2, true)] {
        let data = random_bytes(seed, 8192);
        let request = [&header(VIRTIO_BLK_T_OUT, 3)[..], &data].concat();
        let pieces = [&request[..5], &[], &request[5..5000], &request[5000..]];
        let mut parts = Vec::from(pieces.map(Part::Readable));
        parts.push(Part::Writable(1));
        driver.queues[0].offer(&parts, indirect);
        driver.try_kick(0).unwrap();
        assert_eq!(driver.completions()[0].written, 1);

        // The status shares its descriptor with data.
        let read = header(VIRTIO_BLK_T_IN, 3);
        let parts = [
            Part::Readable(&read),
            Part::Writable(8000),
            Part::Writable(193),
        ];
        driver.queues[0].offer(&parts, indirect);
        driver.try_kick(0).unwrap();
        let used = driver.completions().remove(0);
        assert_eq!(
            (used.written, used.bytes),
            (8193, [data, vec![OK]].concat())
        );
    }
}

#[test]
fn faults_without_a_header_or_a_status() {
    let short_header = [Part::Readable(&[0; 15]), Part::Writable(1)];
    let no_status = [Part::Readable(&[0; 16]), Part::Writable(0)];
    for parts in [short_header, no_status] {
        let mut driver = driver();
        driver.queues[0].offer(&parts, false);
        assert!(matches!(
            driver.device.process(),
            Err(DeviceError::Request(_))
        ));
    }
}

#[test]
fn a_notification_does_no_io_and_a_batch_is_bounded() {
    for (len, batch) in [(512, 64), (128 << 10, 32)] {
        let mut driver = driver();
        (0..100).for_each(|_| driver.submit(VIRTIO_BLK_T_IN, 0, Part::Writable(len)));
        assert_eq!(driver.queues[0].collect().len(), 0);
        driver.device.process().unwrap();
        assert_eq!(driver.queues[0].collect().len(), batch);
        assert_eq!(driver.completions().len(), 100 - batch);
        assert!(!is_ready(&*driver.device));
    }
}

#[test]
fn restore_picks_up_queued_requests_and_otherwise_sleeps() {
    let mut driver = driver();
    driver.submit(VIRTIO_BLK_T_GET_ID, 0, Part::Writable(4));
    let busy = driver.device.save();
    driver
        .restore(&busy, writable_disk(&[0; DISK_LEN]))
        .unwrap();
    assert_eq!(driver.outcome(), (b"root".to_vec(), OK));

    let idle = driver.device.save();
    driver
        .restore(&idle, writable_disk(&[5; DISK_LEN]))
        .unwrap();
    assert!(!is_ready(&*driver.device));
    assert_eq!(driver.read(0, 512), Ok(vec![5; 512]));
}

#[test]
fn restore_refuses_another_kind_of_disk() {
    let mut driver = driver();
    let state = driver.device.save();
    let read_only = Disk::read_only(file_of(&[0; DISK_LEN])).unwrap();
    for disk in [read_only, writable_disk(&[0; 512])] {
        assert!(matches!(
            driver.restore(&state, disk),
            Err(DeviceError::State(_))
        ));
    }
}

#[test]
fn no_request_is_lost_between_threads() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut driver = driver();
    let _thread = DeviceThread::start(driver.device.clone());
    let mut model = random_bytes(0, DISK_LEN);
    let mut expected = std::collections::VecDeque::new();
    for step in 0..20_000 {
        let sector = rng.u64(..SECTORS);
        let bytes = &mut model[sector as usize * 512..][..512];
        if rng.bool() {
            rng.fill(bytes);
            driver.submit(VIRTIO_BLK_T_OUT, sector, Part::Readable(bytes));
            expected.push_back(vec![OK]);
        } else {
            driver.submit(VIRTIO_BLK_T_IN, sector, Part::Writable(512));
            expected.push_back([bytes, &[OK][..]].concat());
        }
        let depth = [0, 1, 3, 200, 0][step / 4000];
        while expected.len() > depth {
            driver.line.wait();
            if driver.interrupted() {
                for used in driver.queues[0].collect() {
                    assert_eq!(Some(used.bytes), expected.pop_front());
                }
            }
        }
    }
}

#[test]
fn a_request_in_flight_at_a_reset_stays_out_of_the_new_queue() {
    let mut driver = driver();
    let thread = DeviceThread::start(driver.device.clone());
    for _ in 0..200 {
        (0..20).for_each(|_| driver.submit(VIRTIO_BLK_T_IN, 0, Part::Writable(128 << 10)));
        driver.line.wait();
        driver.start();
        driver.line.take();
        // Saving waits for the request in flight.
        driver.device.save();
        assert!(driver.queues[0].collect().is_empty());
    }
    drop(thread);
    run_until_idle(&*driver.device);
    assert_eq!(driver.read(0, 512), Ok(random_bytes(0, 512)));
}
