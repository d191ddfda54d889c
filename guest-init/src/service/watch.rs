//! Writes what changes in a folder to a journal.

use std::collections::HashMap;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use spacelet_protocol::Bytes;
use spacelet_protocol::service::{Change, Entry, Kind};

use super::journal::Journal;
use super::line::Line;
use super::registry::{Inbox, Order, Registry};
use super::waiting::{readable, wait};
use super::{Attendant, misplaced};
use crate::account::{Account, text};
use crate::error::{Context, Result};
use crate::files::{REPLACING_DRAFT, is_draft};

const CHANGES: [(ReadFlags, Change); 5] = [
    (
        ReadFlags::CREATE.union(ReadFlags::MOVED_TO),
        Change::Created,
    ),
    (ReadFlags::MODIFY, Change::Written),
    (ReadFlags::DELETE, Change::Removed),
    (ReadFlags::MOVED_FROM, Change::MovedAway),
    (ReadFlags::ATTRIB, Change::Attributes),
];
const INTERESTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::ONLYDIR);

pub fn start<'a>(
    registry: &'a Registry,
    account: Account,
    root: PathBuf,
    recursive: bool,
    line: &Line,
) -> Result<Attendant<'a>> {
    registry.check_room(Kind::Watch)?;
    let action = format!("watch {}", root.display());
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context(&action)?;
    let mut watch = Watch {
        root,
        recursive,
        folders: HashMap::new(),
        published: None,
    };
    let add_all = || watch.add(&events, PathBuf::new(), |_| {});
    account.user.act(add_all).context(&action)?;
    let (inbox, mailbox) = Inbox::new()?;
    let record = registry.add(Kind::Watch, 0, mailbox);
    record.announce(line);
    Ok(Box::new(move || {
        (account.user).act(|| watch.attend(&events, &inbox, &record.journal));
        record.conclude(None);
        registry.retire(&record);
    }))
}

struct Watch {
    root: PathBuf,
    recursive: bool,
    /// Relative to the root, by watch descriptor. It is empty once the root has gone.
    folders: HashMap<i32, PathBuf>,
    /// The last move of a draft: its cookie, and whether it replaces a file.
    published: Option<(u32, bool)>,
}

impl Watch {
    fn attend(&mut self, events: &OwnedFd, inbox: &Inbox, journal: &Journal) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        let mut is_stopped = false;
        while !is_stopped && !self.folders.is_empty() {
            let changes = readable(events).filter(|_| journal.has_room());
            wait([readable(&inbox.bell), changes], None);
            inbox.obey(|order| {
                is_stopped |= matches!(order, Order::Stop(_));
                is_stopped.then_some(()).ok_or_else(misplaced)
            });
            while (journal.has_room() || !reader.is_buffer_empty())
                && let Ok(event) = reader.next()
            {
                self.note(events, &event, journal);
                // A stream of changes must not keep an order waiting.
                if reader.is_buffer_empty() {
                    break;
                }
            }
        }
    }

    fn note(&mut self, events: &OwnedFd, event: &inotify::Event<'_>, journal: &Journal) {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            journal.push(Entry::Missed);
        } else if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
        }
        let (Some(folder), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) else {
            return;
        };
        let Some(&(_, change)) = CHANGES.iter().find(|it| flags.intersects(it.0)) else {
            return;
        };
        let (name, cookie) = (name.to_bytes(), event.cookie());
        let path = folder.join(text(name));
        let report = |path: &Path, change| {
            let path = Bytes::from(path.as_os_str().as_bytes());
            journal.push(Entry::Changed(path, change));
        };
        // The host's own writes appear as plain ones.
        if is_draft(name) {
            if change == Change::MovedAway {
                self.published = Some((cookie, name.starts_with(REPLACING_DRAFT.as_bytes())));
            }
            return;
        }
        if let Some((_, replaces)) = self.published.take_if(|it| it.0 == cookie) {
            if !replaces {
                report(&path, Change::Created);
            }
            return report(&path, Change::Written);
        }
        report(&path, change);
        match change {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            // It may have been filled before it is watched.
            Change::Created => match self.add(events, path, |it| report(it, Change::Created)) {
                Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => {}
                Err(_) => journal.push(Entry::Missed),
            },
            Change::MovedAway => {
                for (descriptor, _) in self.folders.extract_if(|_, it| it.starts_with(&path)) {
                    let _ = inotify::remove_watch(events, descriptor);
                }
            }
            _ => {}
        }
    }

    /// Watches `top`, and if recursive the folders below it, whose entries go to `found`.
    fn add(
        &mut self,
        events: &OwnedFd,
        top: PathBuf,
        found: impl Fn(&Path),
    ) -> rustix::io::Result<()> {
        let mut pending = vec![top.clone()];
        while let Some(folder) = pending.pop() {
            let full = self.root.join(&folder);
            let descriptor = match inotify::add_watch(events, &full, INTERESTS) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if folder != top => continue,
                added => added?,
            };
            let entries = self.recursive.then(|| fs::read_dir(full).ok()).flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let path = folder.join(entry.file_name());
                if !is_draft(entry.file_name().as_bytes()) {
                    found(&path);
                }
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    pending.push(path);
                }
            }
            self.folders.insert(descriptor, folder);
        }
        Ok(())
    }
}
