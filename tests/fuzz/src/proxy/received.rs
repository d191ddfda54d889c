//! Checks what reached the server, as a server would read it.

use httparse::{EMPTY_HEADER, Request, Status, parse_chunk_size, parse_headers};

const MAX_HEADERS: usize = 128;

pub fn check(mut seen: &[u8], sent: &[u8], (name, port): (&str, u16)) {
    let is_web = port != 8080;
    if seen.is_empty() {
    } else if let [0x14..=0x18, 3, ..] = sent {
        assert!(sent.starts_with(seen), "TLS was altered");
        // Off the web ports, it may be a database's client, or have stalled after a byte.
        assert!(!is_web || (name == "a.test" && handshake_contains(sent, name)));
    } else if is_web
        || Request::new(&mut [EMPTY_HEADER; MAX_HEADERS])
            .parse(seen)
            .is_ok_and(|status| status.is_complete())
    {
        while check_request(seen, name)
            && let Some(length) = request_length(seen)
        {
            seen = &seen[length..];
        }
    } else {
        assert!(sent.starts_with(seen), "another protocol was altered");
    }
}

fn handshake_contains(mut records: &[u8], name: &str) -> bool {
    let mut handshake = Vec::new();
    while let Some(&[_, _, _, high, low]) = records.split_off(..5) {
        let length = usize::from(u16::from_be_bytes([high, low])).min(records.len());
        handshake.extend(records.split_off(..length).unwrap());
    }
    handshake
        .windows(name.len())
        .any(|window| window.eq_ignore_ascii_case(name.as_bytes()))
}

/// Returns whether its head is whole.
fn check_request(bytes: &[u8], name: &str) -> bool {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    if request.parse(bytes).expect("a malformed head").is_partial() {
        return false;
    }
    let method = request.method.unwrap();
    let path = request.path.unwrap();
    let [host] = values(&request, "host")[..] else {
        panic!("it has no single Host");
    };
    let host = str::from_utf8(host).unwrap().split(':').next().unwrap();
    assert!(
        host.trim_end_matches('.').eq_ignore_ascii_case(name),
        "{host}"
    );
    assert!(
        method != "CONNECT" && (path.starts_with(['/', '?']) || path == "*"),
        "{path}"
    );
    let lengths = values(&request, "content-length");
    assert!(lengths.is_empty() || values(&request, "transfer-encoding").is_empty());
    assert!(
        lengths
            .windows(2)
            .all(|pair| number(pair[0]) == number(pair[1]))
    );
    assert!(
        values(&request, "upgrade")
            .iter()
            .all(|protocol| *protocol == b"websocket")
    );
    if name == "b.test" {
        let segments = Vec::from_iter(path.split('?').next().unwrap().split('/'));
        assert!(
            method == "GET" && segments.starts_with(&["", "open"]) && !segments.contains(&"..")
        );
    }
    true
}

/// The length of the first request with its body, if all of it is there.
pub fn request_length(bytes: &[u8]) -> Option<usize> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let mut end = whole(request.parse(bytes))?;
    if values(&request, "transfer-encoding").is_empty() {
        let length = values(&request, "content-length")
            .pop()
            .map_or(Some(0), number)?;
        return end.checked_add(length).filter(|&end| end <= bytes.len());
    }
    loop {
        let (line, length) = whole(parse_chunk_size(bytes.get(end..)?))?;
        end += line;
        if length == 0 {
            let mut trailers = [EMPTY_HEADER; MAX_HEADERS];
            return Some(end + whole(parse_headers(&bytes[end..], &mut trailers))?.0);
        }
        end = end.checked_add(length as usize)?.checked_add(2)?;
    }
}

fn values<'a>(request: &Request<'_, 'a>, name: &str) -> Vec<&'a [u8]> {
    let headers = request.headers.iter();
    Vec::from_iter(
        headers
            .filter(|header| header.name.eq_ignore_ascii_case(name))
            .map(|header| header.value),
    )
}

fn number(text: &[u8]) -> Option<usize> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn whole<T, E>(result: Result<Status<T>, E>) -> Option<T> {
    match result {
        Ok(Status::Complete(value)) => Some(value),
        _ => None,
    }
}
