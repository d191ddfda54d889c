//! Uses up the scraps of free memory that lie among pages in use.
//!
//! The kernel hands those out first. Without them, what is allocated next lies together in fresh
//! 2 MiB regions, and the host can go on mapping the older regions whole.

use std::fs;

use crate::memory::MIB;
use crate::sys;

/// As much as the kernel moves to a CPU's own list at a time.
const STEP: usize = 256 << 10;
/// The order of a 2 MiB block.
const REGION_ORDER: usize = 9;
const MOST_BYTES: u64 = 16 * MIB;
/// More than the runners free as they start.
const WIPED_BYTES: u64 = 32 * MIB;

/// The pages hold zeros, which a snapshot leaves out, and the kernel takes them back at need.
pub fn use_up() {
    let Some(before) = free_regions() else {
        return;
    };
    for _ in 0..MOST_BYTES as usize / STEP {
        // One step more, since the last scraps may be on that list.
        let is_last = free_regions().is_none_or(|now| now < before);
        if sys::occupy_until_needed(STEP).is_err() || is_last {
            break;
        }
    }
}

/// Zeroes the free memory that is handed out next, which may have held something. The host treats
/// long runs of zeros as room to grow.
pub fn wipe_next() {
    let bytes = (free_regions().unwrap_or(0) * MIB).min(WIPED_BYTES);
    let _ = sys::occupy_briefly(bytes as usize);
}

fn free_regions() -> Option<u64> {
    let table = fs::read_to_string("/proc/buddyinfo").ok()?;
    Some(table.lines().map(regions_of_zone).sum())
}

/// Four words name the zone, and a count for each order of block follows.
fn regions_of_zone(line: &str) -> u64 {
    let counts = line.split_whitespace().skip(4 + REGION_ORDER);
    let counts = counts.filter_map(|count| count.parse::<u64>().ok());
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
