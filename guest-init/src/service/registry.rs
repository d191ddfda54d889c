//! Finds processes, watches, contexts and cells by id, and passes orders to their attendants.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, Weak};

use rustix::io::Errno;
use spacelet_protocol::service::{Answer, Cell, Entry, Kind, Size};

use super::journal::Journal;
use super::line::Line;
use super::thread;
use super::waiting::Bell;
use crate::error::{Error, Result};
use crate::lock;

/// Of each kind.
const MOST_LIVE: usize = 256;
const MOST_ENDED: usize = 1024;
/// Past this, the journals of those that ended first keep only their last entry.
const MOST_ENDED_BYTES: usize = 4 << 20;

pub enum Order {
    Stop(u64),
    Signal(i32),
    /// Asks for a duplicate of the input's descriptor.
    LendInput(Sender<OwnedFd>),
    CloseInput,
    Resize(Size),
    /// In milliseconds.
    KillAfter(u64),
    Restart,
    Interrupt,
    Submit(Arc<Record>, Cell),
}

type Letter = (Order, Sender<Result<()>>);

#[derive(Clone)]
pub struct Mailbox(Sender<Letter>, Weak<Bell>);

/// An attendant's orders. The bell also rings when one of its journals has room again.
pub struct Inbox {
    letters: Receiver<Letter>,
    pub bell: Arc<Bell>,
}

impl Inbox {
    pub fn new() -> Result<(Self, Mailbox)> {
        let ((sender, letters), bell) = (mpsc::channel(), Bell::new()?);
        let mailbox = Mailbox(sender, Arc::downgrade(&bell));
        Ok((Self { letters, bell }, mailbox))
    }

    pub fn obey(&self, mut carry_out: impl FnMut(Order) -> Result<()>) {
        self.bell.silence();
        for (order, outcome) in self.letters.try_iter() {
            let _ = outcome.send(carry_out(order));
        }
    }
}

pub struct Record {
    pub id: u64,
    kind: Kind,
    pid: u32,
    pub journal: Arc<Journal>,
    pub mailbox: Mailbox,
    listing: Mutex<Option<Answer>>,
}

impl Record {
    pub fn found(&self) -> Answer {
        Answer::Found {
            id: self.id,
            pid: self.pid,
        }
    }

    pub fn listing(&self) -> Option<Answer> {
        lock(&self.listing).clone()
    }

    pub fn list_as(&self, listing: Answer) {
        *lock(&self.listing) = Some(listing);
    }

    /// Takes it off the list, and closes its journal with `ending`.
    pub fn conclude(&self, ending: Option<Entry>) {
        *lock(&self.listing) = None;
        self.journal.close(ending);
    }

    /// Waits until the attendant has carried it out.
    pub fn order(&self, order: Order) -> Result<()> {
        let is_stop = matches!(order, Order::Stop(_));
        let (Mailbox(letters, bell), (sender, outcome)) = (&self.mailbox, mpsc::channel());
        let _ = letters.send((order, sender));
        bell.upgrade().inspect(|bell| bell.ring());
        let unattended = || is_stop.then_some(()).ok_or_else(|| self.has_ended());
        outcome.recv().unwrap_or_else(|_| unattended())
    }

    pub fn has_ended(&self) -> Error {
        let action = format!("reach {} {}", name(self.kind), self.id);
        Error::new(action, Errno::PIPE).because("it has ended")
    }

    /// Has another thread tell the host of this record, and relay all of its journal. A host that
    /// misses that can still list it.
    pub fn announce(&self, line: &Line) {
        if let (Ok(line), Ok(reader)) = (line.duplicate(), self.journal.read(0)) {
            let found = self.found();
            let _ = thread().spawn(move || {
                line.send(&found)?;
                line.send(&reader.relay(&line)?)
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
    /// In the order of their ends.
    ended: VecDeque<Arc<Record>>,
}

impl Registry {
    /// Ask before starting one.
    pub fn check_room(&self, kind: Kind) -> Result<()> {
        if self.all(kind).len() < MOST_LIVE {
            return Ok(());
        }
        let error = Error::new(format_args!("add a {}", name(kind)), Errno::DQUOT);
        Err(error.because(format_args!("the sandbox has {MOST_LIVE} already")))
    }

    pub fn add(&self, kind: Kind, pid: u32, mailbox: Mailbox) -> Arc<Record> {
        let mut records = lock(&self.0);
        records.last_id += 1;
        let record = Arc::new(Record {
            id: records.last_id,
            kind,
            pid,
            journal: Journal::new(mailbox.1.clone()),
            mailbox,
            listing: Mutex::default(),
        });
        records.live.insert(record.id, record.clone());
        record
    }

    /// Notes that nothing of it runs any more, so that it can in time be forgotten.
    pub fn retire(&self, record: &Record) {
        let Records { live, ended, .. } = &mut *lock(&self.0);
        ended.extend(
            live.remove(&record.id)
                .filter(|it| it.kind != Kind::Context),
        );
        let is_akin = |other: &Arc<Record>| other.kind == record.kind;
        if ended.iter().filter(|it| is_akin(it)).count() > MOST_ENDED {
            let oldest = ended.iter().position(is_akin);
            oldest.and_then(|index| ended.remove(index));
        }
        let mut total = 0;
        for journal in ended.iter().rev().map(|it| &it.journal) {
            total += journal.size();
            if total > MOST_ENDED_BYTES {
                journal.shed();
            }
        }
    }

    pub fn get(&self, id: u64) -> Result<Arc<Record>> {
        self.look_up(id).ok_or_else(|| unknown("id", id))
    }

    pub fn find(&self, kind: Kind, id: u64) -> Result<Arc<Record>> {
        let record = self.look_up(id).filter(|it| it.kind == kind);
        record.ok_or_else(|| unknown(name(kind), id))
    }

    /// Those that have not retired, oldest first.
    pub fn all(&self, kind: Kind) -> Vec<Arc<Record>> {
        let records = lock(&self.0);
        Vec::from_iter(records.live.values().filter(|it| it.kind == kind).cloned())
    }

    fn look_up(&self, id: u64) -> Option<Arc<Record>> {
        let records = lock(&self.0);
        let ended = || records.ended.iter().rfind(|it| it.id == id);
        records.live.get(&id).or_else(ended).cloned()
    }
}

fn name(kind: Kind) -> &'static str {
    match kind {
        Kind::Process => "process",
        Kind::Watch => "watch",
        Kind::Context => "context",
        Kind::Cell => "cell",
    }
}

fn unknown(what: &str, id: u64) -> Error {
    Error::new(format_args!("find {what} {id}"), Errno::NOENT)
        .because("there is none, or it is gone")
}
