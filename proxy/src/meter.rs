//! Counts a guest's bytes, applies the bandwidth limit, and detects an idle connection.

use std::io;
use std::num::NonZeroU64;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep, sleep_until};

use crate::Stream;
use crate::rate_limiter::RateLimiter;

/// Bytes that the guest has sent and received, on one connection or on all.
#[derive(Default)]
pub(crate) struct ByteCounts {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// One connection's counters.
pub(crate) struct Meter {
    pub started: Instant,
    pub bytes: ByteCounts,
    /// The bandwidth limit in force; zero for none.
    bytes_per_second: AtomicU64,
    /// When the connection was last active, counted from `started`. It is in the future while the
    /// bandwidth limit delays the connection, since that wait is not idleness.
    active_until_ms: AtomicU64,
}

impl Meter {
    pub(crate) fn new() -> Self {
        Self {
            started: Instant::now(),
            bytes: ByteCounts::default(),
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

    /// Returns once no bytes have passed for `limit`.
    pub(crate) async fn wait_until_idle(&self, limit: Duration) {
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

/// Whether one direction's next transfer may run under the bandwidth limit. A transfer asks the
/// limiter for its delay only once, so that busy connections can't starve it.
#[derive(Default)]
enum ThrottleState {
    #[default]
    Idle,
    Waiting(Pin<Box<Sleep>>),
    Ready,
}

impl ThrottleState {
    /// Returns the number of bytes that the next transfer may move.
    fn poll(&mut self, cx: &mut Context<'_>, meter: &Meter, limiter: &RateLimiter) -> Poll<usize> {
        let Some(rate) = meter.bandwidth() else {
            return Poll::Ready(usize::MAX);
        };
        if let Self::Idle = self
            && let Some(time) = limiter.blocked_until()
        {
            meter.keep_active_until(time);
            *self = Self::Waiting(Box::pin(sleep_until(time)));
        }
        if let Self::Waiting(timer) = self {
            ready!(timer.as_mut().poll(cx));
        }
        *self = Self::Ready;
        Poll::Ready(usize::try_from(rate.get().div_ceil(10)).unwrap_or(usize::MAX))
    }
}

/// The guest's stream, with its bytes counted and held to the bandwidth limit.
pub(crate) struct Metered<'a> {
    stream: &'a mut dyn Stream,
    meter: &'a Meter,
    limiter: &'a RateLimiter,
    totals: &'a ByteCounts,
    read_throttle: ThrottleState,
    write_throttle: ThrottleState,
}

impl<'a> Metered<'a> {
    pub(crate) fn new(
        stream: &'a mut dyn Stream,
        meter: &'a Meter,
        limiter: &'a RateLimiter,
        totals: &'a ByteCounts,
    ) -> Self {
        Self {
            stream,
            meter,
            limiter,
            totals,
            read_throttle: ThrottleState::Idle,
            write_throttle: ThrottleState::Idle,
        }
    }

    fn count(&self, counters: [&AtomicU64; 2], bytes: usize) {
        for counter in counters {
            counter.fetch_add(bytes as u64, Relaxed);
        }
        self.meter.keep_active_until(Instant::now());
        if let Some(rate) = self.meter.bandwidth() {
            self.limiter.charge(bytes as u64, rate);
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
        let allowed = ready!(this.read_throttle.poll(cx, this.meter, this.limiter));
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
        this.read_throttle = ThrottleState::Idle;
        let counters = [&this.meter.bytes.sent, &this.totals.sent];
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
        let allowed =
            ready!(this.write_throttle.poll(cx, this.meter, this.limiter)).min(data.len());
        let written = ready!(Pin::new(&mut *this.stream).poll_write(cx, &data[..allowed]))?;
        this.write_throttle = ThrottleState::Idle;
        this.count([&this.meter.bytes.received, &this.totals.received], written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut *self.stream).poll_shutdown(cx)
    }
}
