//! Watching a folder.

use std::path::{Path, PathBuf};

use spacelet_protocol::service::{Action, Call, Change, Entry, Kind};

use super::assembly::Assembly;
use super::command::os;
use super::events::Events;
use super::files::Files;
use super::line::Client;
use crate::sandbox::{Blocking, Mode};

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
        let line = self.call(&folder, Action::Watch { recursive });
        let client = self.client.clone();
        M::drive(async {
            let mut line = line.await?;
            let (id, _) = line.found().await?;
            Ok((Watch { client, id }, Events::new(line, 0, decode).await?))
        })
    }

    /// Finds a watch by its [id](Watch::id).
    pub fn find_watch(&self, id: u64) -> M::Result<'static, Watch<M>> {
        let client = self.client.clone();
        M::drive(async move {
            client.find(Kind::Watch, id).await?;
            Ok(Watch { client, id })
        })
    }
}

impl<M: Mode> Watch<M> {
    /// Its name in this sandbox, which is never reused, and holds in the sandbox's copies too.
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
        M::drive(async move {
            let id = self.id;
            let line = self.client.open(&Call::Peek { id, position }).await?;
            Events::<_, M>::new(line, position, decode)
                .await?
                .backlog()
                .await
        })
    }

    /// Ends it, and with that its events.
    pub fn stop(&self) -> M::Result<'_, ()> {
        self.client.order(Call::Stop(self.id))
    }
}

pub(super) fn decode(entry: Entry, _: &mut Assembly) -> Option<FileEvent> {
    match entry {
        Entry::Changed(path, Change::Created) => Some(FileEvent::Created(os(&path))),
        Entry::Changed(path, Change::Written) => Some(FileEvent::Written(os(&path))),
        Entry::Changed(path, Change::Removed) => Some(FileEvent::Removed(os(&path))),
        Entry::Changed(path, Change::MovedAway) => Some(FileEvent::MovedAway(os(&path))),
        Entry::Changed(path, Change::Attributes) => Some(FileEvent::AttributesChanged(os(&path))),
        Entry::Missed => Some(FileEvent::Missed),
        _ => None,
    }
}
