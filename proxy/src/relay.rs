//! Carries a dialled connection, once the client's first bytes show that it means the allowed site.

use std::io;
use std::mem;
use std::pin::pin;
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::{Instant, sleep};

use crate::adapters::Replay;
use crate::connection::{Connection, PATIENCE};
use crate::drain::Draining;
use crate::http::Exchange;
use crate::inspect::Inspector;
use crate::name::{Destination, Host, is_web_port};
use crate::policy::Scrutiny;
use crate::refusal::Refusal;
use crate::route::Link;
use crate::sniff::{FirstLine, Hello, Opening, Protocol};
use crate::{Outcome, Policy, Stream};

/// Per direction. Nothing more is read until it is written, so a slow reader slows the sender.
pub(crate) const BUFFER: usize = 64 << 10;
/// For the few bytes that pass before the protocol is known.
const SMALL_BUFFER: usize = 2048;

/// Copies both ways until both have ended, passing a half-close along.
pub(crate) async fn pipe(client: &mut dyn Stream, server: &mut dyn Stream) -> Outcome {
    let ((from_client, to_client), (from_server, to_server)) = (split(client), split(server));
    match tokio::try_join!(carry(from_client, to_server), carry(from_server, to_client)) {
        Ok(_) => Outcome::Closed,
        Err(_) => Outcome::Reset,
    }
}

/// Copies one way and shuts down. Tokio's `copy` reads ahead, and loses what it holds on an error.
async fn carry(
    mut source: impl AsyncRead + Unpin,
    mut sink: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while source.read_buf(&mut buffer).await? > 0 {
        sink.write_all(&buffer).await?;
        sink.flush().await?;
        buffer.clear();
    }
    sink.shutdown().await
}

pub(crate) struct Relay<'a> {
    pub connection: &'a Arc<Connection>,
    pub policy: &'a Policy,
    pub destination: &'a Destination,
    pub scrutiny: Scrutiny,
    pub link: Link,
}

/// Why a relay stopped before the copying began.
enum Stop {
    Refused(Refusal),
    Broken,
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

impl Relay<'_> {
    pub(crate) async fn run(mut self, client: &mut dyn Stream) -> Outcome {
        self.link.stream = Box::new(Draining::new(self.link.stream));
        if self.scrutiny == Scrutiny::Raw {
            return pipe(client, &mut self.link.stream).await;
        }
        let connection = self.connection;
        let mut opening = Opening::default();
        match self.check_and_carry(&mut opening, client).await {
            Ok(outcome) => outcome,
            Err(Stop::Refused(refusal)) => connection.refuse(&refusal, opening, client).await,
            Err(Stop::Broken) => Outcome::Reset,
        }
    }

    async fn check_and_carry(
        mut self,
        opening: &mut Opening,
        client: &mut dyn Stream,
    ) -> Result<Outcome, Stop> {
        let mut greeting = Greeting::default();
        self.await_opening(opening, &mut greeting, client).await?;
        match opening.protocol() {
            _ if opening.is_broken => Err(Stop::Broken),
            _ if opening.bytes.is_empty() => self.carry_silent_client(&greeting, client).await,
            Protocol::Http => {
                let exchange =
                    Exchange::in_the_clear(self.connection, self.destination, self.link.forwarder);
                let mut client = Replay::new(mem::take(&mut opening.bytes), client);
                Ok(Box::pin(exchange.serve_http1(&mut client, self.link.stream)).await)
            }
            Protocol::Tls if self.link.forwarder.is_none() => self.carry_tls(opening, client).await,
            Protocol::ClearHttp2 => Err(self.uncheckable("it speaks HTTP/2 without TLS").into()),
            _ if self.admits_other_protocols(&greeting) => {
                self.carry_other(opening, &mut greeting, client).await
            }
            _ => Err(self.uncheckable("it speaks neither HTTP nor HTTPS").into()),
        }
    }

    /// Web servers never speak first, so one that does hosts no other site to be tricked into.
    fn admits_other_protocols(&self, greeting: &Greeting) -> bool {
        self.scrutiny == Scrutiny::Names
            && self.link.forwarder.is_none()
            && (greeting.was_heard || !is_web_port(self.destination.port))
    }

    fn uncheckable(&self, what: &str) -> Refusal {
        let refusal = Refusal::denied(format!(
            "{what}, so the site that it asks for can't be checked"
        ));
        match self.scrutiny {
            Scrutiny::Inspected => refusal,
            _ => refusal.lifted_by_rule(&format!("tcp://{}", self.destination)),
        }
    }

    /// Holds the client's bytes back until they show a protocol, while the server's pass freely.
    /// A silent client is waited for without end: waiting must not earn it a way around the checks.
    async fn await_opening(
        &mut self,
        opening: &mut Opening,
        greeting: &mut Greeting,
        client: &mut dyn Stream,
    ) -> io::Result<()> {
        let mut patience = pin!(sleep(PATIENCE));
        loop {
            let admits_other = self.admits_other_protocols(greeting);
            let may_give_up = match opening.protocol() {
                _ if opening.is_over => return Ok(()),
                // A line with no end may be all that the client sends before it wants an answer.
                Protocol::Undecided => {
                    admits_other
                        && !opening.bytes.is_empty()
                        && opening.first_line != FirstLine::Other
                }
                // The server's greeting may be on its way, as in SSH.
                Protocol::Other if !admits_other => true,
                _ => return Ok(()),
            };
            let was_empty = opening.bytes.is_empty();
            tokio::select! {
                biased;
                () = opening.read_more(client) => if was_empty {
                    patience.as_mut().reset(Instant::now() + PATIENCE);
                },
                heard = greeting.listen(&mut self.link.stream) => greeting.pass_on(heard?, client).await?,
                () = &mut patience, if may_give_up => return Ok(()),
            }
        }
    }

    /// The client closed its half without a word, and may still be listening.
    async fn carry_silent_client(
        mut self,
        greeting: &Greeting,
        client: &mut dyn Stream,
    ) -> Result<Outcome, Stop> {
        self.link.stream.shutdown().await?;
        if !greeting.is_over {
            carry(&mut self.link.stream, client).await?;
        }
        Ok(Outcome::Closed)
    }

    async fn carry_tls(
        mut self,
        opening: &mut Opening,
        client: &mut dyn Stream,
    ) -> Result<Outcome, Stop> {
        let hello = opening
            .read_hello(client)
            .await
            .ok_or_else(|| self.uncheckable("its ClientHello is unreadable"))?;
        self.check_server_name(&hello)?;
        if self.scrutiny == Scrutiny::Inspected {
            let inspector = Inspector::new(self.connection, self.destination)?;
            let mut client = Replay::new(opening.bytes.clone(), client);
            return Ok(Box::pin(inspector.serve(
                self.policy,
                hello,
                &mut client,
                self.link.stream,
            ))
            .await?);
        }
        self.send(&mem::take(&mut opening.bytes)).await?;
        Ok(pipe(client, &mut self.link.stream).await)
    }

    fn check_server_name(&self, hello: &Hello) -> Result<(), Refusal> {
        let Destination { host, port } = self.destination;
        match &hello.server_name {
            Some(name) if Host::parse(name).is_ok_and(|named| named == *host) => Ok(()),
            Some(name) => Err(Refusal::denied(format!(
                "its TLS server name is {name:?}, another host"
            ))),
            None if matches!(host, Host::Address(_)) => Ok(()),
            // Many database clients send none.
            None if self.scrutiny == Scrutiny::Names && !is_web_port(*port) => Ok(()),
            None => Err(self.uncheckable("it sends no TLS server name")),
        }
    }

    /// Passes a first line that is still unfinished piece by piece, in case it turns into HTTP.
    async fn carry_other(
        mut self,
        opening: &mut Opening,
        greeting: &mut Greeting,
        client: &mut dyn Stream,
    ) -> Result<Outcome, Stop> {
        self.send(&mem::take(&mut opening.bytes)).await?;
        while !opening.first_line.is_settled() {
            tokio::select! {
                () = opening.read_more(client) => {
                    if opening.is_broken {
                        return Err(Stop::Broken);
                    }
                    if opening.first_line == FirstLine::Http {
                        return Err(self.uncheckable("its request line stalled midway").into());
                    }
                    if opening.bytes.is_empty() {
                        break;
                    }
                    self.send(&mem::take(&mut opening.bytes)).await?;
                }
                heard = greeting.listen(&mut self.link.stream) => greeting.pass_on(heard?, client).await?,
            }
        }
        if greeting.is_over {
            carry(client, &mut self.link.stream).await?;
            return Ok(Outcome::Closed);
        }
        Ok(pipe(client, &mut self.link.stream).await)
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.link.stream.write_all(bytes).await?;
        self.link.stream.flush().await
    }
}

/// What the server says while the client's protocol is still unknown.
#[derive(Default)]
struct Greeting {
    buffer: Vec<u8>,
    was_heard: bool,
    /// The server closed its half, and the client was told.
    is_over: bool,
}

impl Greeting {
    /// Safe to cancel. Never returns once the server has closed its half.
    async fn listen(&mut self, server: &mut dyn Stream) -> io::Result<usize> {
        if self.is_over {
            return std::future::pending().await;
        }
        self.buffer.clear();
        self.buffer
            .reserve(if self.was_heard { BUFFER } else { SMALL_BUFFER });
        server.read_buf(&mut self.buffer).await
    }

    async fn pass_on(&mut self, length: usize, client: &mut dyn Stream) -> io::Result<()> {
        if length == 0 {
            self.is_over = true;
            return client.shutdown().await;
        }
        self.was_heard = true;
        client.write_all(&self.buffer).await?;
        client.flush().await
    }
}
