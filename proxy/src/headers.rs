//! The HTTP headers that the proxy treats specially.

use hyper::header::{HeaderMap, HeaderName};

/// Headers meant for the next hop alone.
pub(crate) const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "http2-settings",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "upgrade",
];

/// Many frameworks take the method or the target from these rather than from the request line.
const REQUEST_LINE_OVERRIDES: [&str; 5] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// Any punctuation in the name counts as `-`: CGI and similar interfaces treat `_` that way, and
/// some of them treat all punctuation that way.
pub(crate) fn overrides_request_line(name: &HeaderName) -> bool {
    let words = || name.as_str().split(|c: char| !c.is_ascii_alphanumeric());
    REQUEST_LINE_OVERRIDES
        .iter()
        .any(|known| words().eq(known.split('-')))
}

/// Whether the comma-separated lists in the headers called `name` contain `token`, in any case.
pub(crate) fn has_token(headers: &HeaderMap, name: &str, token: &str) -> bool {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .any(|item| item.trim().eq_ignore_ascii_case(token))
}
