//! Carries one mount's messages between the kernel and its current server.
//!
//! One thread sends requests, and one receives replies. A third applies notices, since an
//! invalidation waits for locks that a process may hold until it gets a reply. A fourth lists the
//! folders that the server names.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::mem::take;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use spacelet_protocol::mount::{
    Header, Hello, MAX_MESSAGE, MAX_STATE_MESSAGE, REPLY_HEADER_BYTES, ROOT_NODE, invalidate_node,
    new_reply, new_request, notice, read_message, request,
};

use super::kernel::{FuseMount, is_write_back};
use crate::mutex::lock;
use crate::poll::{wait_until, writable};
use crate::sys;
use crate::user::Credentials;

/// How long a server may hold up a call from the host, or a fork.
const SERVER_TIMEOUT: Duration = Duration::from_secs(15);
const WRITE_BACK_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_QUEUED_PREFETCHES: usize = 64;
const STACK_BYTES: usize = 128 * 1024;
/// Each server gives out ids from a range of this many bits.
const ID_BITS: u32 = 40;

/// FUSE's `FORGET`, `INTERRUPT` and `BATCH_FORGET`.
const OPCODES_WITHOUT_REPLY: [i32; 3] = [2, 36, 42];
const SET_LOCK: i32 = 32;
const WAIT_FOR_LOCK: i32 = 33;

pub struct Relay {
    mount: FuseMount,
    state: Mutex<State>,
    changed: Condvar,
    notices: Sender<Notice>,
    /// The paths of folders to list.
    prefetches: SyncSender<Vec<u8>>,
}

#[derive(Default)]
struct State {
    /// `None` once the server is gone.
    socket: Option<Arc<File>>,
    /// Whether that server has been sent its `Hello`.
    is_ready: bool,
    is_sending: bool,
    is_held: bool,
    is_writable: bool,
    /// The requests that await their replies, by id.
    pending: BTreeMap<u64, Pending>,
    /// What the next server needs in order to continue.
    saved: Option<Vec<u8>>,
    servers: u64,
    /// The id of the relay's own latest request, and the latest such id that was answered.
    last_asked: u64,
    last_answered: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Pending {
    Lock,
    WriteBack,
    Other,
}

enum Notice {
    /// The sender is dropped once it is done.
    StartWriteBack(Sender<()>),
    Message(Vec<u8>),
    DropCaches,
    SetWritable(bool),
    Synced(u64),
}

impl Relay {
    pub fn start(mount: FuseMount) -> io::Result<Arc<Self>> {
        let (notices, queue) = channel();
        let (prefetches, paths) = sync_channel(MAX_QUEUED_PREFETCHES);
        let relay = Arc::new(Self {
            mount,
            // Requests wait for the first server.
            state: Mutex::new(State {
                is_held: true,
                ..State::default()
            }),
            changed: Condvar::new(),
            notices,
            prefetches,
        });
        relay.spawn(Self::send_requests)?;
        relay.spawn(move |relay| relay.apply_notices(queue))?;
        relay.spawn(move |relay| relay.prefetch(paths))?;
        Ok(relay)
    }

    /// Replaces the server. Requests wait until the new one is ready.
    pub fn connect(
        self: &Arc<Self>,
        socket: OwnedFd,
        writable: bool,
        owner: Credentials,
    ) -> io::Result<()> {
        let socket = Arc::new(File::from(socket));
        let mut state = lock(&self.state);
        if let Some(old) = state.socket.replace(socket.clone()) {
            let _ = shutdown(&old, Shutdown::Both);
        }
        if state.saved.is_none() {
            self.fail_pending(&mut state);
        }
        if state.servers > 0 {
            self.queue(Notice::SetWritable(writable));
        }
        state.servers += 1;
        state.is_writable = writable;
        state.is_ready = false;
        state.is_held = false;
        self.spawn(move |relay| {
            let _ = relay.receive_replies(&socket, owner);
            let mut state = lock(&relay.state);
            if state.is_current(&socket) {
                state.socket = None;
                // In a copy the stream has been reset, and a new server is on its way.
                if !state.is_held {
                    relay.disconnect(&mut state);
                }
            }
            relay.changed.notify_all();
        })
    }

    pub fn sync(&self) {
        let deadline = Instant::now() + SERVER_TIMEOUT;
        let state = self.wait_while(lock(&self.state), Some(deadline), State::must_wait);
        if !state.must_wait() {
            self.ask(state, request::SYNC, deadline);
        }
    }

    /// Waits until the server has all that programs have written through `mmap`.
    pub fn write_back(&self) {
        let deadline = Instant::now() + SERVER_TIMEOUT;
        if !lock(&self.state).is_writable {
            return;
        }
        let (sender, started) = channel();
        self.queue(Notice::StartWriteBack(sender));
        let _ = started.recv_timeout(SERVER_TIMEOUT);
        let may_have_write_back = || {
            let pending = &lock(&self.state).pending;
            pending.values().any(|&kind| kind == Pending::WriteBack)
                || self.mount.count_unanswered_requests() > pending.len()
        };
        while may_have_write_back() && Instant::now() < deadline {
            thread::sleep(WRITE_BACK_POLL_INTERVAL);
        }
    }

    /// A server answers in order, so once its state has come, only waits for locks are pending, and
    /// the state lists those. Without the state, a copy's open files are stale.
    pub fn hold(&self) {
        let deadline = Instant::now() + SERVER_TIMEOUT;
        let mut state = lock(&self.state);
        state.is_held = true;
        state = self.wait_while(state, Some(deadline), State::is_busy);
        if !state.is_busy() {
            self.ask(state, request::SAVE, deadline);
        }
    }

    pub fn release(&self) {
        let mut state = lock(&self.state);
        state.is_held = false;
        if state.socket.is_none() {
            self.disconnect(&mut state);
        } else if state.is_ready {
            state.saved = None;
        }
        self.changed.notify_all();
    }

    pub fn disconnect_if_held(&self) {
        let mut state = lock(&self.state);
        if take(&mut state.is_held) {
            self.disconnect(&mut state);
            self.changed.notify_all();
        }
    }

    /// Fails all requests until there is a new server.
    fn disconnect(&self, state: &mut State) {
        state.socket = None;
        state.saved = None;
        self.fail_pending(state);
        self.queue(Notice::DropCaches);
        self.queue(Notice::Message(invalidate_node(ROOT_NODE)));
    }

    fn fail_pending(&self, state: &mut State) {
        for id in take(&mut state.pending).into_keys() {
            self.fail(id);
        }
    }

    fn fail(&self, id: u64) {
        let code = -Errno::NOTCONN.raw_os_error();
        self.mount.deliver(&new_reply(code, id, &[]));
    }

    /// Sends a request of the relay's own, and waits for the answer.
    fn ask(&self, mut state: MutexGuard<'_, State>, opcode: i32, deadline: Instant) {
        state.last_asked += 1;
        let id = state.last_asked;
        let state = self.send(state, &new_request(opcode, id, &[]), Some(deadline));
        let is_unanswered = |state: &State| state.socket.is_some() && state.last_answered < id;
        drop(self.wait_while(state, Some(deadline), is_unanswered));
    }

    /// Releases the lock while it writes. A failure shows as the end of the replies.
    fn send<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        message: &[u8],
        deadline: Option<Instant>,
    ) -> MutexGuard<'a, State> {
        let Some(socket) = state.socket.clone() else {
            return state;
        };
        state.is_sending = true;
        drop(state);
        if deadline.is_none_or(|deadline| wait_until(writable(&socket), deadline)) {
            let _ = (&*socket).write_all(message);
        }
        let mut state = lock(&self.state);
        state.is_sending = false;
        self.changed.notify_all();
        state
    }

    fn send_requests(&self) {
        let mut buffer = vec![0; MAX_MESSAGE];
        // The read fails only if root has aborted the connection.
        while let Ok(request) = self.mount.read_request(&mut buffer)
            && let Ok(header) = Header::of(request)
        {
            let mut state = self.wait_while(lock(&self.state), None, State::must_wait);
            if !OPCODES_WITHOUT_REPLY.contains(&header.code) {
                if state.socket.is_some() {
                    let kind = match header.code {
                        SET_LOCK | WAIT_FOR_LOCK => Pending::Lock,
                        _ if is_write_back(request) => Pending::WriteBack,
                        _ => Pending::Other,
                    };
                    state.pending.insert(header.id, kind);
                } else {
                    self.fail(header.id);
                }
            }
            drop(self.send(state, request, None));
        }
    }

    fn receive_replies(&self, socket: &Arc<File>, owner: Credentials) -> io::Result<()> {
        let mut stream = BufReader::new(&**socket);
        let mut buffer = Vec::new();
        loop {
            let message = read_message(&mut stream, &mut buffer, MAX_STATE_MESSAGE)?;
            let header = Header::of(message)?;
            match header.code {
                notice::READY => self.greet(socket, owner)?,
                notice::DROP_CACHES => self.queue(Notice::DropCaches),
                notice::PREFETCH => {
                    let _ = self
                        .prefetches
                        .try_send(message[REPLY_HEADER_BYTES..].into());
                }
                notice::SYNCED => self.queue(Notice::Synced(header.id)),
                notice::SAVED => {
                    let mut state = lock(&self.state);
                    if state.is_held && header.id == state.last_asked {
                        state.saved = Some(message[REPLY_HEADER_BYTES..].into());
                        state.last_answered = header.id;
                        self.changed.notify_all();
                    }
                }
                1.. => self.queue(Notice::Message(message.into())),
                _ => {
                    let kind = lock(&self.state).pending.remove(&header.id);
                    // Whoever gets a lock must see what its previous holder wrote.
                    if kind == Some(Pending::Lock) {
                        self.queue(Notice::Message(message.into()));
                    } else {
                        self.mount.deliver(message);
                    }
                }
            }
        }
    }

    fn greet(&self, socket: &Arc<File>, owner: Credentials) -> io::Result<()> {
        let mut state = self.wait_while(lock(&self.state), None, |state| state.is_sending);
        if !state.is_current(socket) {
            return Err(Errno::NOTCONN.into());
        }
        let hello = Hello {
            uid: owner.uid.as_raw(),
            gid: owner.gid.as_raw(),
            first_id: state.servers << ID_BITS,
            state: state.saved.take().unwrap_or_default().into(),
        };
        state.is_ready = true;
        drop(self.send(state, &hello.to_request()?, None));
        Ok(())
    }

    fn apply_notices(&self, queue: Receiver<Notice>) {
        for notice in queue {
            match notice {
                Notice::Message(message) => self.mount.deliver(&message),
                Notice::StartWriteBack(_sender) => self.mount.start_write_back(),
                Notice::DropCaches => self.mount.drop_caches(),
                Notice::SetWritable(writable) => self.mount.set_writable(writable),
                Notice::Synced(id) => {
                    let mut state = lock(&self.state);
                    state.last_answered = state.last_answered.max(id);
                    self.changed.notify_all();
                }
            }
        }
    }

    fn prefetch(&self, paths: Receiver<Vec<u8>>) {
        // A listing is of no use unless it overtakes the program's lookups.
        let _ = sys::become_real_time();
        for path in paths {
            self.mount.prefetch(&path);
        }
    }

    fn queue(&self, notice: Notice) {
        let _ = self.notices.send(notice);
    }

    fn wait_while<'a>(
        &self,
        state: MutexGuard<'a, State>,
        deadline: Option<Instant>,
        condition: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        let timeout = match deadline {
            Some(deadline) => deadline.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        };
        let (state, _) = self
            .changed
            .wait_timeout_while(state, timeout, |state| condition(state))
            .unwrap_or_else(PoisonError::into_inner);
        state
    }

    fn spawn(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> io::Result<()> {
        let relay = self.clone();
        let builder = thread::Builder::new().stack_size(STACK_BYTES);
        builder.spawn(move || work(&relay)).map(drop)
    }
}

impl State {
    fn is_current(&self, socket: &Arc<File>) -> bool {
        self.socket
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, socket))
    }

    /// Whether there is a server, which can't be sent a message yet.
    fn is_busy(&self) -> bool {
        self.socket.is_some() && (self.is_sending || !self.is_ready)
    }

    fn must_wait(&self) -> bool {
        self.is_held || self.is_busy()
    }
}
