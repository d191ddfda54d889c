//! A guest that does to a device's queues whatever its input says.

mod offered;

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};
use spacelet_devices::{DeviceError, Memory, MmioDevice, PollableDevice};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use self::offered::OfferedBuffers;
use crate::choices::Choices;
use crate::guest::queue::{INDIRECT, NEXT, RINGS_LEN, SIZE, WRITE, area};
use crate::guest::{Driver, EVENT_IDX};
use crate::host::{Line, is_ready};

/// Buffers lie below this address, and indirect tables from there to `ARENA`.
const TABLES: u64 = 24 << 10;
const ARENA: u64 = 32 << 10;
const TABLE_ENTRIES: u16 = 8;
/// Far more than the work that one step can cause.
const MAX_ROUNDS: usize = 2000;

/// Zeroed, and so small that all of it can be compared after each step: two adjoining regions for
/// buffers, and the rings of three queues.
pub fn small_memory() -> Memory {
    thread_local! {
        static MEMORY: Memory = {
            let rings = (0..3).map(|queue| (area(queue), RINGS_LEN as u64));
            let regions = [(0, 4096), (4096, ARENA - 4096)].into_iter().chain(rings);
            let regions = Vec::from_iter(regions.map(|(at, len)| (GuestAddress(at), len as usize)));
            Memory::from_ranges(&regions).unwrap()
        };
    }
    let memory = MEMORY.with(Memory::clone);
    for region in memory.iter() {
        let zeros = &[0; ARENA as usize][..region.len() as usize];
        memory.write_slice(zeros, region.start_addr()).unwrap();
    }
    memory
}

/// Each region's address and bytes.
pub fn contents(memory: &Memory) -> Vec<(u64, Vec<u8>)> {
    Vec::from_iter(memory.iter().map(|region| {
        let mut bytes = vec![0; region.len() as usize];
        memory.read_slice(&mut bytes, region.start_addr()).unwrap();
        (region.start_addr().0, bytes)
    }))
}

pub fn memory_file(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("harness", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

pub fn driver<D>(build: impl FnOnce(Memory, Arc<Line>) -> D) -> Driver<D> {
    let memory = small_memory();
    let line = Arc::<Line>::default();
    Driver {
        device: Arc::new(build(memory.clone(), line.clone())),
        memory,
        line,
        queues: Vec::new(),
    }
}

/// Does the work of the device's thread, until that would sleep.
pub fn run_until_idle(device: &dyn PollableDevice) -> Result<(), DeviceError> {
    for _ in 0..MAX_ROUNDS {
        if !is_ready(device) {
            return Ok(());
        }
        device.process()?;
    }
    panic!("the device spins");
}

pub struct HostileDriver<D> {
    pub driver: Driver<D>,
    /// How many chains the device has finished on each queue, as far as that is known.
    pub finished: [usize; 3],
    /// Descriptors are used in rotation, whether or not the device is done with them.
    next_descriptor: [u16; 3],
    next_table: u64,
    /// The guest has had the device overwrite its queues, so the writes can no longer be checked.
    overwrites_queues: bool,
}

impl<D: MmioDevice + PollableDevice> HostileDriver<D> {
    pub fn new(driver: Driver<D>, input: &mut Choices<'_>) -> Self {
        let mut hostile = Self {
            driver,
            finished: [0; 3],
            next_descriptor: [0; 3],
            next_table: 0,
            overwrites_queues: false,
        };
        hostile.restart(input);
        hostile
    }

    pub fn restart(&mut self, input: &mut Choices<'_>) {
        let features = self.driver.offered_features() & !input.pick(&[0, EVENT_IDX]);
        self.driver.start_with(features);
        self.overwrites_queues = false;
    }

    /// OfferedBuffers a valid chain, split and placed as the input says, that starts with `header`.
    pub fn offer(&mut self, queue: usize, header: &[u8], lens: [u64; 2], input: &mut Choices<'_>) {
        let mut buffers = Vec::new();
        let mut unwritten = header;
        for (len, flags) in [(header.len() as u64 + lens[0], 0), (lens[1], WRITE)] {
            let cut = input
                .mostly(&[0, header.len() as u64, 1, len / 2], 2)
                .min(len);
            let mut at = input.mostly(&[0, 4090, 9001], 2) % TABLES;
            for mut left in [cut, len - cut] {
                while left > 0 {
                    at %= TABLES;
                    let len = left.min(TABLES - at);
                    let bytes = unwritten.split_off(..unwritten.len().min(len as usize));
                    self.driver
                        .memory
                        .write_slice(bytes.unwrap(), GuestAddress(at))
                        .unwrap();
                    buffers.push((at, len as u32, flags));
                    at = (at + len + 7).min(TABLES);
                    left -= len;
                }
            }
        }
        let is_indirect = input.pick(&[false, true]) && buffers.len() <= TABLE_ENTRIES.into();
        self.publish(queue, &buffers, is_indirect);
    }

    fn publish(&mut self, queue: usize, buffers: &[(u64, u32, u16)], is_indirect: bool) {
        let ring = &mut self.driver.queues[queue];
        let count = buffers.len() as u16;
        let head = self.next_descriptor[queue];
        let mut table = ring.descriptors;
        let mut first = head;
        let mut taken = count;
        if is_indirect {
            table = TABLES + self.next_table;
            first = 0;
            taken = 1;
            self.next_table = (self.next_table + 16 * u64::from(TABLE_ENTRIES)) % (ARENA - TABLES);
            let descriptor = (table, 16 * u32::from(count), INDIRECT, 0);
            ring.describe(ring.descriptors, head, descriptor);
        }
        for (position, &(at, len, flags)) in (0..).zip(buffers) {
            let index = first + position;
            let more = NEXT * u16::from(position + 1 < count);
            let descriptor = (at, len, flags | more, (index + 1) % SIZE);
            ring.describe(table, index % SIZE, descriptor);
        }
        self.next_descriptor[queue] = (head + taken) % SIZE;
        ring.publish(head);
    }

    /// Overwrites a recent descriptor or a word of the available ring, or offers any head.
    pub fn corrupt_queue(&mut self, input: &mut Choices<'_>) {
        let queue = input.below(self.driver.queues.len());
        let ring = &mut self.driver.queues[queue];
        let recent = (self.next_descriptor[queue] + SIZE - 1 - input.below(4) as u16) % SIZE;
        match input.below(4) {
            0 => ring.publish(input.mostly(&[recent.into(), 0, SIZE.into()], 2) as u16),
            1 => {
                let word = input.pick(&[0, 1, 2, 3, 2 + u64::from(SIZE)]);
                let value = input.mostly(&[0, 1, 2, 255, 256, 257, 0xffff], 2) as u16;
                let at = GuestAddress(ring.available + 2 * word);
                self.driver.memory.write_obj(value, at).unwrap();
            }
            place => {
                let places = [0, TABLES, ARENA - 1, ring.descriptors, ring.used, u64::MAX];
                let lens = [0, 1, 16, 32, 45, 512, ARENA, u32::MAX.into()];
                let at = input.mostly(&places, 8);
                let len = input.mostly(&lens, 4) as u32;
                let next = input.mostly(&[recent.into(), u64::from(recent) + 1, 0, 1], 2);
                let descriptor = (at, len, input.below(8) as u16, next as u16);
                match place {
                    2 => ring.describe(ring.descriptors, recent, descriptor),
                    _ => ring.describe(TABLES, input.below(32) as u16, descriptor),
                }
            }
        }
    }

    /// Notifies the device, and lets it finish.
    pub fn kick(&mut self, queue: usize) -> Result<(), DeviceError> {
        self.run_checked(|driver| driver.try_set(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32))
    }

    /// Does `step` and lets the device finish, checking that it wrote only to offered buffers.
    pub fn run_checked(
        &mut self,
        step: impl FnOnce(&mut Driver<D>) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        let offers = OfferedBuffers::read(&self.driver.memory, &self.driver.queues);
        let before = contents(&self.driver.memory);
        let result = step(&mut self.driver).and_then(|()| run_until_idle(&*self.driver.device));
        assert!(!matches!(result, Err(DeviceError::Host(_))), "{result:?}");
        self.overwrites_queues |= offers.overwrites_queues();
        if !self.overwrites_queues {
            offers.check_writes(before, contents(&self.driver.memory));
            for (queue, ring) in self.driver.queues.iter().enumerate() {
                self.finished[queue] += offers.check_used(&self.driver.memory, queue, ring);
            }
        }
        result
    }
}
