//! Going out through another HTTP proxy.

use std::io;

use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::name::{Destination, parse_port, split_port};
use crate::{PolicyError, Secret, Stream};

const MAX_REPLY_HEAD: u64 = 16 << 10;

#[derive(Clone, Debug)]
pub(crate) struct Upstream {
    pub server: Destination,
    pub credentials: Option<HeaderValue>,
    pub resolves_names: bool,
}

impl Upstream {
    pub(crate) fn parse(url: &str, resolves_names: bool) -> Result<Self, PolicyError> {
        let invalid = || PolicyError::invalid(url, "is no proxy's URL; write http://HOST:PORT");
        let (scheme, rest) = url.trim().split_once("://").unwrap_or(("http", url.trim()));
        let (login, authority) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (host, port) = split_port(authority.strip_suffix('/').unwrap_or(authority));
        let port = port
            .and_then(parse_port)
            .filter(|_| scheme.eq_ignore_ascii_case("http"));
        let server = Destination::parse(host, port.ok_or_else(invalid)?).map_err(|_| invalid())?;

        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decode = |text| {
            percent_decode_str(text)
                .decode_utf8()
                .map_err(|_| invalid())
        };
        let secret = Secret::new(decode(password)?).with_basic_user(&decode(user)?);
        let credentials = secret.header_value().filter(|_| !login.is_empty());
        Ok(Self {
            server,
            credentials,
            resolves_names,
        })
    }

    /// Turns a connection to the upstream proxy into one to `target`.
    pub(crate) async fn tunnel(
        &self,
        stream: Box<dyn Stream>,
        target: &Destination,
    ) -> io::Result<Box<dyn Stream>> {
        let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n").into_bytes();
        if let Some(credentials) = &self.credentials {
            request.extend([b"Proxy-Authorization: ", credentials.as_bytes(), b"\r\n"].concat());
        }
        request.extend(b"\r\n");
        // The buffer stays with the stream, since a server's greeting may follow the reply at once.
        let mut stream = BufReader::new(stream);
        stream.write_all(&request).await?;
        stream.flush().await?;
        match read_status(&mut stream).await? {
            200..300 => Ok(Box::new(stream)),
            status => Err(io::Error::other(format!(
                "the upstream proxy answered {status}"
            ))),
        }
    }
}

async fn read_status(stream: &mut BufReader<Box<dyn Stream>>) -> io::Result<u16> {
    let not_http = || io::Error::other("the upstream proxy's answer is not HTTP");
    let mut stream = stream.take(MAX_REPLY_HEAD);
    let mut head = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if stream.read_until(b'\n', &mut head).await? == 0 || !head.starts_with(b"HTTP/1.") {
            return Err(not_http());
        }
    }
    let head = String::from_utf8_lossy(&head);
    head.split_whitespace()
        .nth(1)
        .and_then(|status| status.parse().ok())
        .ok_or_else(not_http)
}
