//! The driver's side of a split queue.

use std::collections::BTreeMap;
use std::sync::atomic::{Ordering, fence};

use spacelet_devices::Memory;
use vm_memory::{Bytes, GuestAddress};

pub const SIZE: u16 = 256;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

/// Each queue has an area: its rings, then for each descriptor a slot with a table and buffers.
const FIRST_AREA: u64 = 1 << 20;
const AREA_LEN: u64 = 72 << 20;
const SLOT_LEN: u64 = 256 << 10;
const TABLE_LEN: u64 = 8192;
pub const FIRST_BUFFER: u64 = FIRST_AREA + SLOT_LEN + TABLE_LEN;
pub const RINGS_LEN: usize = 3 * 4096;

/// Where the area of the queue with this index starts.
pub fn area(index: u32) -> u64 {
    FIRST_AREA + u64::from(index) * AREA_LEN
}

/// One descriptor's buffer.
pub enum Part<'a> {
    Readable(&'a [u8]),
    Writable(usize),
}

/// A chain that the device has finished.
pub struct Used {
    pub written: usize,
    /// All of its writable buffers.
    pub bytes: Vec<u8>,
}

struct InFlight {
    descriptors: Vec<u16>,
    writable: Vec<(u64, usize)>,
}

pub struct Queue {
    memory: Memory,
    event_idx: bool,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    free: Vec<u16>,
    in_flight: BTreeMap<u16, InFlight>,
    offered: u16,
    kicked: u16,
    collected: u16,
}

impl Queue {
    pub fn new(memory: Memory, index: u32, event_idx: bool) -> Self {
        let area = area(index);
        memory
            .write_slice(&[0; RINGS_LEN], GuestAddress(area))
            .unwrap();
        Self {
            memory,
            event_idx,
            descriptors: area,
            available: area + 4096,
            used: area + 8192,
            free: (0..SIZE).rev().collect(),
            in_flight: BTreeMap::new(),
            offered: 0,
            kicked: 0,
            collected: 0,
        }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn offer(&mut self, parts: &[Part], indirect: bool) {
        let count = if indirect { 1 } else { parts.len() };
        let descriptors: Vec<_> = (0..count).map(|_| self.free.pop().unwrap()).collect();
        let head = descriptors[0];
        let slot = self.descriptors + SLOT_LEN * (1 + u64::from(head));
        let mut table = self.descriptors;
        let mut indices = descriptors.clone();
        if indirect {
            self.describe(table, head, (slot, 16 * parts.len() as u32, INDIRECT, 0));
            table = slot;
            indices = (0..parts.len() as u16).collect();
        }
        let mut address = slot + TABLE_LEN;
        let mut writable = Vec::new();
        for (position, part) in parts.iter().enumerate() {
            let (bytes, flags) = match *part {
                Part::Readable(bytes) => (bytes.to_vec(), 0),
                Part::Writable(len) => {
                    writable.push((address, len));
                    (vec![0xee; len], WRITE)
                }
            };
            self.memory
                .write_slice(&bytes, GuestAddress(address))
                .unwrap();
            let descriptor = match indices.get(position + 1) {
                Some(&next) => (address, bytes.len() as u32, flags | NEXT, next),
                None => (address, bytes.len() as u32, flags, 0),
            };
            self.describe(table, indices[position], descriptor);
            // The gap catches a device that assumes that the buffers are contiguous.
            address += bytes.len() as u64 + 7;
        }
        let chain = InFlight {
            descriptors,
            writable,
        };
        self.in_flight.insert(head, chain);
        self.publish(head);
    }

    /// Writes a descriptor: its address, length, flags and successor.
    pub fn describe(
        &self,
        table: u64,
        index: u16,
        (address, len, flags, next): (u64, u32, u16, u16),
    ) {
        let tail = u64::from(len) | u64::from(flags) << 32 | u64::from(next) << 48;
        let entry = GuestAddress(table + 16 * u64::from(index));
        self.memory.write_obj([address, tail], entry).unwrap();
    }

    pub fn publish(&mut self, head: u16) {
        self.store(
            self.available + 4 + 2 * u64::from(self.offered % SIZE),
            head,
        );
        self.offered = self.offered.wrapping_add(1);
        self.store(self.available + 2, self.offered);
    }

    pub fn needs_kick(&mut self) -> bool {
        fence(Ordering::SeqCst);
        let new = self.offered;
        let old = std::mem::replace(&mut self.kicked, new);
        if !self.event_idx {
            return self.load(self.used) & 1 == 0;
        }
        let event = self.load(self.used + 4 + 8 * u64::from(SIZE));
        new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
    }

    /// Takes all finished chains, and asks for an interrupt at the next.
    pub fn collect(&mut self) -> Vec<Used> {
        let mut all = Vec::new();
        loop {
            while self.load(self.used + 2) != self.collected {
                all.push(self.collect_one());
            }
            self.store(self.available + 4 + 2 * u64::from(SIZE), self.collected);
            fence(Ordering::SeqCst);
            if self.load(self.used + 2) == self.collected {
                return all;
            }
        }
    }

    fn collect_one(&mut self) -> Used {
        let entry = self.used + 4 + 8 * u64::from(self.collected % SIZE);
        let [head, written]: [u32; 2] = self.memory.read_obj(GuestAddress(entry)).unwrap();
        self.collected = self.collected.wrapping_add(1);
        let chain = self.in_flight.remove(&(head as u16)).expect("in flight");
        self.free.extend(chain.descriptors);
        let mut bytes = Vec::new();
        for (address, len) in chain.writable {
            let start = bytes.len();
            bytes.resize(start + len, 0);
            self.memory
                .read_slice(&mut bytes[start..], GuestAddress(address))
                .unwrap();
        }
        let written = written as usize;
        Used { written, bytes }
    }

    fn load(&self, address: u64) -> u16 {
        self.memory
            .load(GuestAddress(address), Ordering::Acquire)
            .unwrap()
    }

    fn store(&self, address: u64, value: u16) {
        self.memory
            .store(value, GuestAddress(address), Ordering::Release)
            .unwrap();
    }
}
