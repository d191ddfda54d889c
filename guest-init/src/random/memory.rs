//! Reads and searches the memory of another process.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;
use rustix::process::Pid;

const WORD_BYTES: usize = 8;
const PAGE_BYTES: u64 = 4096;
const WINDOW_WORDS: usize = 12;
/// How much is read at once.
const BLOCK_BYTES: u64 = 64 << 10;
/// How many pages are looked up at once.
const PAGES_PER_LOOKUP: u64 = 4096;
/// The bit in an entry of `pagemap`.
const PAGE_IS_PRESENT: u64 = 1 << 63;
/// glibc aligns the heaps of threads to their largest size.
const THREAD_HEAP_ALIGNMENT: u64 = 64 << 20;

/// Consecutive words of memory.
pub type Window = [u64; WINDOW_WORDS];

/// A line of `/proc/PID/maps`.
pub struct Mapping<'a> {
    addresses: Range<u64>,
    permissions: &'a str,
    name: &'a str,
}

impl<'a> Mapping<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let address = |text| u64::from_str_radix(text, 16).ok();
        Some(Self {
            addresses: address(start)?..address(end)?,
            permissions: fields.next()?,
            name: fields.nth(3).unwrap_or_default().trim_start(),
        })
    }

    /// Whether it is executable, and its file's name starts with one of `prefixes`.
    pub fn is_code_of(&self, prefixes: &[&str]) -> bool {
        let file = self.name.rsplit('/').next().unwrap_or_default();
        self.permissions.contains('x') && prefixes.iter().any(|prefix| file.starts_with(prefix))
    }

    pub fn is_private_data(&self) -> bool {
        self.permissions == "rw-p" && matches!(self.name, "" | "[heap]")
    }

    /// Whether glibc's `malloc` may keep small blocks in it.
    pub fn is_malloc_heap(&self) -> bool {
        self.name == "[heap]" || self.addresses.start.is_multiple_of(THREAD_HEAP_ALIGNMENT)
    }
}

pub struct ProcessMemory {
    bytes: File,
    page_map: File,
}

impl ProcessMemory {
    pub fn open(pid: Pid) -> io::Result<Self> {
        let path = format!("/proc/{pid}/mem");
        Ok(Self {
            bytes: File::options().read(true).write(true).open(path)?,
            page_map: File::open(format!("/proc/{pid}/pagemap"))?,
        })
    }

    pub fn into_file(self) -> File {
        self.bytes
    }

    /// The words at `address`, if they are mapped.
    pub fn words<const COUNT: usize>(&self, address: u64) -> Option<[u64; COUNT]> {
        let mut words = [[0; WORD_BYTES]; COUNT];
        self.bytes
            .read_exact_at(words.as_flattened_mut(), address)
            .ok()
            .map(|()| words.map(u64::from_ne_bytes))
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.bytes.write_all_at(bytes, address)
    }

    /// Calls `visit` with each aligned address in the pages that are in use, and the words there.
    pub fn search(&self, mapping: &Mapping, mut visit: impl FnMut(u64, &Window)) -> io::Result<()> {
        let mut bytes = Vec::new();
        let mut words = Vec::new();
        for pages in self.present_pages(&mapping.addresses)? {
            for start in pages.clone().step_by(BLOCK_BYTES as usize) {
                // Blocks overlap, so that no window is cut in two.
                let end = start + BLOCK_BYTES + ((WINDOW_WORDS - 1) * WORD_BYTES) as u64;
                bytes.resize((end.min(pages.end) - start) as usize, 0);
                match self.bytes.read_exact_at(&mut bytes, start) {
                    // A system call that was under way at the freeze has unmapped it.
                    Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => continue,
                    read => read?,
                }
                words.clear();
                words.extend(as_words(&bytes));
                for (index, window) in words.array_windows().enumerate() {
                    visit(start + (index * WORD_BYTES) as u64, window);
                }
            }
        }
        Ok(())
    }

    /// The ranges of pages that are in memory. Reading the other pages would only make page tables
    /// for them.
    fn present_pages(&self, addresses: &Range<u64>) -> io::Result<Vec<Range<u64>>> {
        let pages = addresses.start / PAGE_BYTES..addresses.end / PAGE_BYTES;
        let mut runs: Vec<Range<u64>> = Vec::new();
        let mut entries = Vec::new();
        for first in pages.clone().step_by(PAGES_PER_LOOKUP as usize) {
            let count = PAGES_PER_LOOKUP.min(pages.end - first);
            entries.resize(count as usize * WORD_BYTES, 0);
            self.page_map
                .read_exact_at(&mut entries, first * WORD_BYTES as u64)?;
            for (page, entry) in (first..).zip(as_words(&entries)) {
                if entry & PAGE_IS_PRESENT == 0 {
                    continue;
                }
                let start = page * PAGE_BYTES;
                match runs.last_mut() {
                    Some(run) if run.end == start => run.end += PAGE_BYTES,
                    _ => runs.push(start..start + PAGE_BYTES),
                }
            }
        }
        Ok(runs)
    }
}

fn as_words(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let (words, _) = bytes.as_chunks();
    words.iter().copied().map(u64::from_ne_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_sees_each_window_once_across_blocks() {
        let count = 3 * BLOCK_BYTES / WORD_BYTES as u64;
        let numbers = Vec::from_iter(1..=count);
        let start = numbers.as_ptr().addr() as u64;
        let end = start + count * WORD_BYTES as u64;
        let mapping = Mapping {
            addresses: start / PAGE_BYTES * PAGE_BYTES..end.next_multiple_of(PAGE_BYTES),
            permissions: "rw-p",
            name: "",
        };
        let mut seen = Vec::new();
        let memory = ProcessMemory::open(rustix::process::getpid()).unwrap();
        let record = |address, window: &Window| {
            if (start..=end - size_of::<Window>() as u64).contains(&address) {
                seen.push((address, *window));
            }
        };
        memory.search(&mapping, record).unwrap();
        let addresses = (start..).step_by(WORD_BYTES);
        assert!(seen == Vec::from_iter(addresses.zip(numbers.array_windows().copied())));
    }
}
