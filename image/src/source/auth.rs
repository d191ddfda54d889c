//! Answering a registry's authentication challenge.

use std::collections::HashMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::ResponseExt;
use ureq::http::{HeaderMap, StatusCode, Uri, header};

use super::credentials::Credentials;
use super::documents;
use super::http::{self, Client, Failure, Request};
use super::retry;

/// The characters to escape in a query's values.
const QUERY_VALUE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// The next `Authorization` header to try, or `None` if these credentials give none.
pub(super) fn authorize(
    client: &Client,
    headers: &HeaderMap,
    repository: &str,
    credentials: &Credentials,
) -> Result<Option<String>, Failure> {
    let bearer = headers
        .get_all(header::WWW_AUTHENTICATE)
        .iter()
        .filter_map(|value| value.to_str().ok()?.split_once(' '))
        .find(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let Some((_, challenge)) = bearer else {
        return Ok(credentials.basic());
    };
    let challenge = parse_parameters(challenge);
    let realm = challenge.get("realm").map_or("", String::as_str);
    let url = |text: &str| {
        text.parse::<Uri>()
            .map_err(|_| "the registry names no valid token service")
    };
    let scope = format!("repository:{repository}:pull");
    let mut form = vec![("scope", &*scope)];
    form.extend(
        challenge
            .get("service")
            .map(|service| ("service", &**service)),
    );

    let reply = if let Credentials::IdentityToken(token) = credentials {
        form.extend([
            ("grant_type", "refresh_token"),
            ("client_id", "spacelet"),
            ("refresh_token", token),
        ]);
        client.post(&url(realm)?, &form)?
    } else {
        let query: Vec<_> = form
            .iter()
            .map(|(key, value)| format!("{key}={}", utf8_percent_encode(value, QUERY_VALUE)))
            .collect();
        let separator = if realm.contains('?') { '&' } else { '?' };
        let url = url(&format!("{realm}{separator}{}", query.join("&")))?;
        let authorization = credentials.basic();
        let request = Request {
            accept: "application/json",
            authorization: authorization.as_deref(),
            ..Request::default()
        };
        client.send(&url, request)?
    };
    let service = format!("the token service {}", http::host(reply.get_uri()));
    match reply.status() {
        StatusCode::OK => {}
        StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            return Ok(None);
        }
        status => {
            return Err(Failure {
                problem: format!("{service} answered {status}"),
                is_outage: retry::is_temporary(status),
            });
        }
    }
    let token = documents::load(reply.into_body().into_reader())
        .ok()
        .and_then(TokenResponse::token)
        .ok_or_else(|| format!("{service} gave no token"))?;
    Ok(Some(format!("Bearer {token}")))
}

#[derive(Deserialize)]
struct TokenResponse {
    token: Option<String>,
    access_token: Option<String>,
}

impl TokenResponse {
    fn token(self) -> Option<String> {
        self.token
            .into_iter()
            .chain(self.access_token)
            .find(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()))
    }
}

/// Reads `key="value",key=value`. A quoted value may hold commas.
fn parse_parameters(text: &str) -> HashMap<String, String> {
    let mut found = HashMap::new();
    let mut characters = text.chars().peekable();
    while characters.peek().is_some() {
        let key: String = characters.by_ref().take_while(|&c| c != '=').collect();
        let mut value = String::new();
        let mut is_quoted = false;
        while let Some(character) = characters.next() {
            match character {
                '"' => is_quoted = !is_quoted,
                '\\' if is_quoted => value.extend(characters.next()),
                ',' if !is_quoted => break,
                ' ' if !is_quoted => {}
                _ => value.push(character),
            }
        }
        found
            .entry(key.trim().to_ascii_lowercase())
            .or_insert(value);
    }
    found
}
