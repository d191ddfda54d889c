//! A stream to the guest's service. Its futures run on any executor, since the template's own
//! threads watch its socket and its timers.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read};
use std::marker::PhantomData;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use spacelet_error::{During, Error, Result, StopReason};
use spacelet_protocol::service::{Answer, Call, Kind, SERVICE_PORT};
use spacelet_protocol::{FrameReader, encode};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{Sleep, sleep_until};

use super::patience::Patience;
use crate::network::Gateway;
use crate::sandbox::channel::{OUT_OF_TURN, guest_error};
use crate::sandbox::mode::dropped;
use crate::sandbox::{Async, Inner, Mode, Sandbox};

const ACTION: &str = "reach the sandbox";
/// A dying worker's streams close a moment before the reason can be learnt.
const END_TICK: Duration = Duration::from_millis(20);
const END_TICKS: u32 = 100;
const MOST_LISTED_BYTES: usize = 64 << 20;
/// Its handle, and the allocator's smallest block.
const STRING_OVERHEAD: usize = size_of::<String>() + 32;

/// What every handle holds. It doesn't keep the sandbox alive.
#[derive(Debug, Clone)]
pub(super) struct Client<M>(Weak<Inner>, PhantomData<M>);

impl<M: Mode> Sandbox<M> {
    pub(super) fn client(&self) -> Client<M> {
        Client(Arc::downgrade(&self.inner), PhantomData)
    }
}

impl<M: Mode> Client<M> {
    /// Opens a stream, and sends `call` on it.
    pub(super) async fn open(&self, call: &Call) -> Result<Line> {
        let sandbox = self.0.upgrade().ok_or_else(dropped)?;
        let gateway = sandbox.egress.gateway.clone();
        let is_resumed = sandbox.channel.resumed_at.get().is_some();
        drop(sandbox);
        let sandbox = self.0.clone();
        // No code may run before the guest has its own randomness and the present time.
        if !is_resumed {
            let resume =
                |it: &Weak<Inner>| it.upgrade().ok_or_else(dropped)?.channel.await_resume();
            Async::offload(gateway.runtime(), &sandbox, resume).await?;
        }
        let mut line = Line::connect(sandbox, gateway)?;
        line.send(call).await?;
        Ok(line)
    }

    /// Makes a call that is answered with `Done`.
    pub(super) fn order(&self, call: Call) -> M::Result<'_, ()> {
        M::drive(async move { self.open(&call).await?.done().await })
    }

    /// Checks that `id` is known, and returns its process's number.
    pub(super) async fn find(&self, kind: Kind, id: u64) -> Result<u32> {
        let (_, pid) = self.open(&Call::Find(kind, id)).await?.found().await?;
        Ok(pid)
    }

    /// Makes a call that is answered with a list.
    pub(super) async fn list<T>(
        &self,
        call: &Call,
        item: fn(Answer) -> Option<T>,
    ) -> Result<Vec<T>> {
        let (mut line, mut items) = (self.open(call).await?, Vec::new());
        line.patience.limit_all(Instant::now());
        let mut overhead = 0;
        while line.received + overhead <= MOST_LISTED_BYTES {
            let answer = line.receive().await?;
            if answer == Answer::Done {
                return Ok(items);
            }
            overhead += size_of::<T>() + overhead_of(&answer);
            items.push(item(answer).ok_or_else(|| line.out_of_turn())?);
        }
        let problem = format!("is over the limit of {} MiB", MOST_LISTED_BYTES >> 20);
        Err(Error::invalid("the list", problem))
    }
}

/// The memory that an answer's lists take beyond its length, in which an empty string is one byte.
fn overhead_of(answer: &Answer) -> usize {
    let Answer::Process { spawn, .. } = answer else {
        return 0;
    };
    (spawn.args.len() + 2 * spawn.surroundings.env.len()) * STRING_OVERHEAD
}

/// Dropping one of its futures loses nothing, and leaves no frame half sent.
#[derive(Debug)]
pub(super) struct Line {
    stream: UnixStream,
    incoming: FrameReader,
    pub(super) received: usize,
    outgoing: Vec<u8>,
    sandbox: Weak<Inner>,
    pub(super) patience: Patience,
    gateway: Arc<Gateway>,
}

impl Line {
    fn connect(sandbox: Weak<Inner>, gateway: Arc<Gateway>) -> Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair().during(ACTION)?;
        let inner = sandbox.upgrade().ok_or_else(dropped)?;
        // If the worker has ended, the stream ends, and the reason is found then.
        if let Err(error) = inner.channel.worker.connect(SERVICE_PORT, theirs)
            && error.kind() == ErrorKind::TimedOut
        {
            return Err(error).during(ACTION);
        }
        Self::over(ours, sandbox, gateway)
    }

    fn over(
        ours: std::os::unix::net::UnixStream,
        sandbox: Weak<Inner>,
        gateway: Arc<Gateway>,
    ) -> Result<Self> {
        ours.set_nonblocking(true).during(ACTION)?;
        let stream = {
            let _runtime = gateway.runtime().enter();
            UnixStream::from_std(ours).during(ACTION)?
        };
        Ok(Self {
            stream,
            incoming: FrameReader::default(),
            received: 0,
            outgoing: Vec::new(),
            sandbox,
            patience: Patience::default(),
            gateway,
        })
    }

    pub(super) async fn send(&mut self, call: &Call) -> Result<()> {
        encode(call, &mut self.outgoing).during("send a request to the sandbox")?;
        let deadline = self.patience.deadline(Instant::now());
        while !self.outgoing.is_empty() {
            let alarm = deadline.map(|at| self.sleep_until(at));
            match unless(alarm, self.stream.write(&self.outgoing)).await {
                Ok(count) => drop(self.outgoing.drain(..count)),
                Err(error) if error.kind() == ErrorKind::TimedOut => Err(error).during(ACTION)?,
                // The guest says why before it hangs up.
                Err(_) => return self.receive().await.and_then(|_| Err(self.out_of_turn())),
            }
        }
        Ok(())
    }

    /// The next answer. `Failed` becomes an error.
    pub(super) async fn receive(&mut self) -> Result<Answer> {
        let deadline = self.patience.deadline(Instant::now());
        loop {
            match self.incoming.take() {
                Ok(Some(Answer::Failed { errno, message })) => Err(guest_error(errno, &message))?,
                Ok(Some(answer)) => return Ok(answer),
                Ok(None) => self.fill(deadline).await?,
                Err(_) => Err(self.violation("sent a malformed message"))?,
            }
        }
    }

    pub(super) async fn done(&mut self) -> Result<()> {
        match self.receive().await? {
            Answer::Done => Ok(()),
            _ => Err(self.out_of_turn()),
        }
    }

    /// An id, and a process's number.
    pub(super) async fn found(&mut self) -> Result<(u64, u32)> {
        match self.receive().await? {
            Answer::Found { id, pid } => Ok((id, pid)),
            _ => Err(self.out_of_turn()),
        }
    }

    async fn fill(&mut self, deadline: Option<Instant>) -> Result<()> {
        let readable = poll_fn(|context| self.stream.poll_read_ready(context));
        let alarm = deadline.map(|at| self.sleep_until(at));
        unless(alarm, readable).await.during(ACTION)?;
        match self.incoming.fill(AtOnce(&self.stream)) {
            Ok(count @ 1..) => self.received = self.received.saturating_add(count),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return self.explain_end().await,
        }
        Ok(())
    }

    async fn explain_end(&self) -> Result<()> {
        for _ in 0..END_TICKS {
            let sandbox = self.sandbox.upgrade().ok_or_else(dropped);
            sandbox.and_then(|it| it.channel.worker.check_alive())?;
            self.sleep_until(Instant::now() + END_TICK).await;
        }
        let cause = "it closed the stream, as it does when too many are open";
        Err(io::Error::new(ErrorKind::ConnectionReset, cause)).during(ACTION)
    }

    pub(super) fn sleep_until(&self, time: Instant) -> Sleep {
        let _runtime = self.gateway.runtime().enter();
        sleep_until(time.into())
    }

    pub(super) fn out_of_turn(&self) -> Error {
        self.violation(OUT_OF_TURN)
    }

    fn violation(&self, what: &str) -> Error {
        (self.sandbox.upgrade()).map_or_else(dropped, |it| it.channel.violation(what))
    }

    /// Ends the sandbox, which has let a deadline pass.
    pub(super) fn give_up(&self) -> Error {
        (self.sandbox.upgrade()).map_or_else(dropped, |it| it.channel.end(StopReason::Unresponsive))
    }
}

/// Does `work`, unless `alarm` comes first.
pub(super) async fn unless<T>(
    alarm: Option<Sleep>,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let Some(alarm) = alarm else {
        return work.await;
    };
    tokio::select! {
        biased;
        result = work => result,
        () = alarm => Err(ErrorKind::TimedOut.into()),
    }
}

struct AtOnce<'a>(&'a UnixStream);

impl Read for AtOnce<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.try_read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use spacelet_protocol::Bytes;

    use super::*;
    use crate::Command;

    #[test]
    fn a_byte_now_and_then_earns_a_guest_no_time() {
        let gateway = Gateway::start(None).unwrap();
        let (ours, mut guest) = std::os::unix::net::UnixStream::pair().unwrap();
        let mut line = Line::over(ours, Weak::new(), gateway.clone()).unwrap();
        line.patience.each = Some(Duration::from_millis(200));
        // The frame would take it 20 s, and be malformed.
        let trickle = std::thread::spawn(move || {
            for byte in [2000u32.to_le_bytes().to_vec(), vec![0xff; 2000]].concat() {
                guest.write_all(&[byte])?;
                std::thread::sleep(Duration::from_millis(10));
            }
            io::Result::Ok(())
        });
        let error = gateway.runtime().block_on(line.receive()).unwrap_err();
        assert!(matches!(error, Error::Io { cause, .. } if cause.kind() == ErrorKind::TimedOut));
        drop(line);
        assert!(trickle.join().unwrap().is_err());
    }

    #[test]
    fn empty_arguments_count_for_the_memory_that_they_take() {
        let mut spawn = Command::new("true").request().unwrap();
        spawn.args = vec![Bytes::new(); 1000];
        spawn.surroundings.env = vec![Default::default(); 1000];
        let (id, pid) = (1, 1);
        assert!(overhead_of(&Answer::Process { id, pid, spawn }) >= 3000 * size_of::<String>());
    }
}
