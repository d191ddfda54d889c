//! Folders that clients serve from their own machines. The server only passes bytes between a guest
//! and the client, and never learns a path.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::claims::{Claim, ClaimCounter};
use crate::sync::lock;
use crate::{Code, Result};

/// How long after a client has left, or the server has started, guests wait for it to connect.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a connected client has to take a stream.
const TAKE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_ID_BYTES: usize = 64;

/// By the key's id and the id that the client chose.
#[derive(Default)]
pub struct ClientFolders(Mutex<HashMap<(String, String), Arc<ClientFolder>>>);

pub struct ClientFolder {
    claims: ClaimCounter,
    state: Mutex<State>,
    runtime: Handle,
}

struct State {
    /// Tells the client the ids of new streams.
    client: Option<mpsc::UnboundedSender<u64>>,
    disconnected_at: Instant,
    /// The guests' streams that the client has yet to take.
    waiting: BTreeMap<u64, UnixStream>,
    last_stream_id: u64,
}

/// A client's connection. The folder counts as served until this is dropped.
pub struct FolderConnection {
    pub folder: Arc<ClientFolder>,
    /// The ids of the streams to take. It ends if another connection replaces this one.
    pub streams: mpsc::UnboundedReceiver<u64>,
}

impl ClientFolders {
    pub fn connect(&self, key_id: &str, id: &str) -> Result<FolderConnection> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        if !(1..=MAX_ID_BYTES).contains(&id.len()) || !id.bytes().all(is_allowed) {
            return Err(Code::Invalid.because(format_args!(
                "a client folder's id is 1 to {MAX_ID_BYTES} letters, digits or '-'"
            )));
        }
        lock(&self.0)
            .retain(|_, folder| Arc::strong_count(folder) > 1 || folder.claims.is_claimed());
        let folder = self.get_or_add(key_id, id);
        let (client, streams) = mpsc::unbounded_channel();
        let mut state = lock(&folder.state);
        for id in state.waiting.keys() {
            _ = client.send(*id);
        }
        state.client = Some(client);
        drop(state);
        Ok(FolderConnection { folder, streams })
    }

    /// Takes a guest's stream, to pass it on to the client.
    pub fn take_stream(&self, key_id: &str, id: &str, stream_id: u64) -> Result<UnixStream> {
        self.get(key_id, id)
            .and_then(|folder| lock(&folder.state).waiting.remove(&stream_id))
            .ok_or_else(|| Code::NotFound.because("no such stream is waiting"))
    }

    /// Claims a folder for a new mount, which needs its client to be connected.
    pub(super) fn claim_served(&self, key_id: &str, id: &str) -> Result<Claim> {
        self.get(key_id, id)
            .filter(|folder| lock(&folder.state).client.is_some())
            .map(|folder| folder.claim())
            .ok_or_else(|| Code::NotFound.because(format!("no client serves the folder {id:?}")))
    }

    pub(super) fn get_or_add(&self, key_id: &str, id: &str) -> Arc<ClientFolder> {
        let new = || ClientFolder {
            claims: ClaimCounter::default(),
            state: Mutex::new(State {
                client: None,
                disconnected_at: Instant::now(),
                waiting: BTreeMap::new(),
                last_stream_id: 0,
            }),
            runtime: Handle::current(),
        };
        let mut folders = lock(&self.0);
        let entry = folders.entry((key_id.into(), id.into()));
        entry.or_insert_with(|| Arc::new(new())).clone()
    }

    fn get(&self, key_id: &str, id: &str) -> Option<Arc<ClientFolder>> {
        lock(&self.0).get(&(key_id.into(), id.into())).cloned()
    }
}

impl ClientFolder {
    pub(super) fn claim(&self) -> Claim {
        self.claims.claim()
    }

    /// Completes when no sandbox, snapshot or run uses the folder.
    pub async fn until_unused(&self) {
        self.claims.until_unclaimed().await;
    }

    /// Offers a guest's stream to the client. If that doesn't take it in time, the stream is closed,
    /// and the guest's calls on the mount fail.
    pub(super) fn offer(self: &Arc<Self>, stream: UnixStream) {
        let mut state = lock(&self.state);
        state.last_stream_id += 1;
        let id = state.last_stream_id;
        state.waiting.insert(id, stream);
        let deadline = match &state.client {
            Some(client) => {
                _ = client.send(id);
                Instant::now() + TAKE_TIMEOUT
            }
            None => state.disconnected_at + RECONNECT_TIMEOUT,
        };
        let folder = self.clone();
        self.runtime.spawn(async move {
            sleep_until(deadline).await;
            lock(&folder.state).waiting.remove(&id);
        });
    }
}

impl Drop for FolderConnection {
    fn drop(&mut self) {
        self.streams.close();
        let mut state = lock(&self.folder.state);
        if state.client.take_if(|client| client.is_closed()).is_some() {
            state.disconnected_at = Instant::now();
        }
    }
}
