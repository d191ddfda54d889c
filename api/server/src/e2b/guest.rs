//! The running sandbox that a request is addressed to, and its right to be.

use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::sync::{Arc, Mutex, Weak};

use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method};
use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use jiff::Timestamp;
use ring::digest::{self, SHA256};
use spacelet_vmm::{Async, Sandbox};
use tokio::sync::OwnedMutexGuard;

use super::SANDBOX_ID;
use super::notes::Notes;
use super::refusal::{Code, Refusal, Result};
use super::request::{Query, header};
use super::transfer::FileQuery;
use crate::{Entry, Lease, Reach, Resumption, Server, State, lock, secret};

const TOKEN_HEADERS: [&str; 2] = ["x-access-token", "e2b-traffic-access-token"];

const LONGEST_SIGNED: usize = 4096 + 256;

pub struct Guest {
    /// The account that the request names.
    pub user: String,
    server: Arc<Server>,
    lease: Lease,
    turns: Turns,
}

/// A lock for each sandbox on which a request holds or awaits one.
#[derive(Clone, Default)]
pub struct Turns(Arc<Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>>);

impl Guest {
    /// The variables of each process and context.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let mut variables = self.lease.entry.read(|record| {
            let ours = [
                ("E2B_SANDBOX", "true"),
                ("E2B_SANDBOX_ID", &record.id),
                ("E2B_TEMPLATE_ID", &record.template),
            ];
            BTreeMap::from(ours.map(|(name, value)| (name.into(), value.into())))
        });
        variables.extend(self.lease.env());
        variables
    }

    /// The limit on one message, in bytes.
    pub fn longest_message(&self) -> u64 {
        self.server.config.limits.body.0
    }

    pub fn notes(&self) -> Notes {
        (self.lease.entry).read(|record| Notes::read(&record.adapter))
    }

    pub async fn note(&self, change: impl FnOnce(&mut Notes) + Send + 'static) -> Result<()> {
        let noted = (self.server).annotate(&self.lease.entry, |it| Notes::change(it, change));
        noted.await.map_err(Refusal::of_guest)
    }

    /// Keeps other requests from acting on the notes until this one has changed them.
    pub async fn turn(&self) -> OwnedMutexGuard<()> {
        let turn = {
            let mut turns = lock(&self.turns.0);
            turns.retain(|_, turn| turn.strong_count() > 0);
            let known = turns.entry(self.lease.entry.id.clone()).or_default();
            let turn = known.upgrade().unwrap_or_default();
            *known = Arc::downgrade(&turn);
            turn
        };
        turn.lock_owned().await
    }
}

impl Deref for Guest {
    type Target = Sandbox<Async>;

    fn deref(&self) -> &Sandbox<Async> {
        &self.lease
    }
}

impl FromRequestParts<Arc<Server>> for Guest {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let query = match parts.uri.path() {
            "/files" => Query::from_request_parts(parts, &()).await?.0,
            _ => FileQuery::default(),
        };
        let headers = &parts.headers;
        let entry = match (&query.signature, header(headers, SANDBOX_ID)) {
            (Some(signature), id) => signer(server, id, &parts.method, &query, signature)?,
            (None, Some(id)) => {
                let token = TOKEN_HEADERS.iter().find_map(|name| header(headers, name));
                let needed = match parts.uri.path().split('/').nth(1) {
                    Some("contexts") => Reach::Contexts,
                    _ => Reach::Everything,
                };
                (server.find_by_token(id, token, needed)).map_err(Refusal::of_guest)?
            }
            (None, None) => {
                let message = "the request needs the headers E2b-Sandbox-Id and X-Access-Token";
                return Err(Refusal::new(Code::Unauthorized, message));
            }
        };
        let user = match query.signature {
            Some(_) => query.username,
            None => query.username.or(basic_user(headers)?),
        };
        wake(server, &entry).await.map_err(Refusal::of_guest)?;
        Ok(Self {
            user: user.unwrap_or_default(),
            lease: server.lease(&entry).await.map_err(Refusal::of_guest)?,
            server: server.clone(),
            turns: parts.extensions.get().cloned().unwrap_or_default(),
        })
    }
}

/// In E2B a short timeout that paused a sandbox doesn't hold for its next run too.
async fn wake(server: &Arc<Server>, entry: &Arc<Entry>) -> crate::Result<()> {
    let (lifetime, state) = entry.read(|record| (record.lifetime, record.state));
    if lifetime.auto_resume && state == State::Paused {
        let usual = entry.key.profile.settings.timeout.0;
        let is_short = u128::from(lifetime.timeout_ms) < usual.as_millis();
        let how = Resumption {
            timeout: is_short.then_some(usual),
            ..Resumption::default()
        };
        server.resume(entry, how).await?;
    }
    Ok(())
}

fn basic_user(headers: &HeaderMap) -> Result<Option<String>> {
    let authorization = header(headers, "authorization");
    let Some(encoded) = authorization.and_then(|it| it.strip_prefix("Basic ")) else {
        return Ok(None);
    };
    let decoded = BASE64_STANDARD.decode(encoded).map_err(Refusal::invalid)?;
    let pair = String::from_utf8_lossy(&decoded);
    Ok(pair.split(':').next().map(Into::into))
}

/// The sandbox whose token signed a file's URL. Unless its host names one, all are tried.
fn signer(
    server: &Server,
    id: Option<&str>,
    method: &Method,
    query: &FileQuery,
    signature: &str,
) -> Result<Arc<Entry>> {
    let [path, user] = [&query.path, &query.username].map(|it| it.as_deref().unwrap_or_default());
    if path.len() + user.len() > LONGEST_SIGNED {
        return Err(Refusal::invalid(
            "the path and the user's name are too long",
        ));
    }
    let operation = if method == Method::POST {
        "write"
    } else {
        "read"
    };
    let expiry = query.signature_expiration;
    let suffix = expiry.map(|time| format!(":{time}")).unwrap_or_default();
    // Hashed once, since anyone may ask.
    let mut prefix = digest::Context::new(&SHA256);
    prefix.update(format!("{path}:{operation}:{user}:").as_bytes());
    let has_signed = |entry: &Arc<Entry>| {
        let mut text = prefix.clone();
        entry.read(|it| text.update(it.tokens.everything.as_bytes()));
        text.update(suffix.as_bytes());
        let hash = BASE64_STANDARD_NO_PAD.encode(text.finish());
        secret::same(&format!("v1_{hash}"), signature)
    };
    let mut entries = server.entries().into_iter();
    match entries.find(|entry| id.is_none_or(|id| id == entry.id) && has_signed(entry)) {
        None => Err(Refusal::new(Code::Unauthorized, "invalid signature")),
        Some(_) if expiry.is_some_and(|time| time < Timestamp::now().as_second()) => Err(
            Refusal::new(Code::Unauthorized, "signature is already expired"),
        ),
        Some(entry) => Ok(entry.key.charge().map(|()| entry)?),
    }
}
