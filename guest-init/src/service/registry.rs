//! Finds processes, watches, contexts and cells by id, and passes messages to their event loops.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use spacelet_protocol::service::{Cell, JournalEntry, ObjectKind, Request, Response};

use super::call::service_thread;
use super::journal::Journal;
use crate::connection::ServiceConnection;
use crate::error::{Error, Result};
use crate::mutex::lock;
use crate::poll::EventFd;

const MAX_LIVE_PER_KIND: usize = 256;
const MAX_ENDED_PER_KIND: usize = 1024;
/// For the journals of all ended records. Beyond it, the oldest keep only their last entry.
const MAX_ENDED_BYTES: usize = 4 << 20;

/// What a call asks of an event loop.
pub enum Message {
    /// A call that the event loop carries out by itself, and that is answered with `Done`.
    Call(Request),
    /// Asks for a duplicate of the descriptor to which the process's input is written.
    CloneInput(Sender<OwnedFd>),
    Submit(Arc<Record>, Cell),
}

type MessageWithReply = (Message, Sender<Result<()>>);

#[derive(Clone)]
pub struct MessageSender {
    messages: Sender<MessageWithReply>,
    wakeup: Weak<EventFd>,
}

pub struct MessageReceiver {
    messages: Receiver<MessageWithReply>,
    /// Notified when a message arrives, and when one of the event loop's journals has room again.
    pub wakeup: Arc<EventFd>,
}

pub fn message_channel() -> Result<(MessageSender, MessageReceiver)> {
    let (sender, receiver) = mpsc::channel();
    let wakeup = EventFd::new()?;
    let sender = MessageSender {
        messages: sender,
        wakeup: Arc::downgrade(&wakeup),
    };
    Ok((
        sender,
        MessageReceiver {
            messages: receiver,
            wakeup,
        },
    ))
}

impl MessageReceiver {
    /// Passes each waiting message to `handler`, and its result back to the sender.
    pub fn handle_all(&self, mut handler: impl FnMut(Message) -> Result<()>) {
        self.wakeup.clear();
        for (message, reply) in self.messages.try_iter() {
            let _ = reply.send(handler(message));
        }
    }
}

/// A process, a watch, a context or a cell, as calls see it.
pub struct Record {
    pub id: u64,
    kind: ObjectKind,
    pid: u32,
    pub journal: Arc<Journal>,
    pub sender: MessageSender,
    /// How it appears in the answer to `List`, if it does.
    listing: Mutex<Option<Response>>,
}

impl Record {
    pub fn found(&self) -> Response {
        Response::Found {
            id: self.id,
            pid: self.pid,
        }
    }

    pub fn listing(&self) -> Option<Response> {
        lock(&self.listing).clone()
    }

    pub fn set_listing(&self, listing: Response) {
        *lock(&self.listing) = Some(listing);
    }

    /// Takes the record off the list, and closes its journal with `ending`.
    pub fn close(&self, ending: Option<JournalEntry>) {
        *lock(&self.listing) = None;
        self.journal.close(ending);
    }

    /// Waits until the event loop has handled `message`. If the loop has ended, only `Stop`
    /// succeeds.
    pub fn send(&self, message: Message) -> Result<()> {
        let is_stop = matches!(message, Message::Call(Request::Stop(_)));
        let (reply, outcome) = mpsc::channel();
        let _ = self.sender.messages.send((message, reply));
        if let Some(wakeup) = self.sender.wakeup.upgrade() {
            wakeup.notify();
        }
        match outcome.recv() {
            Ok(result) => result,
            Err(_) if is_stop => Ok(()),
            Err(_) => Err(self.ended_error()),
        }
    }

    pub fn ended_error(&self) -> Error {
        let action = format!("reach {} {}", kind_name(self.kind), self.id);
        Error::new(action, Errno::PIPE).because("it has ended")
    }

    /// Starts a thread that sends the host `Found`, and then the whole journal. If that fails, the
    /// host can still list the record.
    pub fn stream_to_host(&self, connection: &ServiceConnection) {
        if let (Ok(mut connection), Ok(reader)) = (connection.try_clone(), self.journal.reader(0)) {
            let found = self.found();
            let _ = service_thread().spawn(move || {
                connection.send(&found)?;
                let last_answer = reader.follow(&mut connection)?;
                connection.send(&last_answer)
            });
        }
    }
}

#[derive(Default)]
pub struct Registry(Mutex<Records>);

#[derive(Default)]
struct Records {
    last_id: u64,
    live: BTreeMap<u64, Arc<Record>>,
    /// In the order in which they ended.
    ended: VecDeque<Arc<Record>>,
}

impl Registry {
    /// Fails if there is no room for another record of this kind.
    pub fn check_room(&self, kind: ObjectKind) -> Result<()> {
        if self.live(kind).len() < MAX_LIVE_PER_KIND {
            return Ok(());
        }
        let error = Error::new(format_args!("add a {}", kind_name(kind)), Errno::DQUOT);
        Err(error.because(format_args!("the sandbox has {MAX_LIVE_PER_KIND} already")))
    }

    pub fn add(&self, kind: ObjectKind, pid: u32, sender: MessageSender) -> Arc<Record> {
        let mut records = lock(&self.0);
        records.last_id += 1;
        let record = Arc::new(Record {
            id: records.last_id,
            kind,
            pid,
            journal: Journal::new(sender.wakeup.clone()),
            sender,
            listing: Mutex::default(),
        });
        records.live.insert(record.id, record.clone());
        record
    }

    /// Call this when nothing of `record` runs any more. A context is forgotten at once, and other
    /// records when newer ones displace them.
    pub fn mark_ended(&self, record: &Record) {
        let Records { live, ended, .. } = &mut *lock(&self.0);
        ended.extend(
            live.remove(&record.id)
                .filter(|record| record.kind != ObjectKind::Context),
        );
        let is_same_kind = |other: &Arc<Record>| other.kind == record.kind;
        if ended.iter().filter(|other| is_same_kind(other)).count() > MAX_ENDED_PER_KIND
            && let Some(oldest) = ended.iter().position(is_same_kind)
        {
            ended.remove(oldest);
        }
        let mut total = 0;
        for journal in ended.iter().rev().map(|record| &record.journal) {
            total += journal.size();
            if total > MAX_ENDED_BYTES {
                journal.trim();
            }
        }
    }

    pub fn get(&self, id: u64) -> Result<Arc<Record>> {
        self.look_up(id).ok_or_else(|| not_found("id", id))
    }

    pub fn find(&self, kind: ObjectKind, id: u64) -> Result<Arc<Record>> {
        self.look_up(id)
            .filter(|record| record.kind == kind)
            .ok_or_else(|| not_found(kind_name(kind), id))
    }

    /// The records of this kind that have not ended, oldest first.
    pub fn live(&self, kind: ObjectKind) -> Vec<Arc<Record>> {
        lock(&self.0)
            .live
            .values()
            .filter(|record| record.kind == kind)
            .cloned()
            .collect()
    }

    fn look_up(&self, id: u64) -> Option<Arc<Record>> {
        let records = lock(&self.0);
        let ended = || records.ended.iter().rfind(|record| record.id == id);
        records.live.get(&id).or_else(ended).cloned()
    }
}

fn kind_name(kind: ObjectKind) -> &'static str {
    match kind {
        ObjectKind::Process => "process",
        ObjectKind::Watch => "watch",
        ObjectKind::Context => "context",
        ObjectKind::Cell => "cell",
    }
}

fn not_found(what: &str, id: u64) -> Error {
    Error::new(format_args!("find {what} {id}"), Errno::NOENT)
        .because("there is none, or it is gone")
}
