//! Counts the bytes of the host's disk that each key holds, and reserves more while they fit.
//!
//! A key holds its saves and volumes, its VMs' frozen disk layers, and what those VMs could still write.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem;
use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

use crate::sync::lock;
use crate::{Code, Problem, Result};

pub struct DiskLedger(Mutex<Ledger>);

/// Bytes of the host's disk.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskUse {
    /// In saves and volumes, and in the layers that forks and snapshots have frozen.
    pub stored: u64,
    /// For VMs, and for snapshots that are being taken.
    pub reserved: u64,
}

/// A request for the space of `count` VMs or saves.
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

/// Reserved bytes, which are freed on drop.
pub struct Reservation {
    ledger: Arc<DiskLedger>,
    key: String,
    bytes: u64,
    /// The name under which the VM's frozen layers are counted, once they are.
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
    /// Oldest first.
    waiters: Vec<Waiter>,
    is_closed: bool,
}

#[derive(Default)]
struct Account {
    used: DiskUse,
    /// What the key has in the rest of a cluster. It counts only against a quota of the key's own.
    elsewhere: DiskUse,
    /// The size of each file, by the name of the save.
    saves: HashMap<String, BTreeMap<String, u64>>,
    /// How many saves name each file. A file is counted once.
    references: HashMap<String, usize>,
}

struct Waiter {
    request: DiskRequest,
    sender: oneshot::Sender<Result<Reservation>>,
}

/// The server's limit or a key's quota, with what counts against it.
struct DiskLimit {
    bytes: u64,
    is_default: bool,
    /// What stays free, since a pause copies a VM's files before it releases them.
    headroom: u64,
    used: DiskUse,
    /// For error messages: whose limit this is, and the setting that changes it.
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

    /// Waits for space, in order of arrival. Fails at once if there would be none even after all
    /// other VMs have ended.
    pub async fn reserve(self: &Arc<Self>, request: DiskRequest) -> Result<Reservation> {
        let (sender, response) = oneshot::channel();
        self.change(|ledger| ledger.waiters.push(Waiter { request, sender }));
        response.await.map_err(|_| Problem::server_stopping())?
    }

    /// Reserves the bytes whether or not they fit.
    pub fn reserve_unchecked(self: &Arc<Self>, request: DiskRequest) -> Reservation {
        lock(&self.0).add_reserved(&request);
        self.reservation(request)
    }

    /// Whether the request would be granted once all VMs have ended.
    pub fn could_admit(&self, request: &DiskRequest) -> bool {
        let limits = lock(&self.0).limits(request);
        limits
            .iter()
            .all(|disk_limit| disk_limit.could_admit(request))
    }

    /// Why the request would have to wait or fail now, if it would.
    pub fn shortage(&self, request: &DiskRequest) -> Option<Problem> {
        let limits = lock(&self.0).limits(request);
        let exceeded = limits
            .iter()
            .find(|disk_limit| !disk_limit.admits(request))?;
        Some(exceeded.error(request))
    }

    /// Replaces the files that `key` has in the save `name`. An empty map removes the save.
    pub fn set_save(self: &Arc<Self>, key: &str, name: &str, files: BTreeMap<String, u64>) {
        self.change(|ledger| ledger.set_save(key, name, files));
    }

    /// Adds `bytes` to the volume `name` if they fit now. A volume counts as a save of one file.
    pub fn try_grow(&self, key: &str, quota: Option<u64>, name: &str, bytes: u64) -> Result<()> {
        let mut ledger = lock(&self.0);
        let request = DiskRequest {
            key: key.into(),
            quota,
            count: 1,
            bytes_each: bytes,
            credit: DiskUse::default(),
        };
        let reserved = ledger.used_by(key).reserved;
        let has_only_vm = reserved == ledger.total.reserved && reserved <= ledger.largest_vm;
        for disk_limit in ledger.limits(&request) {
            disk_limit.check_growth(bytes, has_only_vm)?;
        }
        let files = ledger.accounts.get(key).and_then(|own| own.saves.get(name));
        let size = files.map_or(0, |files| files.values().sum()) + bytes;
        ledger.set_save(key, name, [(name.into(), size)].into());
        Ok(())
    }

    pub fn save_bytes(&self, key: &str, name: &str) -> u64 {
        let ledger = lock(&self.0);
        let files = ledger.accounts.get(key).and_then(|own| own.saves.get(name));
        files.map_or(0, |files| files.values().sum())
    }

    /// `room` is the disk's free space, plus what running VMs have written to it.
    pub fn set_available(self: &Arc<Self>, available: u64) {
        self.change(|ledger| ledger.capacity = available.saturating_add(ledger.total.stored));
    }

    pub fn total(&self) -> DiskUse {
        lock(&self.0).total
    }

    pub fn used_by(&self, key: &str) -> DiskUse {
        lock(&self.0).used_by(key)
    }

    /// With what the key had in the rest of a cluster at the last [`set_cluster_total`](Self::set_cluster_total).
    pub fn used_anywhere_by(&self, key: &str) -> DiskUse {
        lock(&self.0).used_anywhere_by(key)
    }

    /// `total` includes what this server has uploaded and recorded.
    pub fn set_cluster_total(self: &Arc<Self>, key: &str, total: DiskUse) {
        self.change(|ledger| {
            let account = ledger.accounts.entry(key.into()).or_default();
            account.elsewhere = DiskUse {
                stored: total.stored.saturating_sub(account.used.stored),
                reserved: total.reserved.saturating_sub(account.used.reserved),
            };
        });
    }

    pub fn limit(&self) -> u64 {
        lock(&self.0).limit()
    }

    /// Refuses the waiting requests, and all later ones.
    pub fn close(self: &Arc<Self>) {
        self.change(|ledger| ledger.is_closed = true);
    }

    fn change(self: &Arc<Self>, change: impl FnOnce(&mut Ledger)) {
        let decided = {
            let mut ledger = lock(&self.0);
            change(&mut ledger);
            ledger.decide()
        };
        // Outside the lock, since a reservation whose waiter has left is dropped here, which locks.
        for (Waiter { request, sender }, decision) in decided {
            _ = sender.send(decision.map(|()| self.reservation(request)));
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
        self.accounts
            .get(key)
            .map(|account| account.used)
            .unwrap_or_default()
    }

    fn used_anywhere_by(&self, key: &str) -> DiskUse {
        let sum = |account: &Account| DiskUse {
            stored: account.used.stored + account.elsewhere.stored,
            reserved: account.used.reserved + account.elsewhere.reserved,
        };
        self.accounts.get(key).map(sum).unwrap_or_default()
    }

    fn set_save(&mut self, key: &str, name: &str, files: BTreeMap<String, u64>) {
        let account = self.accounts.entry(key.into()).or_default();
        self.total.stored -= account.used.stored;
        account.set_save(name, files);
        self.total.stored += account.used.stored;
    }

    /// The key's quota, and the server's limit.
    fn limits(&self, request: &DiskRequest) -> [DiskLimit; 2] {
        [
            DiskLimit {
                bytes: request.quota.unwrap_or(self.limit() / 4 * 3),
                is_default: request.quota.is_none(),
                headroom: 0,
                used: match request.quota {
                    Some(_) => self.used_anywhere_by(&request.key),
                    None => self.used_by(&request.key),
                },
                owner: "this key",
                setting: "`disk` in its profile",
            },
            DiskLimit {
                bytes: self.limit(),
                is_default: self.limit.is_none(),
                headroom: match self.limit {
                    Some(_) => 0,
                    None => self.largest_vm.max(request.bytes_each),
                },
                used: self.total,
                owner: "the server",
                setting: "`limits.disk`",
            },
        ]
    }

    /// Removes and returns the waiters that are granted or refused. A request that waits for its key's
    /// quota blocks only that key's later requests. A request that waits for the server's limit blocks all.
    fn decide(&mut self) -> Vec<(Waiter, Result<()>)> {
        let mut decided = Vec::new();
        let mut waiting_keys = HashSet::new();
        let mut is_server_full = false;
        for waiter in mem::take(&mut self.waiters) {
            if self.is_closed || waiter.sender.is_closed() {
                continue;
            }
            let request = &waiter.request;
            let limits = self.limits(request);
            let [quota, limit] = &limits;
            if let Some(disk_limit) = limits
                .iter()
                .rfind(|disk_limit| !disk_limit.could_admit(request))
            {
                let problem = disk_limit.error(request);
                decided.push((waiter, Err(problem)));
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

impl DiskLimit {
    fn admits(&self, request: &DiskRequest) -> bool {
        let others = self.used.reserved.saturating_sub(request.credit.reserved);
        self.admits_with_reserved(others, request)
    }

    /// Whether the request would fit once all other VMs have ended.
    fn could_admit(&self, request: &DiskRequest) -> bool {
        self.admits_with_reserved(0, request)
    }

    fn admits_with_reserved(&self, reserved: u64, request: &DiskRequest) -> bool {
        let stored = self.used.stored.saturating_sub(request.credit.stored);
        // A host with little free space must still be able to run one VM at a time.
        if self.is_default && request.count == 1 && reserved == 0 {
            return stored <= self.bytes;
        }
        stored + reserved + request.bytes() + self.headroom <= self.bytes
    }

    fn error(&self, request: &DiskRequest) -> Problem {
        let Self { owner, setting, .. } = self;
        let needed = request.bytes() >> 20;
        let allowed = self.bytes.saturating_sub(self.headroom) >> 20;
        if !self.is_default && request.bytes() > self.bytes {
            return Code::Forbidden.because(format_args!(
                "this needs {needed} MiB of disk, and {owner} may have {allowed} MiB in all; \
                 the operator can raise {setting}"
            ));
        }
        Code::Busy.because(format_args!(
            "this needs {needed} MiB of disk, and {}",
            self.explain_shortage()
        ))
    }

    /// Fails unless a volume may take `bytes` more. `has_only_vm` says that no VM runs, or just one
    /// of the volume's key.
    fn check_growth(&self, bytes: u64, has_only_vm: bool) -> Result<()> {
        // On a host with little free space, the one VM that may run must still be able to write.
        let set_aside = if self.is_default && has_only_vm {
            0
        } else {
            self.used.reserved + self.headroom
        };
        if self.used.stored + set_aside + bytes > self.bytes {
            return Err(Code::DiskFull.because(format_args!(
                "the volume can't grow, since {}",
                self.explain_shortage()
            )));
        }
        Ok(())
    }

    fn explain_shortage(&self) -> String {
        let Self { owner, setting, .. } = self;
        let allowed = self.bytes.saturating_sub(self.headroom) >> 20;
        let stored = self.used.stored >> 20;
        let reserved = self.used.reserved >> 20;
        format!(
            "{owner} may have {allowed} MiB, of which saves and volumes take {stored} and running \
             sandboxes reserve {reserved}; remove sandboxes, snapshots or files, or have the \
             operator raise {setting}"
        )
    }
}

impl DiskRequest {
    fn bytes(&self) -> u64 {
        self.bytes_each * u64::from(self.count)
    }
}

impl Reservation {
    /// Moves `bytes` of this reservation to a new one.
    pub fn split(&mut self, bytes: u64) -> Self {
        self.bytes -= bytes;
        Self {
            ledger: self.ledger.clone(),
            key: self.key.clone(),
            bytes,
            layers: None,
        }
    }

    /// Counts the frozen layers of the VM `id`, until this reservation is dropped.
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

    fn reserve_now(ledger: &Arc<DiskLedger>, request: DiskRequest) -> Result<Reservation, Code> {
        let decision = ledger.reserve(request).now_or_never().expect("it waits");
        decision.map_err(|problem| problem.code)
    }

    fn files(sizes: &[(&str, u64)]) -> BTreeMap<String, u64> {
        let owned = sizes.iter().map(|(name, size)| (name.to_string(), *size));
        owned.collect()
    }

    #[test]
    fn by_default_a_key_leaves_a_quarter_to_the_others_and_holds_none_of_them_up() {
        let ledger = DiskLedger::new(None);
        ledger.set_available(100);
        let first = reserve_now(&ledger, request("a", 15)).unwrap();
        let _more = [(); 4].map(|()| reserve_now(&ledger, request("a", 15)).unwrap());
        let mut last = Box::pin(ledger.reserve(request("a", 1)));
        assert!((&mut last).now_or_never().is_none());
        let _other = reserve_now(&ledger, request("b", 10)).unwrap();
        drop(first);
        let _last = last.now_or_never().unwrap().unwrap();
        assert_eq!(ledger.total().reserved, 71);
    }

    #[test]
    fn by_default_there_is_always_room_to_pause_the_largest_vm() {
        let ledger = DiskLedger::new(None);
        ledger.set_available(100);
        let _large = reserve_now(&ledger, request("a", 40)).unwrap();
        let _small = reserve_now(&ledger, request("b", 20)).unwrap();
        assert!(ledger.reserve(request("c", 1)).now_or_never().is_none());
    }

    #[test]
    fn a_frozen_layer_counts_once_until_the_last_vm_on_it_has_ended() {
        let ledger = DiskLedger::new(Some(100));
        let [parent, child] = ["parent", "child"].map(|id| {
            let mut reservation = reserve_now(&ledger, request("a", 10)).unwrap();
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
        let held = reserve_now(&ledger, request("a", 70)).unwrap();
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
        ledger.set_available(10);
        let alone = reserve_now(&ledger, request("a", 40)).unwrap();
        assert!(ledger.reserve(request("b", 40)).now_or_never().is_none());
        drop(alone);
        assert_eq!(ledger.total().reserved, 0);
        ledger.set_save("a", "paused", files(&[("disk", 8)]));
        assert_eq!(
            reserve_now(&ledger, request("a", 40)).err(),
            Some(Code::Busy)
        );

        let error = reserve_now(&DiskLedger::new(Some(10)), request("a", 40));
        assert_eq!(error.err(), Some(Code::Forbidden));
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
        assert_eq!(reserve_now(&ledger, start.clone()).err(), Some(Code::Busy));
        start.credit.stored = ledger.save_bytes("a", "one");
        assert!(reserve_now(&ledger, start).is_ok());

        ledger.set_save("a", "one", BTreeMap::new());
        assert_eq!(ledger.total().stored, 30);
        ledger.set_save("a", "two", BTreeMap::new());
        assert_eq!(ledger.total(), DiskUse::default());
    }
}
