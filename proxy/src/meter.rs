//! Counts a guest's bytes, holds them to the bandwidth limit, and notices silence.

use std::io;
use std::num::NonZeroU64;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use crate::Stream;
use crate::limits::Pacer;
use crate::proxy::Sandbox;

/// The bytes of all of a sandbox's connections.
#[derive(Default)]
pub(crate) struct Totals {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// One connection's counters.
pub(crate) struct Meter {
    pub started: Instant,
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// The bandwidth limit in force; zero for none.
    bytes_per_second: AtomicU64,
    /// Counted from `started`. It lies ahead while the limit holds the connection back.
    active_until_ms: AtomicU64,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self {
            started: Instant::now(),
            sent: 0.into(),
            received: 0.into(),
            bytes_per_second: 0.into(),
            active_until_ms: 0.into(),
        }
    }

    pub(crate) fn set_bandwidth(&self, limit: Option<NonZeroU64>) {
        self.bytes_per_second
            .store(limit.map_or(0, NonZeroU64::get), Relaxed);
    }

    fn bandwidth(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.bytes_per_second.load(Relaxed))
    }

    pub(crate) fn keep_active_until(&self, time: Instant) {
        self.active_until_ms
            .fetch_max((time - self.started).as_millis() as u64, Relaxed);
    }

    /// Returns once nothing has passed for `limit`.
    pub(crate) async fn idle_for(&self, limit: Duration) {
        loop {
            let active_until = Duration::from_millis(self.active_until_ms.load(Relaxed));
            match active_until
                .saturating_add(limit)
                .saturating_sub(self.started.elapsed())
            {
                Duration::ZERO => return,
                remaining => sleep(remaining).await,
            }
        }
    }
}

/// One direction's place in the queue for bandwidth. Each transfer first waits out the debt that
/// it finds, once, so that busy connections can't starve it.
#[derive(Default)]
enum Turn {
    #[default]
    Unasked,
    Waiting(Pin<Box<Sleep>>),
    Granted,
}

impl Turn {
    /// Gives the number of bytes that the next transfer may move.
    fn poll(&mut self, cx: &mut Context<'_>, meter: &Meter, pacer: &Pacer) -> Poll<usize> {
        let Some(rate) = meter.bandwidth() else {
            return Poll::Ready(usize::MAX);
        };
        if let Self::Unasked = self
            && let Some(time) = pacer.blocked_until()
        {
            meter.keep_active_until(time);
            *self = Self::Waiting(Box::pin(sleep_until(time)));
        }
        if let Self::Waiting(timer) = self {
            ready!(timer.as_mut().poll(cx));
        }
        *self = Self::Granted;
        Poll::Ready(usize::try_from(rate.get().div_ceil(10)).unwrap_or(usize::MAX))
    }
}

/// The guest's stream, metered.
pub(crate) struct Metered<'a> {
    stream: &'a mut dyn Stream,
    meter: &'a Meter,
    pacer: &'a Pacer,
    totals: &'a Totals,
    read_turn: Turn,
    write_turn: Turn,
}

impl<'a> Metered<'a> {
    pub(crate) fn new(stream: &'a mut dyn Stream, meter: &'a Meter, sandbox: &'a Sandbox) -> Self {
        Self {
            stream,
            meter,
            pacer: &sandbox.byte_pacer,
            totals: &sandbox.totals,
            read_turn: Turn::Unasked,
            write_turn: Turn::Unasked,
        }
    }

    fn count(&self, counters: [&AtomicU64; 2], bytes: usize) {
        for counter in counters {
            counter.fetch_add(bytes as u64, Relaxed);
        }
        self.meter.keep_active_until(Instant::now());
        if let Some(rate) = self.meter.bandwidth() {
            self.pacer.charge(bytes as u64, rate);
        }
    }
}

impl AsyncRead for Metered<'_> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let allowed = ready!(this.read_turn.poll(cx, this.meter, this.pacer));
        let stream = Pin::new(&mut *this.stream);
        let before = buf.filled().len();
        if allowed >= buf.remaining() {
            ready!(stream.poll_read(cx, buf))?;
        } else {
            let mut part = ReadBuf::new(buf.initialize_unfilled_to(allowed));
            ready!(stream.poll_read(cx, &mut part))?;
            let length = part.filled().len();
            buf.advance(length);
        }
        this.read_turn = Turn::Unasked;
        let counters = [&this.meter.sent, &this.totals.sent];
        this.count(counters, buf.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let allowed = ready!(this.write_turn.poll(cx, this.meter, this.pacer)).min(data.len());
        let written = ready!(Pin::new(&mut *this.stream).poll_write(cx, &data[..allowed]))?;
        this.write_turn = Turn::Unasked;
        this.count([&this.meter.received, &this.totals.received], written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
