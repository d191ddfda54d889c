//! The settings of an upstream HTTP proxy, through which all connections go.

use hyper::header::HeaderValue;
use percent_encoding::percent_decode_str;

use super::Secret;
use crate::PolicyError;
use crate::destination::{Destination, parse_port, split_port};

#[derive(Clone, Debug)]
pub(crate) struct Upstream {
    pub server: Destination,
    /// The value for `Proxy-Authorization`.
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
}
