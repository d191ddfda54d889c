//! The serial console's output: passed on, with its tail kept for error reports.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use spacelet_error::{lock, printable_lines};

const TAIL_BYTES: usize = 8 * 1024;

#[derive(Debug, Clone, Default)]
pub(super) struct ConsoleTail(Arc<Mutex<VecDeque<u8>>>);

impl ConsoleTail {
    pub(super) fn clear(&self) {
        lock(&self.0).clear();
    }

    pub(super) fn text(&self) -> String {
        printable_lines(&String::from_utf8_lossy(lock(&self.0).make_contiguous()))
    }
}

pub(super) struct Console {
    pub(super) tail: ConsoleTail,
    pub(super) sink: Box<dyn Write + Send>,
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        {
            let mut tail = lock(&self.tail.0);
            tail.extend(bytes);
            let excess = tail.len().saturating_sub(TAIL_BYTES);
            tail.drain(..excess);
        }
        self.sink.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_is_kept() {
        let tail = ConsoleTail::default();
        let mut console = Console {
            tail: tail.clone(),
            sink: Box::new(io::sink()),
        };
        console.write_all(&[b'x'; 3 * TAIL_BYTES]).unwrap();
        console.write_all(b"end").unwrap();
        assert_eq!(tail.text(), "x".repeat(TAIL_BYTES - 3) + "end");
    }
}
