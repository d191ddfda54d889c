//! The latest entries of a process, a watch or a cell, kept as the frames that readers are sent.
//!
//! An entry that a reader has yet to get is never dropped; the writer waits instead. With no
//! reader, the oldest entries are dropped.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use spacelet_protocol::service::{JournalEntry, Response};
use spacelet_protocol::{MAX_CHUNK, encode};

use crate::connection::ServiceConnection;
use crate::error::{Error, Result};
use crate::mutex::lock;
use crate::poll::{EventFd, readable};

const MAX_BYTES: usize = 1 << 20;
/// What a journal may hold even when all of them together are over [`MAX_TOTAL_BYTES`].
const GUARANTEED_BYTES: usize = 128 << 10;
/// For all journals together. They live in the little memory that programs may not use.
const MAX_TOTAL_BYTES: usize = 8 << 20;
const FRAME_HEADER: usize = 4;
/// The offset of a reader that waits only for the end.
const NOT_READING: u64 = u64::MAX;

/// The capacity of all journals together.
static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

pub struct Journal {
    state: Mutex<State>,
    /// Wakes the writer when a reader has made room.
    writer: Weak<EventFd>,
}

#[derive(Default)]
struct State {
    frames: VecDeque<u8>,
    /// How many entries, and how many bytes, have been dropped from the front.
    dropped_entries: u64,
    dropped_bytes: u64,
    readers: Vec<ReaderSlot>,
    is_closed: bool,
    ending: Option<JournalEntry>,
    /// This journal's share of [`ALLOCATED`].
    allocated: usize,
}

/// What a journal knows of a [`Reader`].
struct ReaderSlot {
    wakeup: Arc<EventFd>,
    /// The offset of the next byte that the reader is to get.
    offset: u64,
}

impl Journal {
    pub fn new(writer: Weak<EventFd>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            writer,
        })
    }

    /// If there is no room, the writer should wait on its eventfd.
    pub fn has_room(&self) -> bool {
        lock(&self.state).has_room()
    }

    pub fn push(&self, entry: JournalEntry) {
        let mut state = lock(&self.state);
        state.push(entry);
        for reader in state
            .readers
            .iter()
            .filter(|reader| reader.offset != NOT_READING)
        {
            reader.wakeup.notify();
        }
    }

    pub fn close(&self, ending: Option<JournalEntry>) {
        let mut state = lock(&self.state);
        if let Some(entry) = &ending {
            state.push(entry.clone());
        }
        state.is_closed = true;
        state.ending = ending;
        state.shrink();
        state
            .readers
            .iter()
            .for_each(|reader| reader.wakeup.notify());
    }

    pub fn ending(&self) -> Option<JournalEntry> {
        lock(&self.state).ending.clone()
    }

    pub fn size(&self) -> usize {
        lock(&self.state).frames.len()
    }

    /// Drops what no reader waits for, but not the last entry.
    pub fn trim(&self) {
        let mut state = lock(&self.state);
        while state.frame_length(0) < state.frames.len() && state.drop_oldest() {}
        state.shrink();
    }

    /// A reader that starts after `position` entries, or with the oldest if that comes later.
    pub fn reader(self: &Arc<Self>, position: u64) -> Result<Reader> {
        let mut state = lock(&self.state);
        let mut start = 0;
        for _ in state.dropped_entries..position {
            if start == state.frames.len() {
                let error = Error::new(format_args!("read from position {position}"), Errno::INVAL);
                return Err(error.because("the journal has not come that far"));
            }
            start += state.frame_length(start);
        }
        let position = position.max(state.dropped_entries);
        let offset = state.dropped_bytes + start as u64;
        self.add_reader(&mut state, position, offset)
    }

    pub fn wait_until_closed(self: &Arc<Self>, connection: &ServiceConnection) -> Result<()> {
        let reader = self.add_reader(&mut lock(&self.state), 0, NOT_READING)?;
        while !lock(&self.state).is_closed {
            connection.wait_for(readable(&reader.wakeup))?;
        }
        Ok(())
    }

    fn add_reader(
        self: &Arc<Self>,
        state: &mut State,
        position: u64,
        offset: u64,
    ) -> Result<Reader> {
        let wakeup = EventFd::new()?;
        state.readers.push(ReaderSlot {
            wakeup: wakeup.clone(),
            offset,
        });
        Ok(Reader {
            journal: self.clone(),
            wakeup,
            position,
            offset,
        })
    }

    /// Applies `change` to the readers, and wakes the writer if it was waiting for room.
    fn update_readers(&self, state: &mut State, change: impl FnOnce(&mut Vec<ReaderSlot>)) {
        let was_full = !state.has_room();
        change(&mut state.readers);
        if was_full && let Some(writer) = self.writer.upgrade() {
            writer.notify();
        }
    }
}

impl State {
    fn slowest_reader(&self) -> u64 {
        self.readers
            .iter()
            .map(|reader| reader.offset)
            .min()
            .unwrap_or(NOT_READING)
    }

    fn has_room(&self) -> bool {
        let end = self.dropped_bytes + self.frames.len() as u64;
        end.saturating_sub(self.slowest_reader()) < MAX_CHUNK as u64
    }

    fn push(&mut self, entry: JournalEntry) {
        let mut frame = Vec::new();
        if encode(&Response::Entry(entry), &mut frame).is_err() {
            return self.push(JournalEntry::Missed);
        }
        let limit = match ALLOCATED.load(Relaxed) {
            ..MAX_TOTAL_BYTES => MAX_BYTES,
            _ => self.allocated.clamp(GUARANTEED_BYTES, MAX_BYTES),
        };
        while self.frames.len() + frame.len() > limit && self.drop_oldest() {}
        let capacity = (self.frames.len() + frame.len()).next_power_of_two();
        self.frames.reserve_exact(capacity - self.frames.len());
        self.frames.extend(&frame);
        self.update_allocated();
    }

    fn frame_length(&self, start: usize) -> usize {
        let byte = |index| self.frames.get(start + index).copied().unwrap_or(0);
        FRAME_HEADER + u32::from_le_bytes(std::array::from_fn(byte)) as usize
    }

    fn drop_oldest(&mut self) -> bool {
        let length = self.frame_length(0);
        let end = self.dropped_bytes + length as u64;
        if self.frames.is_empty() || end > self.slowest_reader() {
            return false;
        }
        self.frames.drain(..length);
        self.dropped_entries += 1;
        self.dropped_bytes = end;
        true
    }

    fn shrink(&mut self) {
        self.frames.shrink_to_fit();
        self.update_allocated();
    }

    fn update_allocated(&mut self) {
        ALLOCATED.fetch_add(self.frames.capacity(), Relaxed);
        ALLOCATED.fetch_sub(self.allocated, Relaxed);
        self.allocated = self.frames.capacity();
    }
}

impl Drop for State {
    fn drop(&mut self) {
        ALLOCATED.fetch_sub(self.allocated, Relaxed);
    }
}

pub struct Reader {
    journal: Arc<Journal>,
    wakeup: Arc<EventFd>,
    /// The number of entries before the first that this reader gets.
    position: u64,
    offset: u64,
}

impl Reader {
    /// Sends entries until the journal is closed, and returns the answer that follows them.
    pub fn follow(mut self, connection: &mut ServiceConnection) -> Result<Response> {
        connection.send(&Response::Position(self.position))?;
        loop {
            self.wakeup.clear();
            match self.next_bytes() {
                None => return Ok(Response::Done),
                Some(bytes) if bytes.is_empty() => connection.wait_for(readable(&self.wakeup)),
                Some(bytes) => connection.send_frames(&bytes),
            }?;
        }
    }

    /// Sends only the entries that are there now, and returns the answer that follows them.
    pub fn peek(self, connection: &mut ServiceConnection) -> Result<Response> {
        let state = lock(&self.journal.state);
        let start = (self.offset - state.dropped_bytes) as usize;
        let frames = Vec::from_iter(state.frames.range(start..).copied());
        drop(state);
        connection.send(&Response::Position(self.position))?;
        connection.send_frames(&frames).map(|()| Response::Done)
    }

    /// The next bytes, if any have come. `None` at the end.
    fn next_bytes(&mut self) -> Option<Vec<u8>> {
        let mut state = lock(&self.journal.state);
        let start = (self.offset - state.dropped_bytes) as usize;
        let (front, back) = state.frames.as_slices();
        let rest = match start.checked_sub(front.len()) {
            Some(start) => &back[start..],
            None => &front[start..],
        };
        let bytes = rest[..rest.len().min(2 * MAX_CHUNK)].to_vec();
        self.offset += bytes.len() as u64;
        self.journal.update_readers(&mut state, |readers| {
            if let Some(slot) = readers
                .iter_mut()
                .find(|slot| Arc::ptr_eq(&slot.wakeup, &self.wakeup))
            {
                slot.offset = self.offset;
            }
        });
        if bytes.is_empty() && state.is_closed {
            return None;
        }
        Some(bytes)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.journal
            .update_readers(&mut lock(&self.journal.state), |readers| {
                readers.retain(|slot| !Arc::ptr_eq(&slot.wakeup, &self.wakeup));
            });
    }
}

#[cfg(test)]
mod tests {
    use spacelet_protocol::{FrameReader, RunStatus};

    use super::*;

    const END: JournalEntry = JournalEntry::Exited(RunStatus::Code(3));

    fn chunk(number: u64) -> JournalEntry {
        JournalEntry::Stdout(vec![number as u8; 50_000].into())
    }

    fn entries(mut reader: Reader) -> Vec<JournalEntry> {
        let bytes = Vec::from_iter(std::iter::from_fn(|| reader.next_bytes()).flatten());
        let mut source = &bytes[..];
        let mut frames = FrameReader::default();
        Vec::from_iter(std::iter::from_fn(|| match frames.read(&mut source) {
            Ok(Response::Entry(entry)) => Some(entry),
            _ => None,
        }))
    }

    #[test]
    fn without_a_reader_the_oldest_entries_go_and_the_ending_stays() {
        let journal = Journal::new(Weak::new());
        (0..100).for_each(|number| journal.push(chunk(number)));
        assert!(journal.has_room() && journal.size() <= MAX_BYTES);
        journal.close(Some(END));

        let reader = journal.reader(0).unwrap();
        assert_eq!(reader.position, 80);
        assert!(
            entries(reader)
                .into_iter()
                .eq((80..100).map(chunk).chain([END]))
        );
        assert_eq!(entries(journal.reader(99).unwrap()), [chunk(99), END]);
        assert_eq!(entries(journal.reader(101).unwrap()), []);
        assert!(journal.reader(102).is_err());
        journal.trim();
        assert_eq!(entries(journal.reader(0).unwrap()), [END]);
    }

    #[test]
    fn a_reader_holds_the_writer_back_and_loses_nothing() {
        let journal = Journal::new(Weak::new());
        let slow = journal.reader(0).unwrap();
        let gone = journal.reader(0).unwrap();
        (0..30).for_each(|number| journal.push(chunk(number)));
        drop(gone);
        assert!(!journal.has_room());
        journal.close(None);
        journal.trim();
        assert!(entries(slow).into_iter().eq((0..30).map(chunk)));
        assert!(journal.has_room());
    }
}
