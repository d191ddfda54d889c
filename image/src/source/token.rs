//! Answering a registry's demand for authentication.

use std::collections::HashMap;

use serde::Deserialize;
use ureq::http::{HeaderMap, StatusCode, Uri, header};

use super::credentials::Credentials;
use super::documents;
use super::http::{self, Client};
use crate::problem::Problem;

/// The next `Authorization` header to try, or `None` if these credentials give none.
pub(super) fn authorize(
    client: &Client,
    demand: &HeaderMap,
    repository: &str,
    credentials: &Credentials,
) -> Result<Option<String>, Problem> {
    let challenges = demand.get_all(header::WWW_AUTHENTICATE).iter();
    let bearer = challenges
        .filter_map(|it| it.to_str().ok()?.split_once(' '))
        .find(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let Some((_, challenge)) = bearer else {
        return Ok(credentials.basic());
    };
    let challenge = parameters(challenge);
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

    let answer = if let Credentials::IdentityToken(token) = credentials {
        form.extend([
            ("grant_type", "refresh_token"),
            ("client_id", "spacelet"),
            ("refresh_token", token),
        ]);
        client.post(&url(realm)?, &form)?
    } else {
        let query: Vec<_> = form
            .iter()
            .map(|(key, value)| format!("{key}={}", encode(value)))
            .collect();
        let separator = if realm.contains('?') { '&' } else { '?' };
        let url = url(&format!("{realm}{separator}{}", query.join("&")))?;
        client.get(&url, "application/json", credentials.basic().as_deref())?
    };
    let service = format!("the token service {}", http::host(&answer.url));
    match answer.response.status() {
        StatusCode::OK => {}
        StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            return Ok(None);
        }
        status => return Err(format!("{service} answered {status}")),
    }
    let grant = documents::read(answer.response.into_body().into_reader());
    let token = grant
        .ok()
        .and_then(|it| documents::parse::<Grant>(&it).ok()?.token());
    let token = token.ok_or_else(|| format!("{service} gave no token"))?;
    Ok(Some(format!("Bearer {token}")))
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Grant {
    fn token(self) -> Option<String> {
        let mut tokens = self.token.into_iter().chain(self.access_token);
        tokens.find(|token| !token.is_empty() && token.bytes().all(|it| it.is_ascii_graphic()))
    }
}

/// Reads `key="value",key=value`. A quoted value may hold commas.
fn parameters(text: &str) -> HashMap<String, String> {
    let (mut found, mut characters) = (HashMap::new(), text.chars().peekable());
    while characters.peek().is_some() {
        let key: String = characters.by_ref().take_while(|&it| it != '=').collect();
        let (mut value, mut is_quoted) = (String::new(), false);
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

fn encode(value: &str) -> String {
    let encoded = |byte: u8| match byte {
        b'-' | b'.' | b'_' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    value.bytes().map(encoded).collect()
}
