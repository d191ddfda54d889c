//! Writes what changes in a folder to a journal.

use std::collections::HashMap;
use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use spacelet_protocol::service::{FileChange, JournalEntry, ObjectKind, Request};

use super::call::{EventLoop, unexpected_call};
use super::journal::Journal;
use super::registry::{Message, MessageReceiver, Registry, message_channel};
use crate::connection::ServiceConnection;
use crate::error::{Context, Result};
use crate::files::atomic::{REPLACING_TEMP_PREFIX, is_temp_name};
use crate::files::{os_str, path_bytes};
use crate::poll::{readable, wait_any};
use crate::user::Credentials;

const CHANGES: [(ReadFlags, FileChange); 5] = [
    (
        ReadFlags::CREATE.union(ReadFlags::MOVED_TO),
        FileChange::Created,
    ),
    (ReadFlags::MODIFY, FileChange::Written),
    (ReadFlags::DELETE, FileChange::Removed),
    (ReadFlags::MOVED_FROM, FileChange::MovedAway),
    (ReadFlags::ATTRIB, FileChange::Attributes),
];
const WATCH_FLAGS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::ONLYDIR);

pub fn start<'a>(
    registry: &'a Registry,
    credentials: Credentials,
    root: PathBuf,
    recursive: bool,
    connection: &ServiceConnection,
) -> Result<EventLoop<'a>> {
    registry.check_room(ObjectKind::Watch)?;
    let action = format!("watch {}", root.display());
    let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context(&action)?;
    let mut watch = Watch {
        root,
        recursive,
        folders: HashMap::new(),
        last_upload: None,
    };
    credentials
        .impersonate(|| watch.add(&events, PathBuf::new(), |_| {}))
        .context(&action)?;
    let (sender, receiver) = message_channel()?;
    let record = registry.add(ObjectKind::Watch, 0, sender);
    record.stream_to_host(connection);
    Ok(Box::new(move || {
        credentials.impersonate(|| watch.run(&events, &receiver, &record.journal));
        record.close(None);
        registry.mark_ended(&record);
    }))
}

struct Watch {
    root: PathBuf,
    recursive: bool,
    /// The watched folders, relative to the root, by watch descriptor. Empty once the root has
    /// gone.
    folders: HashMap<i32, PathBuf>,
    /// The last rename of an upload's temporary file: its inotify cookie, and whether it replaces a
    /// file.
    last_upload: Option<(u32, bool)>,
}

impl Watch {
    fn run(&mut self, events: &OwnedFd, receiver: &MessageReceiver, journal: &Journal) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        let mut is_stopped = false;
        while !is_stopped && !self.folders.is_empty() {
            let changes = readable(events).filter(|_| journal.has_room());
            wait_any([readable(&receiver.wakeup), changes], None);
            receiver.handle_all(|message| {
                is_stopped |= matches!(message, Message::Call(Request::Stop(_)));
                if is_stopped {
                    Ok(())
                } else {
                    Err(unexpected_call())
                }
            });
            while (journal.has_room() || !reader.is_buffer_empty())
                && let Ok(event) = reader.next()
            {
                self.handle_event(events, &event, journal);
                // A stream of changes must not keep a `Stop` waiting.
                if reader.is_buffer_empty() {
                    break;
                }
            }
        }
    }

    fn handle_event(&mut self, events: &OwnedFd, event: &inotify::Event<'_>, journal: &Journal) {
        let flags = event.events();
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            journal.push(JournalEntry::Missed);
        } else if flags.contains(ReadFlags::IGNORED) {
            self.folders.remove(&event.wd());
        }
        let (Some(folder), Some(name)) = (self.folders.get(&event.wd()), event.file_name()) else {
            return;
        };
        let Some(&(_, change)) = CHANGES.iter().find(|(mask, _)| flags.intersects(*mask)) else {
            return;
        };
        let name = name.to_bytes();
        let path = folder.join(os_str(name));
        let report =
            |path: &Path, change| journal.push(JournalEntry::Changed(path_bytes(path), change));
        // An upload is reported as a plain write, and its temporary file is hidden.
        if is_temp_name(name) {
            if change == FileChange::MovedAway {
                self.last_upload = Some((
                    event.cookie(),
                    name.starts_with(REPLACING_TEMP_PREFIX.as_bytes()),
                ));
            }
            return;
        }
        if let Some((_, replaces)) = self
            .last_upload
            .take_if(|(renamed, _)| *renamed == event.cookie())
        {
            if !replaces {
                report(&path, FileChange::Created);
            }
            return report(&path, FileChange::Written);
        }
        report(&path, change);
        match change {
            _ if !self.recursive || !flags.contains(ReadFlags::ISDIR) => {}
            // The new folder may have gained entries before it is watched, so those are reported
            // too.
            FileChange::Created => {
                match self.add(events, path, |entry| report(entry, FileChange::Created)) {
                    Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) => {}
                    Err(_) => journal.push(JournalEntry::Missed),
                }
            }
            FileChange::MovedAway => {
                for (descriptor, _) in self
                    .folders
                    .extract_if(|_, folder| folder.starts_with(&path))
                {
                    let _ = inotify::remove_watch(events, descriptor);
                }
            }
            _ => {}
        }
    }

    /// Watches `top`, and if recursive the folders below it, whose entries go to `on_entry`.
    fn add(
        &mut self,
        events: &OwnedFd,
        top: PathBuf,
        on_entry: impl Fn(&Path),
    ) -> rustix::io::Result<()> {
        let mut pending = vec![top.clone()];
        while let Some(folder) = pending.pop() {
            let absolute = self.root.join(&folder);
            let descriptor = match inotify::add_watch(events, &absolute, WATCH_FLAGS) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS) if folder != top => continue,
                added => added?,
            };
            let entries = self
                .recursive
                .then(|| fs::read_dir(absolute).ok())
                .flatten();
            for entry in entries.into_iter().flatten().flatten() {
                let path = folder.join(entry.file_name());
                if !is_temp_name(entry.file_name().as_bytes()) {
                    on_entry(&path);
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
