//! Reads a journal.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use spacelet_error::Result;
use spacelet_protocol::service::{Answer, Call, Entry};

use super::assembly::Assembly;
use super::line::{Client, Line, unless};
use crate::sandbox::channel::PATIENCE;
use crate::sandbox::{Blocking, Mode};

/// How much of each output stream is collected.
const MOST_COLLECTED: usize = 16 << 20;

/// Turns an entry into an event, unless it is only a part of one.
pub(super) type Decode<E> = fn(Entry, &mut Assembly) -> Option<E>;

/// What a process, a cell or a watch has done and goes on to do. When blocking, it is an iterator.
///
/// Events come from a journal in the guest. While this value exists none is dropped from there,
/// so if it isn't read, their source has to wait, as it would for a pipe. When nothing follows a
/// journal, it keeps its latest events: 1 MiB of them, or less if many journals are full.
#[derive(Debug)]
pub struct Events<E, M: Mode = Blocking> {
    /// `None` after the last event or an error.
    line: Option<Line>,
    decode: Decode<E>,
    assembly: Assembly,
    /// How many entries have been read, and how many had been at the last event.
    entries: u64,
    position: u64,
    has_missed: bool,
    /// When a guest that keeps its word ends the source.
    due_at: Option<Instant>,
    /// How much longer it is waited for after that. A slow reader's time isn't the guest's.
    grace: Duration,
    mode: PhantomData<M>,
}

impl<E: Send, M: Mode> Events<E, M> {
    /// Takes over a stream that is about to relay a journal from `position`.
    pub(super) async fn new(mut line: Line, position: u64, decode: Decode<E>) -> Result<Self> {
        let Answer::Position(entries) = line.receive().await? else {
            return Err(line.out_of_turn());
        };
        line.patience.each = None;
        Ok(Self {
            line: Some(line),
            decode,
            assembly: Assembly::default(),
            entries,
            position,
            has_missed: entries > position,
            due_at: None,
            grace: PATIENCE,
            mode: PhantomData,
        })
    }

    pub(super) fn follow<'a>(
        client: &'a Client<M>,
        id: u64,
        position: u64,
        decode: Decode<E>,
    ) -> M::Result<'a, Self>
    where
        E: 'a,
    {
        M::drive(async move {
            let line = client.open(&Call::Follow { id, position }).await?;
            Self::new(line, position, decode).await
        })
    }

    pub(super) fn expecting_end_in(mut self, timeout: Option<Duration>) -> Self {
        // Tokio's timers overflow a little before `Instant` does.
        let time = timeout.filter(|time| time.as_secs() < u32::MAX.into());
        self.due_at = time.map(|time| Instant::now() + time);
        self
    }

    /// Waits for the next event. `None` comes after the last. Dropping the future loses none.
    pub fn receive(&mut self) -> M::Result<'_, Option<E>> {
        M::drive(self.next_event())
    }

    /// Where to follow the journal from, to get just the events after those received so far.
    /// It holds in any process, and for copies of the sandbox.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Passes `take` each event that is left. It returns the outcome at the last one.
    pub(super) async fn gather<T>(mut self, mut take: impl FnMut(E) -> Option<T>) -> Result<T> {
        while let Some(event) = self.next_event().await? {
            if let Some(outcome) = take(event) {
                return Ok(outcome);
            }
        }
        Err(crate::Error::invalid(
            "the last event",
            "has been received already",
        ))
    }

    /// All the events of a journal that the guest sends without waiting, and the position after.
    pub(super) async fn backlog(mut self) -> Result<(Vec<E>, u64)> {
        let mut events = Vec::new();
        self.due_at = Some(Instant::now());
        while (self.line.as_ref())
            .is_some_and(|line| line.received + events.len() * size_of::<E>() <= MOST_COLLECTED)
        {
            events.extend(self.next_event().await?);
        }
        Ok((events, self.position))
    }

    async fn next_event(&mut self) -> Result<Option<E>> {
        loop {
            let entry = match std::mem::take(&mut self.has_missed) {
                true => Ok(Some(Entry::Missed)),
                false => self.read_entry().await,
            };
            let Ok(Some(entry)) = entry else {
                self.line = None;
                return entry.map(|_| None);
            };
            if let Some(event) = (self.decode)(entry, &mut self.assembly) {
                self.position = self.entries;
                return Ok(Some(event));
            }
        }
    }

    async fn read_entry(&mut self) -> Result<Option<Entry>> {
        let Some(line) = &mut self.line else {
            return Ok(None);
        };
        let answer = loop {
            let now = Instant::now();
            let is_due = self.due_at.is_some_and(|at| at <= now);
            if is_due && self.grace.is_zero() {
                return Err(line.give_up());
            }
            let alarm = if is_due {
                Some(now + self.grace)
            } else {
                self.due_at
            };
            let alarm = alarm.map(|at| line.sleep_until(at));
            let answer = unless(alarm, async { Ok(line.receive().await) }).await;
            if is_due {
                self.grace = self.grace.saturating_sub(now.elapsed());
            }
            if let Ok(answer) = answer {
                break answer?;
            }
        };
        match answer {
            Answer::Entry(entry) => {
                self.entries = self.entries.saturating_add(1);
                Ok(Some(entry))
            }
            Answer::Done => Ok(None),
            _ => Err(line.out_of_turn()),
        }
    }
}

impl<E: Send> Iterator for Events<E> {
    type Item = Result<E>;

    fn next(&mut self) -> Option<Result<E>> {
        self.receive().transpose()
    }
}

/// Adds as much of `bytes` as the limit allows. Returns whether some was left out.
pub(super) fn append_capped(collected: &mut Vec<u8>, bytes: &[u8]) -> bool {
    let room = MOST_COLLECTED - collected.len();
    collected.extend(&bytes[..room.min(bytes.len())]);
    bytes.len() > room
}
