//! Counts the bytes of the host's disk that each key holds, and reserves more while they fit.
//!
//! A key holds what its saves take, the layers that its VMs stand on, and what they could yet write.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use super::{Code, Problem, Result, lock};

pub struct DiskLedger(Mutex<Ledger>);

/// Bytes of the host's disk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskUse {
    /// In saves, and in the layers that forks and snapshots have frozen.
    pub stored: u64,
    /// For VMs, and for snapshots that are being taken.
    pub reserved: u64,
}

/// Room for `count` VMs or saves.
#[derive(Clone, Debug)]
pub struct DiskRequest {
    pub key: String,
    /// The key's quota, if its profile sets one.
    pub quota: Option<u64>,
    pub count: u32,
    pub bytes_each: u64,
    /// What the key already holds for the same sandbox. It doesn't count against the request.
    pub credit: DiskUse,
}

/// Reserved bytes, until it is dropped.
pub struct Reservation {
    ledger: Arc<DiskLedger>,
    key: String,
    bytes: u64,
    /// The name under which its VM's layers are counted, if they are.
    layers: Option<String>,
}

#[derive(Default)]
struct Ledger {
    /// The operator's limit.
    limit: Option<u64>,
    /// The default limit: what is free, and what the keys have already written.
    capacity: u64,
    /// The most that one VM has reserved.
    largest_vm: u64,
    total: DiskUse,
    accounts: HashMap<String, Account>,
    /// The oldest first.
    waiters: Vec<Waiter>,
    is_closed: bool,
}

#[derive(Default)]
struct Account {
    used: DiskUse,
    /// The size of each file, by the name of the save.
    saves: HashMap<String, BTreeMap<String, u64>>,
    /// How many saves name each file. A file is counted once.
    references: HashMap<String, usize>,
}

struct Waiter {
    request: DiskRequest,
    answer: oneshot::Sender<Result<Reservation>>,
}

/// The server's limit or a key's quota, with what counts against it.
struct Bound {
    bytes: u64,
    is_default: bool,
    /// What stays free, since a pause copies a VM's files before it releases them.
    headroom: u64,
    used: DiskUse,
    /// Whose it is, and the setting that changes it.
    owner: &'static str,
    setting: &'static str,
}

impl DiskLedger {
    pub fn new(limit: Option<u64>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Ledger {
            limit,
            ..Ledger::default()
        })))
    }

    /// Waits in order for room. It fails at once if even the end of all other VMs would make none.
    pub async fn reserve(self: &Arc<Self>, request: DiskRequest) -> Result<Reservation> {
        let (answer, answered) = oneshot::channel();
        self.change(|ledger| ledger.waiters.push(Waiter { request, answer }));
        answered
            .await
            .map_err(|_| Code::Unavailable.because("the server is stopping"))?
    }

    /// Reserves the bytes whether or not they fit.
    pub fn overdraw(self: &Arc<Self>, request: DiskRequest) -> Reservation {
        lock(&self.0).add_reserved(&request);
        self.reservation(request)
    }

    /// Whether the request would be granted once all VMs have ended.
    pub fn could_admit(&self, request: &DiskRequest) -> bool {
        let bounds = lock(&self.0).bounds(request);
        bounds.iter().all(|bound| bound.could_admit(request))
    }

    /// Why the request would have to wait or fail now, if it would.
    pub fn shortage(&self, request: &DiskRequest) -> Option<Problem> {
        let bounds = lock(&self.0).bounds(request);
        let short = bounds.iter().find(|bound| !bound.admits(request))?;
        Some(short.refusal(request))
    }

    /// Replaces the files that `key` has in the save `name`. With none, it forgets the save.
    pub fn set_save(self: &Arc<Self>, key: &str, name: &str, files: BTreeMap<String, u64>) {
        self.change(|ledger| {
            let account = ledger.accounts.entry(key.into()).or_default();
            ledger.total.stored -= account.used.stored;
            account.set_save(name, files);
            ledger.total.stored += account.used.stored;
        });
    }

    pub fn save_bytes(&self, key: &str, name: &str) -> u64 {
        let ledger = lock(&self.0);
        let files = ledger.accounts.get(key).and_then(|own| own.saves.get(name));
        files.map_or(0, |files| files.values().sum())
    }

    /// `room` is what is free on the disk, and what running VMs have written to it.
    pub fn set_room(self: &Arc<Self>, room: u64) {
        self.change(|ledger| ledger.capacity = room.saturating_add(ledger.total.stored));
    }

    pub fn total(&self) -> DiskUse {
        lock(&self.0).total
    }

    pub fn used_by(&self, key: &str) -> DiskUse {
        lock(&self.0).used_by(key)
    }

    pub fn limit(&self) -> u64 {
        lock(&self.0).limit()
    }

    /// Turns away all that wait, and all that come later.
    pub fn close(self: &Arc<Self>) {
        self.change(|ledger| ledger.is_closed = true);
    }

    fn change(self: &Arc<Self>, change: impl FnOnce(&mut Ledger)) {
        let decided = {
            let mut ledger = lock(&self.0);
            change(&mut ledger);
            ledger.decide()
        };
        // Outside the lock, since a reservation that nobody takes is dropped here.
        for (Waiter { request, answer }, verdict) in decided {
            _ = answer.send(verdict.map(|()| self.reservation(request)));
        }
    }

    fn reservation(self: &Arc<Self>, request: DiskRequest) -> Reservation {
        Reservation {
            ledger: self.clone(),
            bytes: request.bytes(),
            key: request.key,
            layers: None,
        }
    }
}

impl Ledger {
    fn limit(&self) -> u64 {
        self.limit.unwrap_or(self.capacity)
    }

    fn used_by(&self, key: &str) -> DiskUse {
        let account = self.accounts.get(key);
        account.map(|account| account.used).unwrap_or_default()
    }

    /// The key's quota, and the server's limit.
    fn bounds(&self, request: &DiskRequest) -> [Bound; 2] {
        [
            Bound {
                bytes: request.quota.unwrap_or(self.limit() / 4 * 3),
                is_default: request.quota.is_none(),
                headroom: 0,
                used: self.used_by(&request.key),
                owner: "this key",
                setting: "`disk` in its profile",
            },
            Bound {
                bytes: self.limit(),
                is_default: self.limit.is_none(),
                headroom: (self.limit).map_or(self.largest_vm.max(request.bytes_each), |_| 0),
                used: self.total,
                owner: "the server",
                setting: "`limits.disk`",
            },
        ]
    }

    /// Takes out the waiters that are granted or refused. One that waits for its key's quota holds
    /// up only that key, and one that waits for the server's limit holds up all.
    fn decide(&mut self) -> Vec<(Waiter, Result<()>)> {
        let mut decided = Vec::new();
        let mut waiting_keys = HashSet::new();
        let mut is_server_full = false;
        for waiter in mem::take(&mut self.waiters) {
            if self.is_closed || waiter.answer.is_closed() {
                continue;
            }
            let request = &waiter.request;
            let bounds = self.bounds(request);
            let [quota, limit] = &bounds;
            if let Some(bound) = bounds.iter().rfind(|bound| !bound.could_admit(request)) {
                let refusal = bound.refusal(request);
                decided.push((waiter, Err(refusal)));
            } else if waiting_keys.contains(&request.key) || !quota.admits(request) {
                waiting_keys.insert(request.key.clone());
                self.waiters.push(waiter);
            } else if is_server_full || !limit.admits(request) {
                is_server_full = true;
                self.waiters.push(waiter);
            } else {
                self.add_reserved(request);
                decided.push((waiter, Ok(())));
            }
        }
        decided
    }

    fn add_reserved(&mut self, request: &DiskRequest) {
        let account = self.accounts.entry(request.key.clone()).or_default();
        account.used.reserved += request.bytes();
        self.total.reserved += request.bytes();
        self.largest_vm = self.largest_vm.max(request.bytes_each);
    }
}

impl Account {
    fn set_save(&mut self, name: &str, files: BTreeMap<String, u64>) {
        for (file, size) in self.saves.remove(name).unwrap_or_default() {
            match self.references.remove(&file) {
                Some(count @ 2..) => _ = self.references.insert(file, count - 1),
                _ => self.used.stored = self.used.stored.saturating_sub(size),
            }
        }
        for (file, size) in &files {
            let count = self.references.entry(file.clone()).or_default();
            if *count == 0 {
                self.used.stored += size;
            }
            *count += 1;
        }
        if !files.is_empty() {
            self.saves.insert(name.into(), files);
        }
    }
}

impl Bound {
    fn admits(&self, request: &DiskRequest) -> bool {
        let others = self.used.reserved.saturating_sub(request.credit.reserved);
        self.admits_beside(others, request)
    }

    /// Whether it would admit the request once all other VMs have ended.
    fn could_admit(&self, request: &DiskRequest) -> bool {
        self.admits_beside(0, request)
    }

    fn admits_beside(&self, reserved: u64, request: &DiskRequest) -> bool {
        let stored = self.used.stored.saturating_sub(request.credit.stored);
        // So that a host with little free space can still run one VM at a time.
        if self.is_default && request.count == 1 && reserved == 0 {
            return stored <= self.bytes;
        }
        stored + reserved + request.bytes() + self.headroom <= self.bytes
    }

    fn refusal(&self, request: &DiskRequest) -> Problem {
        let Self { owner, setting, .. } = self;
        let needed = request.bytes() >> 20;
        let allowed = self.bytes.saturating_sub(self.headroom) >> 20;
        if !self.is_default && request.bytes() > self.bytes {
            return Code::Forbidden.because(format_args!(
                "this needs {needed} MiB of disk, and {owner} may have {allowed} MiB in all; \
                 the operator can raise {setting}"
            ));
        }
        let stored = self.used.stored >> 20;
        let reserved = self.used.reserved >> 20;
        Code::Busy.because(format_args!(
            "this needs {needed} MiB of disk, and {owner} may have {allowed} MiB, of which saves \
             take {stored} and running sandboxes reserve {reserved}; remove sandboxes or \
             snapshots, or have the operator raise {setting}"
        ))
    }
}

impl DiskRequest {
    fn bytes(&self) -> u64 {
        self.bytes_each * u64::from(self.count)
    }
}

impl Reservation {
    /// Moves `bytes` of it to a reservation of their own.
    pub fn split(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self {
            ledger: self.ledger.clone(),
            key: self.key.clone(),
            bytes,
            layers: None,
        }
    }

    /// Counts the files that the VM `id` stands on, for as long as this is held.
    pub fn set_layers(&mut self, id: &str, files: BTreeMap<String, u64>) {
        let name = self.layers.insert(format!("{id}.layers"));
        self.ledger.set_save(&self.key, name, files);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(name) = &self.layers {
            self.ledger.set_save(&self.key, name, BTreeMap::new());
        }
        self.ledger.change(|ledger| {
            ledger.total.reserved -= self.bytes;
            if let Some(account) = ledger.accounts.get_mut(&self.key) {
                account.used.reserved -= self.bytes;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn request(key: &str, bytes_each: u64) -> DiskRequest {
        DiskRequest {
            key: key.into(),
            quota: None,
            count: 1,
            bytes_each,
            credit: DiskUse::default(),
        }
    }

    fn at_once(ledger: &Arc<DiskLedger>, request: DiskRequest) -> Result<Reservation, Code> {
        let verdict = ledger.reserve(request).now_or_never().expect("it waits");
        verdict.map_err(|problem| problem.code)
    }

    fn files(sizes: &[(&str, u64)]) -> BTreeMap<String, u64> {
        let owned = sizes.iter().map(|(name, size)| (name.to_string(), *size));
        owned.collect()
    }

    #[test]
    fn by_default_a_key_leaves_a_quarter_to_the_others_and_holds_none_of_them_up() {
        let ledger = DiskLedger::new(None);
        ledger.set_room(100);
        let first = at_once(&ledger, request("a", 15)).unwrap();
        let _more = [(); 4].map(|()| at_once(&ledger, request("a", 15)).unwrap());
        let mut last = Box::pin(ledger.reserve(request("a", 1)));
        assert!((&mut last).now_or_never().is_none());
        let _other = at_once(&ledger, request("b", 10)).unwrap();
        drop(first);
        let _last = last.now_or_never().unwrap().unwrap();
        assert_eq!(ledger.total().reserved, 71);
    }

    #[test]
    fn by_default_there_is_always_room_to_pause_the_largest_vm() {
        let ledger = DiskLedger::new(None);
        ledger.set_room(100);
        let _large = at_once(&ledger, request("a", 40)).unwrap();
        let _small = at_once(&ledger, request("b", 20)).unwrap();
        assert!(ledger.reserve(request("c", 1)).now_or_never().is_none());
    }

    #[test]
    fn a_frozen_layer_counts_once_until_the_last_vm_on_it_has_ended() {
        let ledger = DiskLedger::new(Some(100));
        let [parent, child] = ["parent", "child"].map(|id| {
            let mut reservation = at_once(&ledger, request("a", 10)).unwrap();
            reservation.set_layers(id, files(&[("frozen", 8)]));
            reservation
        });
        drop(parent);
        assert_eq!(ledger.used_by("a").stored, 8);
        drop(child);
        assert_eq!(ledger.total(), DiskUse::default());
    }

    #[test]
    fn a_small_request_does_not_overtake_one_that_waits_for_the_server() {
        let ledger = DiskLedger::new(Some(100));
        let held = at_once(&ledger, request("a", 70)).unwrap();
        let mut large = Box::pin(ledger.reserve(request("b", 40)));
        let mut small = Box::pin(ledger.reserve(request("c", 10)));
        assert!((&mut large).now_or_never().is_none());
        assert!((&mut small).now_or_never().is_none());
        drop(held);
        assert!(large.now_or_never().unwrap().is_ok());
        assert!(small.now_or_never().unwrap().is_ok());
        assert_eq!(ledger.total(), DiskUse::default());
    }

    #[test]
    fn only_the_default_limit_lets_one_vm_that_does_not_fit_run_alone() {
        let ledger = DiskLedger::new(None);
        ledger.set_room(10);
        let alone = at_once(&ledger, request("a", 40)).unwrap();
        assert!(ledger.reserve(request("b", 40)).now_or_never().is_none());
        drop(alone);
        assert_eq!(ledger.total().reserved, 0);
        ledger.set_save("a", "paused", files(&[("disk", 8)]));
        assert_eq!(at_once(&ledger, request("a", 40)).err(), Some(Code::Busy));

        let refusal = at_once(&DiskLedger::new(Some(10)), request("a", 40));
        assert_eq!(refusal.err(), Some(Code::Forbidden));
    }

    #[test]
    fn saves_count_a_shared_file_once_and_a_resume_does_not_count_its_own() {
        let ledger = DiskLedger::new(Some(1000));
        ledger.set_save("a", "one", files(&[("shared", 30), ("own", 5)]));
        ledger.set_save("a", "two", files(&[("shared", 30)]));
        ledger.set_save("a", "one", files(&[("shared", 30), ("later", 10)]));
        assert_eq!(ledger.used_by("a").stored, 40);

        let mut start = request("a", 50);
        start.quota = Some(60);
        assert_eq!(at_once(&ledger, start.clone()).err(), Some(Code::Busy));
        start.credit.stored = ledger.save_bytes("a", "one");
        assert!(at_once(&ledger, start).is_ok());

        ledger.set_save("a", "one", BTreeMap::new());
        assert_eq!(ledger.total().stored, 30);
        ledger.set_save("a", "two", BTreeMap::new());
        assert_eq!(ledger.total(), DiskUse::default());
    }
}
