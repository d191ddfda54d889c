//! Finds the running sandbox that a request is addressed to, and checks the request's token or
//! signature.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use axum::extract::FromRequestParts;
use axum::http::HeaderMap;
use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use derive_more::Deref;
use jiff::Timestamp;
use ring::digest::{self, SHA256};
use tokio::sync::OwnedMutexGuard;

use super::error::{E2bError, Result};
use super::extract::{Query, SANDBOX_ID};
use super::stored::StoredData;
use crate::core::{Lease, ResumeOptions, SandboxEntry, SandboxState, Server, TokenScope};
use crate::http::extract::header;
use crate::http::signed_url::{FileQuery, Signature};
use crate::sync::lock;
use crate::{Code, secret};

pub const ROOT: &str = "root";
const TOKEN_HEADERS: [&str; 2] = ["x-access-token", "e2b-traffic-access-token"];

/// A lease on the request's sandbox.
#[derive(Deref)]
pub struct Guest {
    /// The account that the request names.
    pub user: String,
    server: Arc<Server>,
    #[deref]
    lease: Lease,
    locks: SandboxLocks,
}

/// The lock on each sandbox's stored data, by sandbox id. A lock exists only while a request holds
/// or awaits it.
#[derive(Clone, Default)]
pub struct SandboxLocks(Arc<Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>>);

impl Guest {
    /// The variables of each process and context.
    pub fn variables(&self) -> BTreeMap<String, String> {
        let mut variables = self.lease.entry.read(|record| {
            let standard = [
                ("E2B_SANDBOX", "true"),
                ("E2B_SANDBOX_ID", &record.id),
                ("E2B_TEMPLATE_ID", &record.template),
            ];
            BTreeMap::from(standard.map(|(name, value)| (name.into(), value.into())))
        });
        variables.extend(self.lease.env());
        variables
    }

    pub fn stored_data(&self) -> StoredData {
        self.lease
            .entry
            .read(|record| StoredData::read(&record.adapter_data))
    }

    pub async fn update_stored_data(
        &self,
        change: impl FnOnce(&mut StoredData) + Send + 'static,
    ) -> Result<()> {
        self.server
            .sandboxes
            .update_adapter_data(&self.lease.entry, |data| StoredData::change(data, change))
            .await
            .map_err(E2bError::for_service)
    }

    /// Keeps other requests from acting on the stored data until this request has changed it.
    pub async fn lock_stored_data(&self) -> OwnedMutexGuard<()> {
        let sandbox_lock = {
            let mut locks = lock(&self.locks.0);
            locks.retain(|_, sandbox_lock| sandbox_lock.strong_count() > 0);
            let weak = locks.entry(self.lease.entry.id.clone()).or_default();
            let sandbox_lock = weak.upgrade().unwrap_or_default();
            *weak = Arc::downgrade(&sandbox_lock);
            sandbox_lock
        };
        sandbox_lock.lock_owned().await
    }
}

impl FromRequestParts<Arc<Server>> for Guest {
    type Rejection = E2bError;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> Result<Self> {
        let query = match parts.uri.path() {
            "/files" => Query::from_request_parts(parts, &()).await?.0,
            _ => FileQuery::default(),
        };
        let headers = &parts.headers;
        let entry = match (query.signature(&parts.method)?, header(headers, SANDBOX_ID)) {
            (Some(signature), id) => {
                find_signer(server, id, &signature, query.signature_expiration)?
            }
            (None, Some(id)) => {
                let token = TOKEN_HEADERS.iter().find_map(|name| header(headers, name));
                let needed = match parts.uri.path().split('/').nth(1) {
                    // E2B's clients send only their traffic token with these calls.
                    Some("contexts") => TokenScope::Contexts,
                    _ => TokenScope::Everything,
                };
                server
                    .sandboxes
                    .find_by_token(id, token, needed)
                    .map_err(E2bError::for_service)?
            }
            (None, None) => {
                return Err(E2bError::new(
                    Code::Unauthorized,
                    "the request needs the headers E2b-Sandbox-Id and X-Access-Token",
                ));
            }
        };
        let user = match query.signature {
            Some(_) => query.username,
            None => query.username.or(basic_user(headers)?),
        };
        auto_resume(server, &entry)
            .await
            .map_err(E2bError::for_service)?;
        Ok(Self {
            user: user.unwrap_or_default(),
            lease: server
                .sandboxes
                .lease(&entry)
                .await
                .map_err(E2bError::for_service)?,
            server: server.clone(),
            locks: parts.extensions.get().cloned().unwrap_or_default(),
        })
    }
}

/// Resumes a sandbox that has `auto_resume`. As in E2B, it then runs for at least the default
/// timeout, even if a shorter timeout paused it.
async fn auto_resume(server: &Arc<Server>, entry: &Arc<SandboxEntry>) -> crate::Result<()> {
    let (lifetime, state) = entry.read(|record| (record.lifetime, record.state));
    if lifetime.auto_resume && state == SandboxState::Paused {
        let default_timeout = entry.key.profile.settings.timeout.0;
        let is_short = u128::from(lifetime.timeout_ms) < default_timeout.as_millis();
        let options = ResumeOptions {
            timeout: is_short.then_some(default_timeout),
            ..ResumeOptions::default()
        };
        server.sandboxes.resume(entry, options).await?;
    }
    Ok(())
}

fn basic_user(headers: &HeaderMap) -> Result<Option<String>> {
    let Some(encoded) =
        header(headers, "authorization").and_then(|value| value.strip_prefix("Basic "))
    else {
        return Ok(None);
    };
    let decoded = BASE64_STANDARD.decode(encoded).map_err(E2bError::invalid)?;
    Ok(String::from_utf8_lossy(&decoded)
        .split(':')
        .next()
        .map(Into::into))
}

/// The sandbox whose token signed a file's URL. Unless the host names a sandbox, all are tried.
fn find_signer(
    server: &Server,
    id: Option<&str>,
    signature: &Signature,
    expiry: Option<i64>,
) -> Result<Arc<SandboxEntry>> {
    // The long prefix is hashed only once, since this runs before any authentication.
    let mut prefix = digest::Context::new(&SHA256);
    prefix.update(signature.prefix.as_bytes());
    let claimed = secret::hex(&signature.digest);
    let has_signed = |entry: &Arc<SandboxEntry>| {
        let mut text = prefix.clone();
        entry.read(|record| text.update(record.tokens.everything.as_bytes()));
        text.update(signature.suffix.as_bytes());
        secret::equal(&secret::hex(text.finish().as_ref()), &claimed)
    };
    match server
        .sandboxes
        .all()
        .into_iter()
        .find(|entry| id.is_none_or(|id| id == entry.id) && has_signed(entry))
    {
        None => Err(E2bError::new(Code::Unauthorized, "invalid signature")),
        Some(_) if expiry.is_some_and(|time| time < Timestamp::now().as_second()) => Err(
            E2bError::new(Code::Unauthorized, "signature is already expired"),
        ),
        Some(entry) => Ok(entry.key.admit_request().map(|()| entry)?),
    }
}
