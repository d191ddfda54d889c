//! Tells from a client's first bytes what it speaks, and which site it asks for.

use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout_at};

use crate::Stream;

/// The most that is held back for a ClientHello or a request line.
const MAX_OPENING: usize = 80 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Tls,
    Http,
    /// HTTP/2 without TLS.
    ClearHttp2,
    Other,
    /// More bytes may make it TLS or HTTP.
    Undecided,
}

/// Watches the first line of a stream for the shape `METHOD TARGET HTTP/`.
///
/// It is as lenient as the most lenient server, so that what a server might take for HTTP is
/// never passed along as something else.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum FirstLine {
    #[default]
    Blank,
    Method,
    /// Holds how much of `VERSION` has matched.
    Target(usize),
    Http,
    Other,
}

impl FirstLine {
    const VERSION: &[u8] = b" HTTP/";

    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            if self.is_settled() {
                return;
            }
            *self = self.after(byte);
        }
    }

    pub(crate) fn is_settled(self) -> bool {
        matches!(self, Self::Http | Self::Other)
    }

    fn after(self, byte: u8) -> Self {
        let is_space = matches!(byte, b' ' | b'\t' | b'\r' | 0x0b | 0x0c);
        let is_token = byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte);
        match self {
            Self::Blank if is_space || byte == b'\n' => Self::Blank,
            Self::Blank | Self::Method if is_token => Self::Method,
            Self::Method | Self::Target(_) if is_space => Self::Target(1),
            Self::Target(matched) if byte.to_ascii_uppercase() == Self::VERSION[matched] => {
                if matched + 1 == Self::VERSION.len() {
                    Self::Http
                } else {
                    Self::Target(matched + 1)
                }
            }
            Self::Target(_) if byte != b'\n' => Self::Target(0),
            _ => Self::Other,
        }
    }
}

/// What a client has sent and the server has not yet seen.
#[derive(Default)]
pub(crate) struct Opening {
    pub bytes: Vec<u8>,
    pub first_line: FirstLine,
    /// The client closed its half, failed, or sent too much: no more will be read here.
    pub is_over: bool,
    /// It is over because a read failed, which a socket reports only once.
    pub is_broken: bool,
}

impl Opening {
    /// Safe to cancel.
    pub(crate) async fn read_more(&mut self, client: &mut dyn Stream) {
        let known = self.bytes.len();
        self.bytes.reserve(4096);
        let result = client.read_buf(&mut self.bytes).await;
        self.first_line.feed(&self.bytes[known..]);
        self.is_broken |= result.is_err();
        self.is_over = !matches!(result, Ok(1..)) || self.bytes.len() > MAX_OPENING;
    }

    /// Reads until the protocol is known, or `patience` runs out.
    pub(crate) async fn read_for(&mut self, client: &mut dyn Stream, patience: Duration) {
        let deadline = Instant::now() + patience;
        while self.protocol() == Protocol::Undecided && !self.is_over {
            if timeout_at(deadline, self.read_more(client)).await.is_err() {
                return;
            }
        }
    }

    pub(crate) fn protocol(&self) -> Protocol {
        match (self.bytes.as_slice(), self.first_line) {
            // Any kind of record counts, since servers skip some that precede the ClientHello.
            ([0x14..=0x18], _) => Protocol::Undecided,
            ([0x14..=0x18, 3, ..], _) => Protocol::Tls,
            (bytes, FirstLine::Http) if bytes.starts_with(b"PRI * HTTP/") => Protocol::ClearHttp2,
            (_, FirstLine::Http) => Protocol::Http,
            (_, FirstLine::Other) => Protocol::Other,
            _ => Protocol::Undecided,
        }
    }

    /// Reads a whole ClientHello, however it is split into reads and records.
    pub(crate) async fn read_hello(&mut self, client: &mut dyn Stream) -> Option<Hello> {
        let mut acceptor = Acceptor::default();
        let mut fed = 0;
        loop {
            while fed < self.bytes.len() {
                match acceptor.read_tls(&mut &self.bytes[fed..]) {
                    Ok(length @ 1..) => fed += length,
                    _ => return None,
                }
                if let Some(accepted) = acceptor.accept().ok()? {
                    let hello = accepted.client_hello();
                    return Some(Hello {
                        server_name: hello.server_name().map(str::to_owned),
                        protocols: hello
                            .alpn()
                            .into_iter()
                            .flatten()
                            .map(<[u8]>::to_vec)
                            .collect(),
                    });
                }
            }
            if self.is_over {
                return None;
            }
            self.read_more(client).await;
        }
    }
}

pub(crate) struct Hello {
    pub server_name: Option<String>,
    /// Offered through ALPN.
    pub protocols: Vec<Vec<u8>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protocols_are_told_apart_however_the_bytes_are_split() {
        for (bytes, expected) in [
            (&b"GET / HTTP/1.1\r\n"[..], Protocol::Http),
            (b"\r\n\n get\t/a b  http/1.0", Protocol::Http),
            (b"M-SEARCH * HTTP/1.1", Protocol::Http),
            (b"PRI * HTTP/2.0\r\n", Protocol::ClearHttp2),
            (b"\x16\x03\x01", Protocol::Tls),
            (b"\x15\x03\x03", Protocol::Tls),
            (b"\x16", Protocol::Undecided),
            (b"GET /a HTT", Protocol::Undecided),
            (b"GET key\r\nGET / HTTP/1.1", Protocol::Other),
            (b"SSH-2.0-client x\r\n", Protocol::Other),
            (b"*1\r\n$4\r\nPING\r\n", Protocol::Other),
            (b"\0\0\0\x08\x04\xd2\x16\x2f", Protocol::Other),
        ] {
            for size in 1..=bytes.len() {
                let mut opening = Opening {
                    bytes: bytes.to_vec(),
                    ..Opening::default()
                };
                bytes
                    .chunks(size)
                    .for_each(|chunk| opening.first_line.feed(chunk));
                assert_eq!(opening.protocol(), expected, "{}", bytes.escape_ascii());
            }
        }
    }
}
