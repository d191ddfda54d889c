//! Credentials with which a sandbox may read from a server, and which it never holds.

use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Uri};

use super::secret::Secret;
use crate::PolicyError;
use crate::destination::Destination;

/// Some indexes keep these outside their own path.
const PACKAGE_SUFFIXES: [&str; 5] = [".whl", ".whl.metadata", ".tar.gz", ".tgz", ".deb"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Logins(Vec<Login>);

#[derive(Clone, Debug)]
struct Login {
    server: Destination,
    is_https: bool,
    /// Ends in a slash.
    path: String,
    authorization: HeaderValue,
}

impl Logins {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, url: &str, authorization: &Secret) -> Result<(), PolicyError> {
        let invalid = |problem| PolicyError::invalid(url, problem);
        let not_a_url = || invalid("is no HTTP URL");
        let uri: Uri = url.parse().map_err(|_| not_a_url())?;
        let (is_https, usual_port) = match uri.scheme_str() {
            Some("https") => (true, 443),
            Some("http") => (false, 80),
            _ => return Err(not_a_url()),
        };
        let server = Destination::parse(
            uri.host().unwrap_or_default(),
            uri.port_u16().unwrap_or(usual_port),
        );
        self.0.push(Login {
            server: server.map_err(|_| not_a_url())?,
            is_https,
            path: format!("{}/", uri.path().trim_end_matches('/')),
            authorization: authorization.header_value().ok_or_else(|| {
                invalid("has credentials that are not one line of printable ASCII")
            })?,
        });
        Ok(())
    }

    pub(crate) fn has(&self, destination: &Destination) -> bool {
        self.0.iter().any(|login| login.server == *destination)
    }

    /// `is_verified` says that the request goes over TLS to a server with a valid certificate.
    pub(crate) fn apply(&self, destination: &Destination, is_verified: bool, request: &mut Parts) {
        if ![Method::GET, Method::HEAD].contains(&request.method)
            || request.headers.contains_key(AUTHORIZATION)
        {
            return;
        }
        let path = format!("{}/", request.uri.path());
        // A server may resolve these to another path.
        if path.contains(['\\', ';'])
            || path.to_ascii_lowercase().replace("%2e", ".").contains("..")
        {
            return;
        }
        let is_package = PACKAGE_SUFFIXES
            .iter()
            .any(|suffix| request.uri.path().ends_with(suffix));
        let closeness = |login: &&Login| path.starts_with(&login.path).then_some(login.path.len());
        let usable = self
            .0
            .iter()
            .filter(|login| login.server == *destination && (is_verified || !login.is_https));
        let closest = usable.rev().max_by_key(closeness);
        if let Some(login) = closest.filter(|login| is_package || closeness(login).is_some()) {
            request
                .headers
                .insert(AUTHORIZATION, login.authorization.clone());
        }
    }
}
