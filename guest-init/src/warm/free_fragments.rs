//! Uses up the fragments of free memory that lie between pages in use.
//!
//! The kernel allocates those fragments first. Once they are gone, later allocations lie together
//! in fresh 2 MiB regions, and the host can go on mapping the older regions as huge pages.

use std::fs;

use crate::cgroup::memory_limit::MIB;
use crate::sys;

/// As much as the kernel moves to a per-CPU free list at a time.
const STEP_BYTES: usize = 256 << 10;
/// The order of a 2 MiB block.
const REGION_ORDER: usize = 9;
const MAX_BYTES: u64 = 16 * MIB;
/// More than the runners free as they start.
const MAX_ZEROED_BYTES: u64 = 32 * MIB;

/// Allocates until the kernel splits a free region. The pages hold zeros, which a snapshot leaves
/// out, and the kernel reclaims them when it needs to.
pub fn use_up() {
    let Some(before) = free_regions() else {
        return;
    };
    for _ in 0..MAX_BYTES as usize / STEP_BYTES {
        // One more step follows the split, since the last fragments may be on the per-CPU list.
        let is_last = free_regions().is_none_or(|now| now < before);
        if sys::allocate_reclaimable(STEP_BYTES).is_err() || is_last {
            break;
        }
    }
}

/// Zeroes the free memory that will be allocated next, which may hold old data. The host treats
/// long runs of zeros as room for the guest to grow.
pub fn zero_next_free_memory() {
    let bytes = (free_regions().unwrap_or(0) * MIB).min(MAX_ZEROED_BYTES);
    let _ = sys::allocate_and_free(bytes as usize);
}

fn free_regions() -> Option<u64> {
    let table = fs::read_to_string("/proc/buddyinfo").ok()?;
    Some(table.lines().map(regions_of_zone).sum())
}

/// Four words name the zone, and a count for each order of block follows.
fn regions_of_zone(line: &str) -> u64 {
    let counts = line
        .split_whitespace()
        .skip(4 + REGION_ORDER)
        .filter_map(|count| count.parse::<u64>().ok());
    (0..).zip(counts).map(|(order, count)| count << order).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_blocks_of_a_region_or_more_count() {
        let line = "Node 0, zone    DMA32   3  1  3  6  3  4  2  2  3  2  89 ";
        assert_eq!(super::regions_of_zone(line), 2 + 2 * 89);
    }
}
