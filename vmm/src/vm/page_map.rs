//! Which pages of guest RAM have been touched, as the kernel's `pagemap` file tells.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::memory::{PAGE, Pages, Ram, append};

const ENTRY_BYTES: usize = size_of::<u64>();
const ENTRIES_PER_READ: u32 = 8192;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;

/// The open `pagemap` of this process.
#[derive(Debug)]
pub(crate) struct PageMap(pub(crate) File);

/// What has been done to a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Touch {
    /// It, or a near neighbour, was read from a file and is still mapped.
    Read,
    /// It may differ from the file or the zeros that it started as.
    Written,
}

impl PageMap {
    /// `None` if there is no `/proc`, or this process may not look at itself.
    pub(crate) fn own() -> Option<Self> {
        File::open("/proc/self/pagemap").ok().map(Self)
    }

    /// The pages of `ram` with this `touch`, in order.
    pub(crate) fn find(&self, ram: &Ram, touch: Touch) -> io::Result<Vec<Pages>> {
        let mut buffer = vec![0; ENTRIES_PER_READ as usize * ENTRY_BYTES];
        let mut found = Vec::new();
        for first in ram.all().step_by(ENTRIES_PER_READ as usize) {
            let pages = first..ram.all().end.min(first + ENTRIES_PER_READ);
            let offset = ram.span(&pages)?.0.addr() / PAGE * ENTRY_BYTES;
            let entries = &mut buffer[..pages.len() * ENTRY_BYTES];
            self.0.read_exact_at(entries, offset as u64)?;
            for (page, entry) in pages.zip(entries.as_chunks().0) {
                if touch_of(u64::from_ne_bytes(*entry)) == Some(touch) {
                    append(&mut found, page..page + 1);
                }
            }
        }
        Ok(found)
    }
}

fn touch_of(entry: u64) -> Option<Touch> {
    (entry & (PRESENT | SWAPPED) != 0).then_some(match entry & FROM_FILE {
        0 => Touch::Written,
        _ => Touch::Read,
    })
}
