//! What one volume takes of the host's disk.
//!
//! Writers announce what they add, but not what they delete. So the count is an upper bound, which
//! only a measurement brings down.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::confined::{ConfinedFolder, Measurement};
use crate::core::disk_ledger::DiskLedger;
use crate::core::keys::Key;
use crate::sync::lock;
use crate::{Code, Result};

/// Longer than the steps in which files' change times advance.
const PASS_INTERVAL: Duration = Duration::from_millis(15);
const MIN_PASSES: usize = 5;
/// A mount checks once a second whether it is to be held, so by then all have stopped.
const HOLD_DELAY: Duration = Duration::from_secs(3);

pub struct VolumeUsage {
    key: Arc<Key>,
    ledger: Arc<DiskLedger>,
    /// The volume's name in the ledger.
    ledger_name: String,
    counts: Mutex<Counts>,
    /// When the last measurement that succeeded began. Locked during each.
    measured_at: Mutex<Option<Instant>>,
    /// Held by a measurement that needs the writers to stand still.
    write_lock: Mutex<()>,
}

#[derive(Default)]
struct Counts {
    /// The last measurement, plus all that was added since.
    visible: u64,
    /// All that was ever added.
    added: u64,
    /// For each writer, the bytes that no measurement can see: open but deleted files, or an upload.
    hidden: HashMap<u64, u64>,
    next_writer: u64,
    /// A file that is being downloaded keeps its space, even if it is deleted.
    downloads: Vec<Weak<File>>,
    has_been_measured: bool,
    /// Whether a writer has left since the last measurement began.
    is_stale: bool,
    is_removed: bool,
    /// Whether another server of a cluster has the files.
    is_absent: bool,
}

/// Nothing changes a volume without being a writer.
#[derive(Clone, Copy, PartialEq)]
pub struct Writers {
    ever_added: u64,
    pub is_any_open: bool,
}

/// Where a writer's bytes go.
#[derive(Clone, Copy)]
pub enum Destination {
    Folder,
    /// A file that is not in the folder yet.
    Draft,
}

impl Counts {
    fn total(&self) -> u64 {
        let hidden = self.hidden.values().copied();
        hidden.fold(self.visible, u64::saturating_add)
    }

    fn bytes_of_deleted_downloads(&self) -> u64 {
        let files = self.downloads.iter().filter_map(Weak::upgrade);
        let all = files.flat_map(|file| file.metadata());
        let deleted = all.filter(|metadata| metadata.nlink() == 0);
        deleted.map(|metadata| metadata.blocks() * 512).sum()
    }

    fn add_visible(&mut self, bytes: u64) {
        self.visible = self.visible.saturating_add(bytes);
        self.added = self.added.wrapping_add(bytes);
    }
}

impl VolumeUsage {
    pub fn new(key: Arc<Key>, ledger: Arc<DiskLedger>, id: &str) -> Self {
        Self {
            key,
            ledger,
            ledger_name: format!("{id}.volume"),
            counts: Mutex::default(),
            measured_at: Mutex::default(),
            write_lock: Mutex::default(),
        }
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.counts).total()
    }

    pub fn has_been_measured(&self) -> bool {
        lock(&self.counts).has_been_measured
    }

    pub fn writers(&self) -> Writers {
        let counts = lock(&self.counts);
        Writers {
            ever_added: counts.next_writer,
            is_any_open: !counts.hidden.is_empty(),
        }
    }

    /// Says whether this server has the volume's files. If not, it counts as empty.
    pub fn set_present(&self, is_present: bool) {
        self.change(|counts| {
            counts.is_absent = !is_present;
            counts.has_been_measured = !is_present;
            counts.visible = 0;
        });
    }

    /// Returns the writer's id.
    pub fn add_writer(&self) -> u64 {
        self.change(|counts| {
            counts.next_writer += 1;
            counts.hidden.insert(counts.next_writer, 0);
            counts.next_writer
        })
    }

    pub fn remove_writer(&self, writer: u64) {
        self.change(|counts| {
            counts.hidden.remove(&writer);
            counts.is_stale = true;
        });
    }

    pub fn set_hidden(&self, writer: u64, bytes: u64) {
        self.change(|counts| counts.hidden.insert(writer, bytes));
    }

    pub fn add_download(&self, file: &Arc<File>) {
        let downloads = &mut lock(&self.counts).downloads;
        downloads.retain(|download| download.strong_count() > 0);
        downloads.push(Arc::downgrade(file));
    }

    /// Blocks while a measurement needs the writers to stand still.
    pub fn wait_while_held(&self) {
        drop(lock(&self.write_lock));
    }

    /// For a draft that has been moved into the folder.
    pub fn make_visible(&self, writer: u64) {
        self.change(|counts| {
            let bytes = counts.hidden.insert(writer, 0).unwrap_or_default();
            counts.add_visible(bytes);
        });
    }

    /// Counts `bytes` more, if the key's quota and the server's limit have room. Blocks.
    pub fn try_add(&self, writer: u64, bytes: u64, destination: Destination) -> Result<()> {
        let _guard = lock(&self.write_lock);
        let mut counts = lock(&self.counts);
        if counts.is_removed {
            return Err(Code::NotFound.because("the volume was removed"));
        }
        let quota = self.key.profile.settings.disk.map(|size| size.0);
        self.ledger
            .try_grow(self.key.id(), quota, &self.ledger_name, bytes)?;
        match destination {
            Destination::Folder => counts.add_visible(bytes),
            Destination::Draft => *counts.hidden.entry(writer).or_default() += bytes,
        }
        Ok(())
    }

    /// From now on the volume counts as empty, and nothing can be added.
    pub fn mark_removed(&self) {
        self.change(|counts| counts.is_removed = true);
    }

    /// Measures `folder`, unless it can't have changed. Blocks.
    ///
    /// If its names keep changing, the count stays as it is, since files could be hidden that way.
    pub fn measure(&self, folder: &Path) {
        self.measure_since(folder, Instant::now(), Duration::ZERO);
    }

    /// Like [`measure`](Self::measure), but the writers are made to wait, so that it succeeds. A
    /// measurement that began after `asked_at` will do.
    pub fn measure_with_writers_held(&self, folder: &Path, asked_at: Instant) {
        let _guard = lock(&self.write_lock);
        self.measure_since(folder, asked_at, HOLD_DELAY);
    }

    fn measure_since(&self, folder: &Path, asked_at: Instant, timeout: Duration) {
        let mut measured_at = lock(&self.measured_at);
        if measured_at.is_some_and(|time| time >= asked_at) {
            return;
        }
        let started_at = Instant::now();
        let added_before = {
            let mut counts = lock(&self.counts);
            let may_have_changed =
                std::mem::take(&mut counts.is_stale) || !counts.hidden.is_empty();
            if counts.is_removed
                || counts.is_absent
                || (counts.has_been_measured && !may_have_changed)
            {
                return;
            }
            counts.added
        };
        let Some(bytes) = measure_until_confirmed(folder, started_at + timeout) else {
            lock(&self.counts).is_stale = true;
            return;
        };
        *measured_at = Some(started_at);
        self.change(|counts| {
            let deleted = counts.bytes_of_deleted_downloads();
            let added = counts.added.wrapping_sub(added_before);
            counts.visible = bytes.saturating_add(deleted).saturating_add(added);
            counts.is_stale |= deleted > 0;
            counts.has_been_measured = true;
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut Counts) -> T) -> T {
        let mut counts = lock(&self.counts);
        let result = change(&mut counts);
        let name = &self.ledger_name;
        let size = (!counts.is_removed).then(|| (name.clone(), counts.total()));
        self.ledger
            .set_save(self.key.id(), name, size.into_iter().collect());
        result
    }
}

fn measure_until_confirmed(folder: &Path, deadline: Instant) -> Option<u64> {
    let mut earlier: Option<Measurement> = None;
    for _ in (0..).take_while(|&count| count < MIN_PASSES || Instant::now() < deadline) {
        let pass = ConfinedFolder::open(folder)
            .and_then(|folder| folder.measure())
            .inspect_err(|error| tracing::debug!(?folder, %error, "cannot measure a volume"))
            .ok();
        if let Some(pass) = &pass
            && earlier.is_some_and(|earlier| pass.confirms(&earlier))
        {
            return Some(pass.bytes);
        }
        earlier = pass;
        thread::sleep(PASS_INTERVAL);
    }
    None
}
