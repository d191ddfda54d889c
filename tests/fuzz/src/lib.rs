//! A harness for each parser that a guest, a worker or a stored file feeds.
//!
//! This is the library of the fuzz targets, and also the main workspace's test `parsers`.

mod block;
mod choices;
mod dns;
#[expect(dead_code, reason = "the devices' own tests use the rest")]
#[path = "../../../devices/tests/devices/guest/mod.rs"]
mod guest;
#[expect(dead_code, reason = "the devices' own tests use the rest")]
#[path = "../../../devices/tests/devices/host.rs"]
mod host;
mod hostile;
mod mmio;
mod mount;
mod protocol;
mod proxy;
mod stored;
#[cfg(test)]
mod tests;
mod vsock;

use std::path::PathBuf;

pub use self::block::BLOCK;
pub use self::dns::DNS;
pub use self::mmio::MMIO;
pub use self::mount::MOUNT;
pub use self::protocol::PROTOCOL;
pub use self::proxy::PROXY;
pub use self::stored::STORED;
pub use self::vsock::VSOCK;

/// Checks one parser against any bytes.
pub struct Harness {
    /// Panics if a rule is broken. Returns whether the input got past the parser's checks.
    check: fn(&[u8]) -> bool,
    /// Inputs to start from.
    seeds: fn() -> Vec<Vec<u8>>,
    /// The most bytes of heap that a check may hold at once, beside `HEAP_PER_INPUT_BYTE`.
    heap: usize,
}

/// The empty items of a list take a byte or two each, and far more once they are decoded.
const HEAP_PER_INPUT_BYTE: usize = 128;

impl Harness {
    /// Panics if `bytes` make the parser break a rule. Returns whether it accepted them.
    pub fn run(&self, bytes: &[u8]) -> bool {
        let mut accepted = false;
        let held = allocation_counter::measure(|| accepted = (self.check)(bytes)).bytes_max;
        let allowed = self.heap + HEAP_PER_INPUT_BYTE * bytes.len();
        assert!(held <= allowed as u64, "it held {held} bytes of heap");
        accepted
    }

    /// Writes the seeds into the folder `$SPACELET_FUZZ_CORPUS`, if that is set.
    pub fn write_seeds(&self) {
        if let Some(folder) = std::env::var_os("SPACELET_FUZZ_CORPUS").map(PathBuf::from) {
            for (index, seed) in (self.seeds)().iter().enumerate() {
                std::fs::write(folder.join(format!("seed-{index}")), seed).unwrap();
            }
        }
    }
}

/// Text that came from a guest must be one short line that can't act on a terminal.
fn assert_safe_text(text: &str, max_length: usize) {
    let reorders =
        |character| matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    assert!(
        !text.contains(char::is_control) && !text.contains(reorders),
        "{text:?}"
    );
    assert!(text.len() <= max_length, "{} bytes of text", text.len());
}

/// A temporary folder, in memory if possible, which is far quicker.
fn scratch_folder() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap()
}
