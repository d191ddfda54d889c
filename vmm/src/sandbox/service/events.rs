//! Reads the journal of a process, a cell or a watch, as events.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use spacelet_error::{Error, Result};
use spacelet_protocol::service::{JournalEntry, Request, Response};

use super::bundle::BundleReader;
use super::client::Client;
use crate::sandbox::call::ServiceCall;
use crate::sandbox::guest::ConnectionFault;
use crate::sandbox::mode::{Blocking, Mode};
use crate::sandbox::timeouts::GUEST_TIMEOUT;

/// How much of each output stream is collected.
const MAX_COLLECTED_BYTES: usize = 16 << 20;

/// Turns an entry into an event, unless it is only a part of one.
pub(super) type Decode<E> = fn(JournalEntry, &mut BundleReader) -> Option<E>;

/// What a process, a cell or a watch has done and goes on to do. When blocking, it is an iterator.
///
/// Events come from a journal in the guest. While this value exists none is dropped from there,
/// so if it isn't read, their source has to wait, as it would for a pipe. When nothing follows a
/// journal, it keeps its latest events: 1 MiB of them, or less if many journals are full.
#[derive(Debug)]
pub struct Events<E, M: Mode = Blocking> {
    /// `None` after the last event or an error.
    call: Option<ServiceCall>,
    decode: Decode<E>,
    bundles: BundleReader,
    /// How many entries have been read.
    entries: u64,
    /// How many entries had been read at the last event.
    position: u64,
    /// The journal had dropped entries before the first that was read, and no event has said so
    /// yet.
    has_missed: bool,
    /// When the guest should end the process or the cell.
    due_at: Option<Instant>,
    /// How much longer the host waits after `due_at`. Only time spent waiting for the guest counts.
    grace: Duration,
    mode: PhantomData<M>,
}

impl<E: Send, M: Mode> Events<E, M> {
    /// Takes over a stream that is about to relay a journal from `position`. If the guest was given
    /// a timeout, the host enforces that too.
    pub(super) async fn new(
        call: ServiceCall,
        position: u64,
        decode: Decode<E>,
        timeout_millis: Option<u64>,
    ) -> Result<Self> {
        let entries = call
            .receive_as(|response| match response {
                Response::Position(entries) => Some(entries),
                _ => None,
            })
            .await?;
        Ok(Self {
            call: Some(call),
            decode,
            bundles: BundleReader::default(),
            entries,
            position,
            has_missed: entries > position,
            // Tokio's timers overflow a little before `Instant` does.
            due_at: timeout_millis
                .map(Duration::from_millis)
                .filter(|timeout| timeout.as_secs() < u32::MAX.into())
                .map(|timeout| Instant::now() + timeout),
            grace: GUEST_TIMEOUT,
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
        client.call(Ok(Request::Follow { id, position }), move |call| {
            Self::new(call, position, decode, None)
        })
    }

    /// Waits for the next event. `None` comes after the last. Dropping the future loses none.
    pub fn receive(&mut self) -> M::Result<'_, Option<E>> {
        M::drive(self.next_event())
    }

    /// Where to follow the journal from, to get just the events after those received so far.
    /// It is valid in any process, and for copies of the sandbox.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next event, for a caller who has yet to see the last.
    pub(super) async fn expect_event(&mut self) -> Result<E> {
        self.next_event()
            .await?
            .ok_or_else(|| Error::invalid("the last event", "has been received already"))
    }

    /// All the events of a journal that the guest sends without waiting, and the position after
    /// them.
    pub(super) async fn collect_available(mut self) -> Result<(Vec<E>, u64)> {
        let mut events = Vec::new();
        while let Some(call) = &self.call
            && call.connection.bytes_received() + events.len() * size_of::<E>()
                <= MAX_COLLECTED_BYTES
        {
            events.extend(self.next_event().await?);
        }
        Ok((events, self.position))
    }

    async fn next_event(&mut self) -> Result<Option<E>> {
        loop {
            let entry = if std::mem::take(&mut self.has_missed) {
                Ok(Some(JournalEntry::Missed))
            } else {
                self.read_entry().await
            };
            let Ok(Some(entry)) = entry else {
                self.call = None;
                return entry.map(|_| None);
            };
            if let Some(event) = (self.decode)(entry, &mut self.bundles) {
                self.position = self.entries;
                return Ok(Some(event));
            }
        }
    }

    async fn read_entry(&mut self) -> Result<Option<JournalEntry>> {
        let Some(call) = &self.call else {
            return Ok(None);
        };
        let response = loop {
            let now = Instant::now();
            let is_due = self.due_at.is_some_and(|due_at| due_at <= now);
            if is_due && self.grace.is_zero() {
                return Err(call.end_guest(ConnectionFault::TimedOut).await);
            }
            let deadline = if is_due {
                Some(now + self.grace)
            } else {
                self.due_at
            };
            let response = call.receive_until(deadline).await?;
            if is_due {
                self.grace = self.grace.saturating_sub(now.elapsed());
            }
            if let Some(response) = response {
                break response;
            }
        };
        match response {
            Response::Entry(entry) => {
                self.entries = self.entries.saturating_add(1);
                Ok(Some(entry))
            }
            Response::Done => Ok(None),
            _ => Err(call.end_guest(ConnectionFault::UNEXPECTED_MESSAGE).await),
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
    let room = MAX_COLLECTED_BYTES - collected.len();
    collected.extend(&bytes[..room.min(bytes.len())]);
    bytes.len() > room
}
