//! Keeps what a browser stores for one guest's pages from reaching another's.

use axum::http::header::{CONTENT_SECURITY_POLICY, SET_COOKIE};
use axum::http::{HeaderMap, HeaderValue};

/// Headers by which a server has a browser store something for its whole origin, or drop it.
const STORAGE_RESPONSE_HEADERS: [&str; 18] = [
    "accept-ch",
    "alt-svc",
    "clear-site-data",
    "critical-ch",
    "expect-ct",
    "nel",
    "origin-agent-cluster",
    "public-key-pins",
    "report-to",
    "sec-session-registration",
    "secure-session-registration",
    "service-worker-allowed",
    "set-cookie",
    "set-cookie2",
    "set-login",
    "strict-transport-security",
    "use-as-dictionary",
    // A browser would send the password that the user types to any guest that names the same realm.
    "www-authenticate",
];
/// Headers in which a browser sends what it has stored.
const STORAGE_REQUEST_HEADERS: [&str; 4] =
    ["available-dictionary", "cookie", "cookie2", "dictionary-id"];

/// The origin under which a guest's port is reached.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// A host name that only this port has.
    Dedicated,
    /// The server's own origin, which all sandboxes share.
    Shared,
}

impl Origin {
    pub fn filter_request(self, headers: &mut HeaderMap) {
        if self == Self::Shared {
            for name in STORAGE_REQUEST_HEADERS {
                headers.remove(name);
            }
        }
    }

    pub fn filter_response(self, headers: &mut HeaderMap) {
        if self == Self::Dedicated {
            let cookies = Vec::from_iter(
                headers
                    .get_all(SET_COOKIE)
                    .iter()
                    .filter_map(without_domain),
            );
            headers.remove(SET_COOKIE);
            headers.extend(cookies.into_iter().map(|cookie| (SET_COOKIE, cookie)));
            return;
        }
        for name in STORAGE_RESPONSE_HEADERS {
            headers.remove(name);
        }
        // The page then has no origin, so its scripts reach no cookie or storage either.
        let policy = HeaderValue::from_static("sandbox allow-scripts allow-forms");
        headers.append(CONTENT_SECURITY_POLICY, policy);
    }
}

/// Removes a cookie's `Domain`, which would send it to other sandboxes' hosts too.
fn without_domain(cookie: &HeaderValue) -> Option<HeaderValue> {
    let is_domain = |attribute: &[u8]| {
        let name = attribute.split(|&byte| byte == b'=').next();
        name.is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
    };
    let mut parts = cookie.as_bytes().split(|&byte| byte == b';');
    let mut kept = vec![parts.next()?];
    kept.extend(parts.filter(|attribute| !is_domain(attribute)));
    HeaderValue::from_bytes(&kept.join(&b';')).ok()
}
