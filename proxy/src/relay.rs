//! Relays a dialled connection, once the client's first bytes show that it asks for the allowed
//! site.

use std::io;
use std::mem;
use std::pin::pin;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};

use crate::connection::Connection;
use crate::destination::{Destination, Host, is_web_port};
use crate::dial::ServerStream;
use crate::http::HttpRelay;
use crate::inspect::Inspector;
use crate::policy::CheckLevel;
use crate::refusal::Refusal;
use crate::sniff::{ClientHello, FirstBytes, FirstLine, Protocol, SNIFF_TIMEOUT};
use crate::stream::{
    BUFFER_SIZE, DeferredWriteError, copy_and_shutdown, copy_bidirectional, with_prefix,
};
use crate::{Outcome, Policy, Stream};

/// The buffer for the server's first read, which is usually a short greeting.
const GREETING_BUFFER_SIZE: usize = 2048;

pub(crate) struct Relay<'a> {
    pub connection: &'a Arc<Connection>,
    pub policy: &'a Policy,
    pub destination: &'a Destination,
    pub check_level: CheckLevel,
    pub server: ServerStream,
}

/// Why a relay stopped before the copying began.
#[derive(derive_more::From)]
enum RelayError {
    #[from]
    Refused(Refusal),
    Io,
}

impl From<io::Error> for RelayError {
    fn from(_: io::Error) -> Self {
        Self::Io
    }
}

impl Relay<'_> {
    pub(crate) async fn run(mut self, client: &mut dyn Stream) -> Outcome {
        self.server.stream = Box::new(DeferredWriteError::new(self.server.stream));
        if self.check_level == CheckLevel::Raw {
            return copy_bidirectional(client, &mut self.server.stream).await;
        }
        let connection = self.connection;
        let mut first_bytes = FirstBytes::default();
        match self.check_and_relay(&mut first_bytes, client).await {
            Ok(outcome) => outcome,
            Err(RelayError::Refused(refusal)) => {
                connection.refuse(&refusal, first_bytes, client).await
            }
            Err(RelayError::Io) => Outcome::Reset,
        }
    }

    async fn check_and_relay(
        mut self,
        first_bytes: &mut FirstBytes,
        client: &mut dyn Stream,
    ) -> Result<Outcome, RelayError> {
        let mut greeting = ServerGreeting::default();
        self.detect_protocol(first_bytes, &mut greeting, client)
            .await?;
        match first_bytes.protocol() {
            _ if first_bytes.has_failed => Err(RelayError::Io),
            _ if first_bytes.bytes.is_empty() => self.relay_silent_client(&greeting, client).await,
            Protocol::Http => {
                let relay = HttpRelay::plaintext(
                    self.connection,
                    self.destination,
                    self.server.forward_proxy,
                );
                let mut client = with_prefix(mem::take(&mut first_bytes.bytes), client);
                Ok(Box::pin(relay.serve_http1(&mut client, self.server.stream)).await)
            }
            Protocol::Tls if self.server.forward_proxy.is_none() => {
                self.relay_tls(first_bytes, client).await
            }
            Protocol::CleartextHttp2 => Err(self
                .refuse_uncheckable("it speaks HTTP/2 without TLS")
                .into()),
            _ if self.allows_other_protocols(&greeting) => {
                self.relay_other(first_bytes, &mut greeting, client).await
            }
            _ => Err(self
                .refuse_uncheckable("it speaks neither HTTP nor HTTPS")
                .into()),
        }
    }

    /// Whether a protocol other than TLS and HTTP may pass. A server that has sent a greeting is no
    /// web server, so it hosts no other site that the client could ask for.
    fn allows_other_protocols(&self, greeting: &ServerGreeting) -> bool {
        self.check_level == CheckLevel::HostName
            && self.server.forward_proxy.is_none()
            && (greeting.was_received || !is_web_port(self.destination.port))
    }

    fn refuse_uncheckable(&self, what: &str) -> Refusal {
        let refusal = Refusal::denied(format!(
            "{what}, so the site that it asks for can't be checked"
        ));
        match self.check_level {
            CheckLevel::Inspected => refusal,
            _ => refusal.suggest_rule(&format!("tcp://{}", self.destination)),
        }
    }

    /// Holds the client's bytes back until they show a protocol, while the server's bytes pass.
    /// There is no timeout for a client that has sent nothing, or it could skip the checks by
    /// waiting.
    async fn detect_protocol(
        &mut self,
        first_bytes: &mut FirstBytes,
        greeting: &mut ServerGreeting,
        client: &mut dyn Stream,
    ) -> io::Result<()> {
        let mut deadline = pin!(sleep(SNIFF_TIMEOUT));
        loop {
            let allows_other = self.allows_other_protocols(greeting);
            let may_time_out = match first_bytes.protocol() {
                _ if first_bytes.is_finished => return Ok(()),
                // A line with no end may be all that the client sends before it wants an answer.
                Protocol::Undecided => {
                    allows_other
                        && !first_bytes.bytes.is_empty()
                        && first_bytes.first_line != FirstLine::Other
                }
                // The server's greeting may be on its way, as in SSH.
                Protocol::Other if !allows_other => true,
                _ => return Ok(()),
            };
            let was_empty = first_bytes.bytes.is_empty();
            tokio::select! {
                biased;
                () = first_bytes.read_more(client) => if was_empty {
                    deadline.as_mut().reset(Instant::now() + SNIFF_TIMEOUT);
                },
                length = greeting.read(&mut self.server.stream) => greeting.forward(length?, client).await?,
                () = &mut deadline, if may_time_out => return Ok(()),
            }
        }
    }

    /// Serves a client that half-closed without sending anything, and may still be reading.
    async fn relay_silent_client(
        mut self,
        greeting: &ServerGreeting,
        client: &mut dyn Stream,
    ) -> Result<Outcome, RelayError> {
        self.server.stream.shutdown().await?;
        if !greeting.is_finished {
            copy_and_shutdown(&mut self.server.stream, client).await?;
        }
        Ok(Outcome::Closed)
    }

    async fn relay_tls(
        mut self,
        first_bytes: &mut FirstBytes,
        client: &mut dyn Stream,
    ) -> Result<Outcome, RelayError> {
        let hello = first_bytes
            .read_client_hello(client)
            .await
            .ok_or_else(|| self.refuse_uncheckable("its ClientHello is unreadable"))?;
        self.check_server_name(&hello)?;
        if self.check_level == CheckLevel::Inspected {
            let inspector = Inspector::new(self.connection, self.destination)?;
            let mut client = with_prefix(first_bytes.bytes.clone(), client);
            return Ok(Box::pin(inspector.serve(
                self.policy,
                hello,
                &mut client,
                self.server.stream,
            ))
            .await?);
        }
        self.send_to_server(&mem::take(&mut first_bytes.bytes))
            .await?;
        Ok(copy_bidirectional(client, &mut self.server.stream).await)
    }

    fn check_server_name(&self, hello: &ClientHello) -> Result<(), Refusal> {
        let Destination { host, port } = self.destination;
        match &hello.server_name {
            Some(name) if Host::parse(name).is_ok_and(|named| named == *host) => Ok(()),
            Some(name) => Err(Refusal::denied(format!(
                "its TLS server name is {name:?}, another host"
            ))),
            None if matches!(host, Host::Address(_)) => Ok(()),
            // Many database clients send no server name.
            None if self.check_level == CheckLevel::HostName && !is_web_port(*port) => Ok(()),
            None => Err(self.refuse_uncheckable("it sends no TLS server name")),
        }
    }

    /// Relays a protocol other than TLS and HTTP. An unfinished first line is passed on one read at
    /// a time, in case it turns out to be an HTTP request line.
    async fn relay_other(
        mut self,
        first_bytes: &mut FirstBytes,
        greeting: &mut ServerGreeting,
        client: &mut dyn Stream,
    ) -> Result<Outcome, RelayError> {
        self.send_to_server(&mem::take(&mut first_bytes.bytes))
            .await?;
        while !first_bytes.first_line.is_decided() {
            tokio::select! {
                () = first_bytes.read_more(client) => {
                    if first_bytes.has_failed {
                        return Err(RelayError::Io);
                    }
                    if first_bytes.first_line == FirstLine::Http {
                        return Err(self.refuse_uncheckable("its request line stalled midway").into());
                    }
                    if first_bytes.bytes.is_empty() {
                        break;
                    }
                    self.send_to_server(&mem::take(&mut first_bytes.bytes)).await?;
                }
                length = greeting.read(&mut self.server.stream) => greeting.forward(length?, client).await?,
            }
        }
        if greeting.is_finished {
            copy_and_shutdown(client, &mut self.server.stream).await?;
            return Ok(Outcome::Closed);
        }
        Ok(copy_bidirectional(client, &mut self.server.stream).await)
    }

    async fn send_to_server(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.server.stream.write_all(bytes).await?;
        self.server.stream.flush().await
    }
}

/// What the server sends while the client's protocol is still unknown.
#[derive(Default)]
struct ServerGreeting {
    buffer: Vec<u8>,
    was_received: bool,
    /// The server has half-closed, and the half-close was passed on to the client.
    is_finished: bool,
}

impl ServerGreeting {
    /// Safe to cancel. Never returns once the server has closed its half.
    async fn read(&mut self, server: &mut dyn Stream) -> io::Result<usize> {
        if self.is_finished {
            return std::future::pending().await;
        }
        self.buffer.clear();
        self.buffer.reserve(if self.was_received {
            BUFFER_SIZE
        } else {
            GREETING_BUFFER_SIZE
        });
        server.read_buf(&mut self.buffer).await
    }

    /// Passes on the `length` bytes that were last read, or the half-close if there were none.
    async fn forward(&mut self, length: usize, client: &mut dyn Stream) -> io::Result<()> {
        if length == 0 {
            self.is_finished = true;
            return client.shutdown().await;
        }
        self.was_received = true;
        client.write_all(&self.buffer).await?;
        client.flush().await
    }
}
