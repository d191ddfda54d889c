//! Reads a journal.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use spacelet_guest_init::service::{Answer, Call, Entry};

use super::line::{Client, Line, unless};
use super::rich::Assembly;
use crate::error::Result;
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
    /// When a guest that keeps its word is sure to have ended the source.
    overdue_at: Option<Instant>,
    mode: PhantomData<M>,
}

impl<E: Send, M: Mode> Events<E, M> {
    /// Takes over a stream that is about to relay a journal from `position`.
    pub(super) async fn new(mut line: Line, position: u64, decode: Decode<E>) -> Result<Self> {
        let Answer::Position(entries) = line.receive().await? else {
            return Err(line.out_of_turn());
        };
        line.patience = None;
        Ok(Self {
            line: Some(line),
            decode,
            assembly: Assembly::default(),
            entries,
            position,
            has_missed: entries > position,
            overdue_at: None,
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
        let time = timeout.map(|timeout| timeout.saturating_add(PATIENCE));
        // Tokio's timers overflow a little before `Instant` does.
        let time = time.filter(|time| time.as_secs() < u32::MAX.into());
        self.overdue_at = time.map(|time| Instant::now() + time);
        self
    }

    /// Waits for the next event. `None` comes after the last. Dropping the future loses none.
    pub fn receive(&mut self) -> M::Result<'_, Option<E>> {
        // A slow reader's time isn't the guest's.
        let overdue_at = self.overdue_at.map(|at| at.max(Instant::now() + PATIENCE));
        M::drive(self.next_by(overdue_at))
    }

    /// Where to follow the journal from, to get just the events after those received so far.
    /// It holds in any process, and for copies of the sandbox.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Passes `take` each event that is left. It returns the outcome at the last one.
    pub(super) async fn gather<T>(mut self, mut take: impl FnMut(E) -> Option<T>) -> Result<T> {
        let overdue_at = self.overdue_at.map(|at| at.max(Instant::now() + PATIENCE));
        while let Some(event) = self.next_by(overdue_at).await? {
            if let Some(outcome) = take(event) {
                return Ok(outcome);
            }
            // Endless output would keep the alarm from ever being heard.
            if let (Some(line), Some(at)) = (&self.line, overdue_at)
                && at < Instant::now()
            {
                return Err(line.give_up());
            }
        }
        Err(crate::Error::invalid(
            "the last event",
            "has been received already",
        ))
    }

    /// All the events of a journal that the guest sends without waiting, and the position after.
    pub(super) async fn backlog(mut self) -> Result<(Vec<E>, u64)> {
        let (mut events, overdue_at) = (Vec::new(), Instant::now() + PATIENCE);
        while self
            .line
            .as_ref()
            .is_some_and(|line| line.received <= MOST_COLLECTED)
        {
            events.extend(self.next_by(Some(overdue_at)).await?);
        }
        Ok((events, self.position))
    }

    async fn next_by(&mut self, overdue_at: Option<Instant>) -> Result<Option<E>> {
        loop {
            let entry = match std::mem::take(&mut self.has_missed) {
                true => Ok(Some(Entry::Missed)),
                false => self.read_entry(overdue_at).await,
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

    async fn read_entry(&mut self, overdue_at: Option<Instant>) -> Result<Option<Entry>> {
        let Some(line) = &mut self.line else {
            return Ok(None);
        };
        let alarm = overdue_at.map(|at| line.sleep_until(at));
        let answer = unless(alarm, async { Ok(line.receive().await) }).await;
        match answer.map_err(|_| line.give_up())?? {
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
