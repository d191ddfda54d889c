//! Detects a client's protocol, and the TLS server name that it asks for, from its first bytes.

use std::time::Duration;

use rustls::server::Acceptor;
use tokio::io::AsyncReadExt;
use tokio::time::{Instant, timeout_at};

use crate::Stream;

/// How long a client on a port other than 80 and 443 has to show its protocol. It may be waiting
/// for the server's greeting, and would take a longer delay for a hang.
pub(crate) const SNIFF_TIMEOUT: Duration = Duration::from_millis(200);
/// The most bytes that are held back for a ClientHello or a request line.
const MAX_FIRST_BYTES: usize = 80 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Tls,
    Http,
    /// HTTP/2 without TLS.
    CleartextHttp2,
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
            if self.is_decided() {
                return;
            }
            *self = self.next_state(byte);
        }
    }

    pub(crate) fn is_decided(self) -> bool {
        matches!(self, Self::Http | Self::Other)
    }

    fn next_state(self, byte: u8) -> Self {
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
pub(crate) struct FirstBytes {
    pub bytes: Vec<u8>,
    pub first_line: FirstLine,
    /// The client half-closed, failed, or sent too much, so no more will be read here.
    pub is_finished: bool,
    /// A read failed. This is remembered because a socket reports an error only once.
    pub has_failed: bool,
}

impl FirstBytes {
    /// Safe to cancel.
    pub(crate) async fn read_more(&mut self, client: &mut dyn Stream) {
        let old_len = self.bytes.len();
        self.bytes.reserve(4096);
        let result = client.read_buf(&mut self.bytes).await;
        self.first_line.feed(&self.bytes[old_len..]);
        self.has_failed |= result.is_err();
        self.is_finished = !matches!(result, Ok(1..)) || self.bytes.len() > MAX_FIRST_BYTES;
    }

    /// Reads until the protocol is known, or `timeout` runs out.
    pub(crate) async fn read_until_detected(&mut self, client: &mut dyn Stream, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while self.protocol() == Protocol::Undecided && !self.is_finished {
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
            (bytes, FirstLine::Http) if bytes.starts_with(b"PRI * HTTP/") => {
                Protocol::CleartextHttp2
            }
            (_, FirstLine::Http) => Protocol::Http,
            (_, FirstLine::Other) => Protocol::Other,
            _ => Protocol::Undecided,
        }
    }

    /// Reads a whole ClientHello, however it is split into reads and records.
    pub(crate) async fn read_client_hello(
        &mut self,
        client: &mut dyn Stream,
    ) -> Option<ClientHello> {
        let mut acceptor = Acceptor::default();
        let mut consumed = 0;
        loop {
            while consumed < self.bytes.len() {
                match acceptor.read_tls(&mut &self.bytes[consumed..]) {
                    Ok(length @ 1..) => consumed += length,
                    _ => return None,
                }
                if let Some(accepted) = acceptor.accept().ok()? {
                    let hello = accepted.client_hello();
                    return Some(ClientHello {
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
            if self.is_finished {
                return None;
            }
            self.read_more(client).await;
        }
    }
}

pub(crate) struct ClientHello {
    pub server_name: Option<String>,
    /// The protocols offered through ALPN.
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
            (b"PRI * HTTP/2.0\r\n", Protocol::CleartextHttp2),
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
                let mut first_bytes = FirstBytes {
                    bytes: bytes.to_vec(),
                    ..FirstBytes::default()
                };
                for chunk in bytes.chunks(size) {
                    first_bytes.first_line.feed(chunk);
                }
                assert_eq!(first_bytes.protocol(), expected, "{}", bytes.escape_ascii());
            }
        }
    }
}
