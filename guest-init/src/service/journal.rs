//! The latest entries of a process, a watch or a cell, kept as the frames that readers are sent.
//!
//! Nothing is dropped from under a reader: its writer waits instead. Without one, the oldest go.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::PollFlags;
use rustix::io::Errno;
use spacelet_protocol::service::{Answer, Entry};
use spacelet_protocol::{CHUNK, encode};

use super::line::Line;
use super::waiting::Bell;
use crate::error::{Error, Result};
use crate::lock;

const MOST_BYTES: usize = 1 << 20;
/// What a journal may hold even when all of them together are over [`BUDGET`].
const ASSURED_BYTES: usize = 128 << 10;
/// Journals live in the little memory that is kept back from programs.
const BUDGET: usize = 8 << 20;
const FRAME_HEADER: usize = 4;
/// The offset of a reader that waits only for the end.
const PAST_ALL: u64 = u64::MAX;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);

pub struct Journal {
    state: Mutex<State>,
    /// Rung when a reader has made room.
    writer: Weak<Bell>,
}

#[derive(Default)]
struct State {
    frames: VecDeque<u8>,
    /// How many entries, and how many bytes, have been dropped from the front.
    dropped_entries: u64,
    dropped_bytes: u64,
    /// Each one's bell, and the offset of the next byte that it is to get.
    readers: Vec<(Arc<Bell>, u64)>,
    is_closed: bool,
    ending: Option<Entry>,
    /// Its share of [`ALLOCATED`].
    allocated: usize,
}

impl Journal {
    pub fn new(writer: Weak<Bell>) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            writer,
        })
    }

    /// If not, the writer should wait for its bell.
    pub fn has_room(&self) -> bool {
        lock(&self.state).has_room()
    }

    pub fn push(&self, entry: Entry) {
        let mut state = lock(&self.state);
        state.push(entry);
        let following = state.readers.iter().filter(|it| it.1 != PAST_ALL);
        following.for_each(|(bell, _)| bell.ring());
    }

    pub fn close(&self, ending: Option<Entry>) {
        let mut state = lock(&self.state);
        if let Some(entry) = &ending {
            state.push(entry.clone());
        }
        (state.is_closed, state.ending) = (true, ending);
        state.shrink();
        state.readers.iter().for_each(|(bell, _)| bell.ring());
    }

    pub fn ending(&self) -> Option<Entry> {
        lock(&self.state).ending.clone()
    }

    pub fn size(&self) -> usize {
        lock(&self.state).frames.len()
    }

    /// Drops what no reader waits for, but not the last entry.
    pub fn shed(&self) {
        let mut state = lock(&self.state);
        while state.frame_length(0) < state.frames.len() && state.drop_oldest() {}
        state.shrink();
    }

    /// A reader that starts after `position` entries, or with the oldest if that comes later.
    pub fn read(self: &Arc<Self>, position: u64) -> Result<Reader> {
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
        self.attach(&mut state, position, offset)
    }

    pub fn await_close(self: &Arc<Self>, line: &Line) -> Result<()> {
        let reader = self.attach(&mut lock(&self.state), 0, PAST_ALL)?;
        while !lock(&self.state).is_closed {
            line.wait_for(reader.bell.as_fd(), PollFlags::IN)?;
        }
        Ok(())
    }

    fn attach(self: &Arc<Self>, state: &mut State, position: u64, offset: u64) -> Result<Reader> {
        let bell = Bell::new()?;
        state.readers.push((bell.clone(), offset));
        Ok(Reader {
            journal: self.clone(),
            bell,
            position,
            offset,
        })
    }

    /// Makes a change to the readers, and tells the writer if it was waiting for that.
    fn advance(&self, state: &mut State, change: impl FnOnce(&mut Vec<(Arc<Bell>, u64)>)) {
        let was_full = !state.has_room();
        change(&mut state.readers);
        if was_full && let Some(writer) = self.writer.upgrade() {
            writer.ring();
        }
    }
}

impl State {
    fn slowest_reader(&self) -> u64 {
        let offsets = self.readers.iter().map(|(_, offset)| *offset);
        offsets.min().unwrap_or(PAST_ALL)
    }

    fn has_room(&self) -> bool {
        let end = self.dropped_bytes + self.frames.len() as u64;
        end.saturating_sub(self.slowest_reader()) < CHUNK as u64
    }

    fn push(&mut self, entry: Entry) {
        let mut frame = Vec::new();
        if encode(&Answer::Entry(entry), &mut frame).is_err() {
            return self.push(Entry::Missed);
        }
        let limit = match ALLOCATED.load(Relaxed) {
            ..BUDGET => MOST_BYTES,
            _ => self.allocated.clamp(ASSURED_BYTES, MOST_BYTES),
        };
        while self.frames.len() + frame.len() > limit && self.drop_oldest() {}
        let capacity = (self.frames.len() + frame.len()).next_power_of_two();
        self.frames.reserve_exact(capacity - self.frames.len());
        self.frames.extend(&frame);
        self.account();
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
        self.account();
    }

    fn account(&mut self) {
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
    bell: Arc<Bell>,
    /// Where it started.
    position: u64,
    offset: u64,
}

impl Reader {
    /// Sends entries until the journal is closed, and returns the answer that follows them.
    pub fn relay(mut self, line: &Line) -> Result<Answer> {
        line.send(&Answer::Position(self.position))?;
        loop {
            self.bell.silence();
            match self.take() {
                None => return Ok(Answer::Done),
                Some(bytes) if bytes.is_empty() => line.wait_for(self.bell.as_fd(), PollFlags::IN),
                Some(bytes) => line.send_frames(&bytes),
            }?;
        }
    }

    /// Likewise, but only the entries that are there now.
    pub fn peek(self, line: &Line) -> Result<Answer> {
        let state = lock(&self.journal.state);
        let start = (self.offset - state.dropped_bytes) as usize;
        let frames = Vec::from_iter(state.frames.range(start..).copied());
        drop(state);
        line.send(&Answer::Position(self.position))?;
        line.send_frames(&frames).map(|()| Answer::Done)
    }

    /// The next bytes, if any have come. `None` at the end.
    fn take(&mut self) -> Option<Vec<u8>> {
        let mut state = lock(&self.journal.state);
        let start = (self.offset - state.dropped_bytes) as usize;
        let (front, back) = state.frames.as_slices();
        let rest = match start.checked_sub(front.len()) {
            Some(start) => &back[start..],
            None => &front[start..],
        };
        let bytes = rest[..rest.len().min(2 * CHUNK)].to_vec();
        self.offset += bytes.len() as u64;
        self.journal.advance(&mut state, |readers| {
            let ours = readers
                .iter_mut()
                .filter(|it| Arc::ptr_eq(&it.0, &self.bell));
            ours.for_each(|(_, offset)| *offset = self.offset);
        });
        (!bytes.is_empty() || !state.is_closed).then_some(bytes)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.journal
            .advance(&mut lock(&self.journal.state), |readers| {
                readers.retain(|(bell, _)| !Arc::ptr_eq(bell, &self.bell));
            });
    }
}

#[cfg(test)]
mod tests {
    use spacelet_protocol::FrameReader;
    use spacelet_protocol::service::Fate;

    use super::*;

    const END: Entry = Entry::Exited(Fate::Code(3));

    fn chunk(number: u64) -> Entry {
        Entry::Stdout(vec![number as u8; 50_000].into())
    }

    fn entries(mut reader: Reader) -> Vec<Entry> {
        let bytes = Vec::from_iter(std::iter::from_fn(|| reader.take()).flatten());
        let (mut source, mut frames) = (&bytes[..], FrameReader::default());
        Vec::from_iter(std::iter::from_fn(|| match frames.read(&mut source) {
            Ok(Answer::Entry(entry)) => Some(entry),
            _ => None,
        }))
    }

    #[test]
    fn without_a_reader_the_oldest_entries_go_and_the_ending_stays() {
        let journal = Journal::new(Weak::new());
        (0..100).for_each(|number| journal.push(chunk(number)));
        assert!(journal.has_room() && journal.size() <= MOST_BYTES);
        journal.close(Some(END));

        let reader = journal.read(0).unwrap();
        assert_eq!(reader.position, 80);
        assert!(
            entries(reader)
                .into_iter()
                .eq((80..100).map(chunk).chain([END]))
        );
        assert_eq!(entries(journal.read(99).unwrap()), [chunk(99), END]);
        assert_eq!(entries(journal.read(101).unwrap()), []);
        assert!(journal.read(102).is_err());
        journal.shed();
        assert_eq!(entries(journal.read(0).unwrap()), [END]);
    }

    #[test]
    fn a_reader_holds_the_writer_back_and_loses_nothing() {
        let journal = Journal::new(Weak::new());
        let (slow, gone) = (journal.read(0).unwrap(), journal.read(0).unwrap());
        (0..30).for_each(|number| journal.push(chunk(number)));
        drop(gone);
        assert!(!journal.has_room());
        journal.close(None);
        journal.shed();
        assert!(entries(slow).into_iter().eq((0..30).map(chunk)));
        assert!(journal.has_room());
    }
}
