//! The WebSockets over which a client serves a folder. The server and the client use the same code.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use hyper::header::{
    CONNECTION, HeaderName, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::select;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Bytes, Message};

use crate::{Code, Result};

const VERSION: &str = "13";
/// Keeps proxies from closing a quiet connection.
const PING_INTERVAL: Duration = Duration::from_secs(20);
/// A peer that answers no ping for this long is gone.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(90);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const CHUNK_BYTES: usize = 256 << 10;
const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// An open WebSocket, which sends pings while it is used.
pub struct WebSocket {
    socket: WebSocketStream<TokioIo<upgrade::Upgraded>>,
    pings: Interval,
    last_heard: Instant,
}

/// The headers with which a client asks for a WebSocket.
pub fn request_headers() -> [(HeaderName, String); 4] {
    [
        (CONNECTION, "Upgrade".into()),
        (UPGRADE, "websocket".into()),
        (SEC_WEBSOCKET_VERSION, VERSION.into()),
        (SEC_WEBSOCKET_KEY, generate_key()),
    ]
}

/// The response that grants a request's WebSocket, and that WebSocket once the response is sent.
pub(crate) fn accept<In, Out: Default>(
    mut request: Request<In>,
) -> Result<(
    Response<Out>,
    impl Future<Output = io::Result<WebSocket>> + use<In, Out>,
)> {
    let headers = request.headers();
    let has = |name, expected: &str| {
        let value = headers.get(name);
        value.is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(expected.as_bytes()))
    };
    let key = headers
        .get(SEC_WEBSOCKET_KEY)
        .filter(|_| has(UPGRADE, "websocket") && has(SEC_WEBSOCKET_VERSION, VERSION))
        .ok_or_else(|| Code::Invalid.because("the request must open a WebSocket"))?;
    let response = Response::builder()
        .status(StatusCode::SWITCHING_PROTOCOLS)
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()))
        .body(Out::default())
        .map_err(|error| Code::Internal.because(error))?;
    let upgrade = upgrade::on(&mut request);
    Ok((response, WebSocket::new(upgrade, Role::Server)))
}

impl WebSocket {
    /// The client's end, from the response to a request with [`request_headers`].
    pub async fn from_response<B>(response: Response<B>) -> io::Result<Self> {
        Self::new(upgrade::on(response), Role::Client).await
    }

    async fn new(upgrade: OnUpgrade, role: Role) -> io::Result<Self> {
        let stream = TokioIo::new(upgrade.await.map_err(io::Error::other)?);
        let config = WebSocketConfig::default()
            .max_message_size(Some(MAX_MESSAGE_BYTES))
            .max_frame_size(Some(MAX_MESSAGE_BYTES));
        let mut pings = interval_at(Instant::now() + PING_INTERVAL, PING_INTERVAL);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Self {
            socket: WebSocketStream::from_raw_socket(stream, role, Some(config)).await,
            pings,
            last_heard: Instant::now(),
        })
    }

    /// Sends JSON as a text message.
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let text = serde_json::to_string(message)?;
        self.send_frame(Message::text(text)).await
    }

    /// The next text message that parses as a `T`. Dropping the future loses no message.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        loop {
            select! {
                biased;
                message = self.socket.next() => {
                    self.last_heard = Instant::now();
                    if let Message::Text(text) = unless_closed(message)?
                        && let Ok(parsed) = serde_json::from_str(&text)
                    {
                        return Ok(parsed);
                    }
                }
                _ = self.pings.tick() => {
                    if self.last_heard.elapsed() > SILENCE_TIMEOUT {
                        return Err(ErrorKind::TimedOut.into());
                    }
                    self.send_frame(Message::Ping(Bytes::new())).await?;
                }
            }
        }
    }

    /// Closes the WebSocket, and waits a moment for the peer to do the same. A socket that is dropped
    /// with unread bytes is reset, which can discard what was sent last.
    pub async fn close(mut self) {
        let close = async {
            _ = self.socket.close(None).await;
            while let Some(Ok(_)) = self.socket.next().await {}
        };
        _ = timeout(CLOSE_TIMEOUT, close).await;
    }

    /// Copies bytes both ways between `stream` and binary messages, until either side ends.
    pub async fn relay(mut self, stream: UnixStream) -> io::Result<()> {
        stream.set_nonblocking(true)?;
        let (mut reader, mut writer) = tokio::net::UnixStream::from_std(stream)?.into_split();
        let (mut sink, mut source) = self.socket.split();
        let outward = async {
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                let message = select! {
                    count = reader.read(&mut buffer) => match count? {
                        0 => return sink.close().await.map_err(io::Error::other),
                        count => Message::binary(buffer[..count].to_vec()),
                    },
                    _ = self.pings.tick() => Message::Ping(Bytes::new()),
                };
                sink.send(message).await.map_err(io::Error::other)?;
            }
        };
        let inward = async {
            loop {
                let message = timeout(SILENCE_TIMEOUT, source.next()).await?;
                if let Message::Binary(bytes) = unless_closed(message)? {
                    writer.write_all(&bytes).await?;
                }
            }
        };
        select! {
            ended = outward => ended,
            ended = inward => ended,
        }
    }

    async fn send_frame(&mut self, message: Message) -> io::Result<()> {
        let sent = timeout(SILENCE_TIMEOUT, self.socket.send(message)).await?;
        sent.map_err(io::Error::other)
    }
}

fn unless_closed(message: Option<tungstenite::Result<Message>>) -> io::Result<Message> {
    match message {
        None | Some(Ok(Message::Close(_))) => Err(ErrorKind::UnexpectedEof.into()),
        Some(message) => message.map_err(io::Error::other),
    }
}
