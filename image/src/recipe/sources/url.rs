//! An index's URL, parsed as far as the proxy's rules need.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;

#[derive(Clone)]
pub(in crate::recipe) struct Url {
    pub is_https: bool,
    /// `user:password@`, or nothing.
    credentials: String,
    /// In lower case. An IPv6 address keeps its brackets.
    pub host: String,
    pub port: Option<u16>,
    /// All from the first slash on.
    pub path: String,
}

impl Url {
    /// Its errors never repeat the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let is_https = scheme.eq_ignore_ascii_case("https");
        if !is_https && !scheme.eq_ignore_ascii_case("http") {
            return Err("an index's URL must start with https:// or http://".into());
        }
        if rest.contains(|c: char| c.is_whitespace() || c.is_control()) {
            return Err("an index's URL cannot hold spaces; use a list for several".into());
        }
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (credentials, server) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let (host, port) = match server.rsplit_once(':').filter(|_| !server.ends_with(']')) {
            Some((host, port)) => {
                let port = port.parse().ok().filter(|&port| port != 0);
                (
                    host,
                    Some(port.ok_or("an index's port must be a number from 1 to 65535")?),
                )
            }
            None => (server, None),
        };
        let url = Self {
            is_https,
            credentials: credentials.to_owned(),
            host: host.trim_end_matches('.').to_lowercase(),
            port,
            path: path.to_owned(),
        };
        let is_label = |label: &str| {
            !label.is_empty()
                && label
                    .chars()
                    .all(|c| c.is_alphanumeric() || "-_".contains(c))
        };
        if url.address().is_none() && !url.host.split('.').all(is_label) {
            return Err("an index's URL must name one host".into());
        }
        Ok(url)
    }

    pub fn address(&self) -> Option<IpAddr> {
        match self.host.strip_prefix('[') {
            Some(rest) => rest.strip_suffix(']')?.parse().ok().map(IpAddr::V6),
            None => self.host.parse().ok().map(IpAddr::V4),
        }
    }

    /// The host, with the port if one was written.
    pub fn server(&self) -> String {
        match self.port {
            Some(port) => format!("{}:{port}", self.host),
            None => self.host.clone(),
        }
    }

    /// The value of the `Authorization` header for its user and password, if it has any.
    pub fn authorization(&self) -> Option<String> {
        let login = self.credentials.strip_suffix('@')?;
        let separator = if login.contains(':') { "" } else { ":" };
        let decoded = Vec::from_iter(percent_decode_str(login).chain(separator.bytes()));
        Some(format!("Basic {}", BASE64_STANDARD.encode(decoded)))
    }

    /// Without its user and password.
    pub fn without_login(&self) -> String {
        format!("{}://{}{}", self.scheme(), self.server(), self.path)
    }

    /// Also without the query, which may be a token.
    pub fn without_credentials(&self) -> String {
        let path = self.path.split(['?', '#']).next().unwrap_or_default();
        format!("{}://{}{path}", self.scheme(), self.server())
    }

    fn scheme(&self) -> &'static str {
        if self.is_https { "https" } else { "http" }
    }
}
