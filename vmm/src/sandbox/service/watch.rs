//! Watching a folder.

use std::path::{Path, PathBuf};

use spacelet_protocol::service::{FileAction, FileChange, JournalEntry, ObjectKind, Request};

use super::bundle::BundleReader;
use super::client::{Client, receive_handle};
use super::command::from_bytes;
use super::events::Events;
use super::files::Files;
use crate::sandbox::mode::{Blocking, Mode};

/// A handle on a watch, which goes on until it is [stopped](Self::stop) or its folder is removed.
#[derive(Debug, Clone)]
pub struct Watch<M: Mode = Blocking> {
    client: Client<M>,
    id: u64,
}

/// A change at a path, which is relative to the watched folder.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileEvent {
    /// It was made, or moved here. In a folder that is itself new, this can come twice.
    Created(PathBuf),
    /// Its contents changed.
    Written(PathBuf),
    /// It was removed.
    Removed(PathBuf),
    /// It was moved elsewhere.
    MovedAway(PathBuf),
    /// Its mode, owner or times changed.
    AttributesChanged(PathBuf),
    /// Events are missing here, since there were too many.
    Missed,
}

impl<M: Mode> Files<M> {
    /// Watches the entries of `folder`, and if `recursive` those of all the folders below it.
    pub fn watch(
        &self,
        folder: impl AsRef<Path>,
        recursive: bool,
    ) -> M::Result<'static, (Watch<M>, Events<FileEvent, M>)> {
        self.call(folder, FileAction::Watch { recursive }, |call| async {
            let watch = receive_handle(&call, |client, id, _| Watch { client, id }).await?;
            Ok((watch, Events::new(call, 0, decode, None).await?))
        })
    }

    /// Finds a watch by its [id](Watch::id).
    pub fn find_watch(&self, id: u64) -> M::Result<'static, Watch<M>> {
        self.client.call_for_handle(
            Ok(Request::Find(ObjectKind::Watch, id)),
            move |client, _, _| Watch { client, id },
        )
    }
}

impl<M: Mode> Watch<M> {
    /// Its id in this sandbox, which is not reused until a rewind, and is valid in the sandbox's copies too.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Follows it from a [position](Events::position), or with 0 from its start.
    pub fn events(&self, position: u64) -> M::Result<'_, Events<FileEvent, M>> {
        Events::follow(&self.client, self.id, position, decode)
    }

    /// The events after a position that have come so far, without waiting for more, and the
    /// position after them.
    pub fn poll(&self, position: u64) -> M::Result<'_, (Vec<FileEvent>, u64)> {
        self.client.call(
            Ok(Request::Peek {
                id: self.id,
                position,
            }),
            move |call| async move {
                // The guest must send these without waiting, so their end is due at once.
                let events = Events::<_, M>::new(call, position, decode, Some(0)).await?;
                events.collect_available().await
            },
        )
    }

    /// Ends it, and with that its events.
    pub fn stop(&self) -> M::Result<'_, ()> {
        self.client.perform(Request::Stop(self.id))
    }
}

pub(super) fn decode(entry: JournalEntry, _: &mut BundleReader) -> Option<FileEvent> {
    match entry {
        JournalEntry::Changed(path, FileChange::Created) => {
            Some(FileEvent::Created(from_bytes(&path)))
        }
        JournalEntry::Changed(path, FileChange::Written) => {
            Some(FileEvent::Written(from_bytes(&path)))
        }
        JournalEntry::Changed(path, FileChange::Removed) => {
            Some(FileEvent::Removed(from_bytes(&path)))
        }
        JournalEntry::Changed(path, FileChange::MovedAway) => {
            Some(FileEvent::MovedAway(from_bytes(&path)))
        }
        JournalEntry::Changed(path, FileChange::Attributes) => {
            Some(FileEvent::AttributesChanged(from_bytes(&path)))
        }
        JournalEntry::Missed => Some(FileEvent::Missed),
        _ => None,
    }
}
