//! Has a repeated request with the same `Idempotency-Key` create nothing more.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::HeaderMap;
use tokio::time::timeout;
use utoipa::IntoParams;

use crate::{Code, Key, Result, Server, detached, lock, secret};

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
    /// The ids of what was made, locked during each try. A failure leaves it empty, for the next.
    ids: Arc<tokio::sync::Mutex<Option<Vec<String>>>>,
}

impl Replay {
    fn new(request_hash: String) -> Self {
        Self {
            request_hash,
            at: Instant::now(),
            ids: Arc::default(),
        }
    }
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
        let patience = server.config.limits.queue_wait.0;
        let claim = |replay| Ok(Claim { replay, patience });
        let Some(value) = self.value else {
            return claim(None);
        };
        let request_hash = secret::hash(&serde_json::json!(request).to_string());
        let mut all = lock(&server.replays.0);
        let own = all.entry(key.id().into()).or_default();
        own.retain(|_, replay| replay.at.elapsed() < KEPT_FOR);
        if own.len() >= KEPT_FOR_EACH_KEY && !own.contains_key(&value) {
            let oldest = own.values().map(|replay| replay.at).min();
            own.retain(|_, replay| Some(replay.at) != oldest);
        }
        let new = || Arc::new(Replay::new(request_hash.clone()));
        let replay = own.entry(value).or_insert_with(new);
        match replay.request_hash == request_hash {
            true => claim(Some(replay.clone())),
            false => {
                Err(Code::Conflict.because("this Idempotency-Key was sent with another request"))
            }
        }
    }
}

pub struct Claim {
    replay: Option<Arc<Replay>>,
    /// How long a repeat waits for the tries before it.
    patience: Duration,
}

impl Claim {
    /// Returns the ids from `create`, or else from the one that came first.
    pub async fn once(
        self,
        create: impl Future<Output = Result<Vec<String>>> + Send + 'static,
    ) -> Result<Vec<String>> {
        let Some(replay) = self.replay else {
            return create.await;
        };
        // Not yet detached, so that a repeat gives up its place when its client leaves.
        let turn = timeout(self.patience, replay.ids.clone().lock_owned()).await;
        let busy = |_| Code::Busy.because("a request with this Idempotency-Key is still under way");
        let mut ids = turn.map_err(busy)?;
        match &*ids {
            Some(ids) => Ok(ids.clone()),
            None => detached(async move { Ok(ids.insert(create.await?).clone()) }).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::sync::oneshot;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    /// Makes claims on one value.
    fn claims() -> impl Fn(Duration) -> Claim {
        let replay = Arc::new(Replay::new(String::new()));
        move |patience| Claim {
            replay: Some(replay.clone()),
            patience,
        }
    }

    async fn make(id: &str) -> Result<Vec<String>> {
        Ok(vec![id.into()])
    }

    /// Starts a first try, whose client leaves. It ends with what is sent.
    fn abandon(claim: Claim) -> oneshot::Sender<Result<Vec<String>>> {
        let (sender, outcome) = oneshot::channel();
        let first = claim.once(async { outcome.await.unwrap() });
        assert!(first.now_or_never().is_none());
        sender
    }

    #[tokio::test]
    async fn a_repeat_waits_only_so_long_and_a_later_one_gets_the_first_result() {
        let claim = claims();
        let first = abandon(claim(LONG));
        let repeat = claim(Duration::from_millis(10)).once(make("second"));
        let refusal = timeout(LONG, repeat).await.unwrap().unwrap_err();
        assert_eq!(refusal.code, Code::Busy);
        first.send(make("first").await).unwrap();
        assert_eq!(claim(LONG).once(make("third")).await.unwrap(), ["first"]);
    }

    #[tokio::test]
    async fn a_repeat_whose_client_has_left_makes_nothing() {
        let claim = claims();
        let first = abandon(claim(LONG));
        assert!(claim(LONG).once(make("second")).now_or_never().is_none());
        tokio::task::yield_now().await;
        first.send(Err(Code::Busy.because("no room"))).unwrap();
        assert_eq!(claim(LONG).once(make("third")).await.unwrap(), ["third"]);
    }
}
