//! Has a repeated request with the same `Idempotency-Key` create nothing more.

use std::collections::HashMap;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use tokio::sync::OnceCell;
use utoipa::IntoParams;

use crate::server::{Code, Key, Result, Server, detached, lock, secret};

const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
const KEPT_FOR_EACH_KEY: usize = 10_000;
const LONGEST: usize = 255;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub struct Idempotency {
    /// A repeat of a request that succeeded with this value answers with what that one made.
    #[param(rename = "Idempotency-Key", value_type = Option<String>, min_length = 1, max_length = 255, nullable = false)]
    value: Option<Vec<u8>>,
}

/// By the id of the caller's key.
#[derive(Default)]
pub struct Replays(Mutex<HashMap<String, ByValue>>);

type ByValue = HashMap<Vec<u8>, Arc<Replay>>;

struct Replay {
    request_hash: String,
    at: Instant,
    /// The ids of what was made. A failure leaves it empty, for the next try.
    ids: OnceCell<Vec<String>>,
}

impl Replays {
    pub fn forget(&self, key: &Key) {
        lock(&self.0).remove(key.id());
    }
}

impl Idempotency {
    pub fn of(headers: &HeaderMap) -> Result<Self> {
        let value = headers
            .get("idempotency-key")
            .map(|value| value.as_bytes().to_vec());
        match value.as_ref().map(Vec::len) {
            None | Some(1..=LONGEST) => Ok(Self { value }),
            _ => Err(Code::Invalid.because(format!("an Idempotency-Key has 1 to {LONGEST} bytes"))),
        }
    }

    /// Notes the request, which must be the same as any earlier one with this value.
    pub fn claim(
        self,
        server: &Server,
        key: &Key,
        request: impl serde::Serialize,
    ) -> Result<Claim> {
        let Some(value) = self.value else {
            return Ok(Claim(None));
        };
        let request_hash = secret::hash(&serde_json::json!(request).to_string());
        let mut all = lock(&server.replays.0);
        let own = all.entry(key.id().into()).or_default();
        own.retain(|_, replay| replay.at.elapsed() < KEPT_FOR);
        if own.len() >= KEPT_FOR_EACH_KEY && !own.contains_key(&value) {
            let oldest = own.values().map(|replay| replay.at).min();
            own.retain(|_, replay| Some(replay.at) != oldest);
        }
        let replay = own.entry(value).or_insert_with(|| {
            Arc::new(Replay {
                request_hash: request_hash.clone(),
                at: Instant::now(),
                ids: OnceCell::new(),
            })
        });
        match replay.request_hash == request_hash {
            true => Ok(Claim(Some(replay.clone()))),
            false => {
                Err(Code::Conflict.because("this Idempotency-Key was sent with another request"))
            }
        }
    }
}

pub struct Claim(Option<Arc<Replay>>);

impl Claim {
    /// Returns the ids from `create`, or else from the one that came first.
    pub async fn once(
        self,
        create: impl Future<Output = Result<Vec<String>>> + Send + 'static,
    ) -> Result<Vec<String>> {
        match self.0 {
            Some(replay) => {
                detached(async move { replay.ids.get_or_try_init(|| create).await.cloned() }).await
            }
            None => create.await,
        }
    }
}
