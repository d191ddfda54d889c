//! Opens a tunnel through the upstream proxy with `CONNECT`.

use std::io;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use crate::Stream;
use crate::destination::Destination;
use crate::policy::Upstream;

const MAX_RESPONSE_HEAD_LEN: u64 = 16 << 10;

/// Turns `stream`, a connection to the upstream proxy, into a connection to `target`.
pub(crate) async fn open_tunnel(
    upstream: &Upstream,
    stream: Box<dyn Stream>,
    target: &Destination,
) -> io::Result<Box<dyn Stream>> {
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n").into_bytes();
    if let Some(credentials) = &upstream.credentials {
        request.extend([b"Proxy-Authorization: ", credentials.as_bytes(), b"\r\n"].concat());
    }
    request.extend(b"\r\n");
    // The buffer stays with the stream, since a server's greeting may follow the response at once.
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

async fn read_status(stream: &mut BufReader<Box<dyn Stream>>) -> io::Result<u16> {
    let not_http = || io::Error::other("the upstream proxy's answer is not HTTP");
    let mut stream = stream.take(MAX_RESPONSE_HEAD_LEN);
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
