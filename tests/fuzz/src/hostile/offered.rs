//! The buffers that a guest has offered a device to write, found without the device's own code.

use std::ops::Range;

use spacelet_devices::Memory;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use super::ARENA;
use crate::guest::queue::{INDIRECT, NEXT, Queue, SIZE, WRITE, area};

const USED_RING_LEN: u64 = 4 + 8 * SIZE as u64 + 2;

#[derive(Default)]
pub struct OfferedBuffers {
    /// For each queue: its used index, then each waiting chain's head and writable bytes.
    chains: Vec<(u16, Vec<(u16, u64)>)>,
    used_rings: Vec<Range<u64>>,
    writable: Vec<Range<u64>>,
    tables: Vec<Range<u64>>,
}

impl OfferedBuffers {
    pub fn read(memory: &Memory, queues: &[Queue]) -> Self {
        let mut offers = Self::default();
        for queue in queues {
            let done: u16 = load(memory, queue.used + 2);
            let waiting = load::<u16>(memory, queue.available + 2).wrapping_sub(done);
            let chains = Vec::from_iter((0..waiting.min(SIZE)).map(|count| {
                let slot = u64::from(done.wrapping_add(count) % SIZE);
                let head = load(memory, queue.available + 4 + 2 * slot);
                (head, offers.follow(memory, queue.descriptors, head))
            }));
            offers.chains.push((done, chains));
            offers
                .used_rings
                .push(queue.used..queue.used + USED_RING_LEN);
        }
        offers
    }

    /// Records a chain's buffers up to its first bad link, and returns its writable bytes.
    fn follow(&mut self, memory: &Memory, mut table: u64, mut index: u16) -> u64 {
        let mut room = 0;
        for _ in 0..=SIZE {
            let entry = table.saturating_add(16 * u64::from(index));
            let Ok([at, rest]) = memory.read_obj::<[u64; 2]>(GuestAddress(entry)) else {
                break;
            };
            let len = rest & 0xffff_ffff;
            let flags = (rest >> 32) as u16;
            let buffer = at..at.saturating_add(len);
            if flags & INDIRECT != 0 {
                self.tables.push(buffer);
                table = at;
                index = 0;
                continue;
            }
            if flags & WRITE != 0 {
                self.writable.push(buffer);
                room += len;
            }
            if flags & NEXT == 0 {
                break;
            }
            index = (rest >> 48) as u16;
        }
        room
    }

    /// Whether the device's writes could change what it reads of the queues.
    pub fn overwrites_queues(&self) -> bool {
        let overlap = |a: &Range<u64>, b: &Range<u64>| a.start < b.end && b.start < a.end;
        let mut all = self.writable.iter().chain(&self.tables);
        let lowest_table = self.tables.iter().map(|table| table.start).min();
        let tables = lowest_table.map_or(0..0, |start| start..ARENA);
        all.any(|range| overlap(range, &(area(0)..area(3))))
            || self.writable.iter().any(|buffer| overlap(buffer, &tables))
    }

    pub fn check_writes(&self, before: Vec<(u64, Vec<u8>)>, after: Vec<(u64, Vec<u8>)>) {
        for ((start, mut before), (_, after)) in before.into_iter().zip(after) {
            if before == after {
                continue;
            }
            let offset = |at: u64| at.saturating_sub(start).min(after.len() as u64) as usize;
            for range in self.writable.iter().chain(&self.used_rings) {
                let range = offset(range.start)..offset(range.end);
                before[range.clone()].copy_from_slice(&after[range]);
            }
            assert!(before == after, "a stray write in the region at {start:#x}");
        }
    }

    /// Chains come back in order, with no more bytes than they had room for. Returns how many did.
    pub fn check_used(&self, memory: &Memory, index: usize, queue: &Queue) -> usize {
        let (done, chains) = &self.chains[index];
        let count = load::<u16>(memory, queue.used + 2).wrapping_sub(*done);
        assert!(usize::from(count) <= chains.len(), "more than was offered");
        for (position, &(head, room)) in (0..count).zip(chains) {
            let slot = u64::from(done.wrapping_add(position) % SIZE);
            let [used, written]: [u32; 2] = load(memory, queue.used + 4 + 8 * slot);
            assert!(used == u32::from(head) && u64::from(written) <= room);
        }
        count.into()
    }
}

fn load<T: ByteValued>(memory: &Memory, at: u64) -> T {
    memory.read_obj(GuestAddress(at)).unwrap()
}
