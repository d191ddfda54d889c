//! A sandbox's files.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use spacelet_error::{Error, Result};
use spacelet_protocol::Bytes;
use spacelet_protocol::service::{Action, Answer, Call};

use super::command::{check_path, os};
use super::file_info::{FileInfo, describe};
use super::line::{Client, Line};
use super::transfer::{FileReader, FileWriter};
use crate::sandbox::program::bytes;
use crate::sandbox::{Blocking, Mode, Sandbox};

const MOST_READ_AT_ONCE: u64 = 256 << 20;
/// A large tree takes long, and the guest says nothing until it is gone.
const REMOVAL_PATIENCE: Duration = Duration::from_secs(600);

/// A sandbox's files, as one of its accounts sees them. A relative path starts at that one's home.
///
/// What the guest refuses is an [`Error::Guest`] with the usual kind, such as `NotFound`.
#[derive(Debug, Clone)]
pub struct Files<M: Mode = Blocking> {
    pub(super) client: Client<M>,
    user: String,
}

impl<M: Mode> Sandbox<M> {
    /// Its files, with the rights of the template's account. Relative paths start at its working folder.
    pub fn files(&self) -> Files<M> {
        Files {
            client: self.client(),
            user: String::new(),
        }
    }
}

impl<M: Mode> Files<M> {
    /// The same files with the rights of another account, such as `root`.
    #[must_use]
    pub fn user(mut self, name: impl Into<String>) -> Self {
        self.user = name.into();
        self
    }

    /// Reads a whole file of up to 256 MiB, within ten minutes.
    pub fn read(&self, path: impl AsRef<Path>) -> M::Result<'static, Vec<u8>> {
        let line = self.call(&path, Action::Read);
        let (path, limit) = (path.as_ref().to_owned(), MOST_READ_AT_ONCE);
        M::drive(async move {
            let mut line = line.await?;
            line.patience.limit_all(Instant::now());
            let mut reader = FileReader::<M>::new(line).await?;
            let mut contents = Vec::new();
            while reader.info().size.max(contents.len() as u64) <= limit {
                match reader.next_chunk().await? {
                    Some(chunk) => contents.extend(chunk),
                    None => return Ok(contents),
                }
            }
            Err(Error::too_many_bytes(path, limit))
        })
    }

    /// Starts to read a plain file of any size.
    pub fn open(&self, path: impl AsRef<Path>) -> M::Result<'static, FileReader<M>> {
        let line = self.call(&path, Action::Read);
        M::drive(async { FileReader::new(line.await?).await })
    }

    /// Starts to read a plain file at `offset`. Nothing comes if the file ends before that.
    pub fn open_at(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
    ) -> M::Result<'static, FileReader<M>> {
        let from_offset = self.call(&path, Action::ReadFrom(offset));
        let from_start = self.call(&path, Action::Read);
        M::drive(async move {
            match FileReader::new(from_offset.await?).await {
                // The guest-init in a save of protocol version 1 can't seek.
                Err(Error::Guest {
                    kind: ErrorKind::Unsupported,
                    ..
                }) => FileReader::new(from_start.await?).await?.skip(offset).await,
                opened => opened,
            }
        })
    }

    /// Writes a whole file, as [`create`](Self::create) does.
    pub fn write<'a>(
        &self,
        path: impl AsRef<Path>,
        contents: impl AsRef<[u8]> + Send + 'a,
    ) -> M::Result<'a, FileInfo> {
        let line = self.call(&path, Action::Write);
        M::drive(async move {
            let mut writer = FileWriter::<M>::new(line.await?).await?;
            writer.send_all(contents.as_ref()).await?;
            writer.publish().await
        })
    }

    /// Starts to write a file, and makes its parent folders. It appears, or replaces the old one
    /// and takes its mode, only once it is [finished](FileWriter::finish). Links are followed.
    pub fn create(&self, path: impl AsRef<Path>) -> M::Result<'static, FileWriter<M>> {
        let line = self.call(&path, Action::Write);
        M::drive(async { FileWriter::new(line.await?).await })
    }

    /// Makes `folder`, and starts to unpack there the tar archive that you append. Each file
    /// appears whole, or stays as it was. What was unpacked before a failure stays.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn unpack(&self, folder: impl AsRef<Path>) -> M::Result<'static, FileWriter<M>> {
        let line = self.call(&folder, Action::Unpack);
        M::drive(async { FileWriter::new(line.await?).await })
    }

    /// Describes what is at `path`, without following a link there.
    pub fn stat(&self, path: impl AsRef<Path>) -> M::Result<'static, FileInfo> {
        let line = self.call(&path, Action::Stat);
        M::drive(async { line.await?.file().await })
    }

    /// Describes each entry of a folder, sorted by name.
    pub fn list(&self, folder: impl AsRef<Path>) -> M::Result<'static, Vec<FileInfo>> {
        let (client, call) = (
            self.client.clone(),
            self.request(folder.as_ref(), Action::List),
        );
        M::drive(async move {
            let mut entries = client.list(&call?, describe).await?;
            entries.sort_unstable_by(|one, other| one.path.cmp(&other.path));
            Ok(entries)
        })
    }

    /// Makes a folder and its parents. Returns false if it was there already.
    pub fn make_folder(&self, path: impl AsRef<Path>) -> M::Result<'static, bool> {
        let line = self.call(&path, Action::MakeFolder);
        M::drive(async { Ok(line.await?.receive().await? != Answer::Done) })
    }

    /// As [`make_folder`](Self::make_folder), but gives each new folder to the account `owner` and
    /// its primary group. An empty name means the template's account.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn make_folder_for(
        &self,
        path: impl AsRef<Path>,
        owner: impl Into<String>,
    ) -> M::Result<'static, bool> {
        let line = self.call(&path, Action::MakeFolderFor(owner.into()));
        M::drive(async { Ok(line.await?.receive().await? != Answer::Done) })
    }

    /// Gives a file or a folder to the account `owner` and its primary group. An empty name means
    /// the template's account. A link is followed.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn set_owner(
        &self,
        path: impl AsRef<Path>,
        owner: impl Into<String>,
    ) -> M::Result<'static, ()> {
        let line = self.call(&path, Action::SetOwner(owner.into()));
        M::drive(async { line.await?.done().await })
    }

    /// Reads the extended attributes whose names start with `prefix`, each as its full name and its
    /// value. A link is followed.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn xattrs(
        &self,
        path: impl AsRef<Path>,
        prefix: impl AsRef<OsStr>,
    ) -> M::Result<'static, Vec<(OsString, Vec<u8>)>> {
        let prefix = bytes(prefix);
        let line = self.call(&path, Action::GetXattrs { prefix });
        M::drive(async {
            let mut line = line.await?;
            let Answer::Xattrs(xattrs) = line.receive().await? else {
                return Err(line.out_of_turn());
            };
            Ok(xattrs
                .into_iter()
                .map(|(name, value)| (os(&name), value.into_vec()))
                .collect())
        })
    }

    /// Sets extended attributes, each a full name and a value, in order and up to the first failure.
    /// The file keeps its other attributes. A link is followed.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn set_xattrs(
        &self,
        path: impl AsRef<Path>,
        xattrs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<[u8]>)>,
    ) -> M::Result<'static, ()> {
        let xattrs = xattrs
            .into_iter()
            .map(|(name, value)| (bytes(name), Bytes::from(value.as_ref())))
            .collect();
        let line = self.call(&path, Action::SetXattrs(xattrs));
        M::drive(async { line.await?.done().await })
    }

    /// Moves a file or a folder within its file system, and makes the new parent folders. A file
    /// at `to` is replaced.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> M::Result<'static, ()> {
        let rename = |to| self.call(&from, Action::Rename(to));
        let line = named(from.as_ref()).and(named(to.as_ref())).map(rename);
        M::drive(async { line?.await?.done().await })
    }

    /// Removes a file, a link, or a folder with all that it holds.
    pub fn remove(&self, path: impl AsRef<Path>) -> M::Result<'static, ()> {
        let line = named(path.as_ref()).map(|_| self.call(&path, Action::Remove));
        M::drive(async {
            let mut line = line?.await?;
            line.patience.each = Some(REMOVAL_PATIENCE);
            line.done().await
        })
    }

    pub(super) fn call(
        &self,
        path: &dyn AsRef<Path>,
        action: Action,
    ) -> impl Future<Output = Result<Line>> + use<M> {
        let (client, call) = (self.client.clone(), self.request(path.as_ref(), action));
        async move { client.open(&call?).await }
    }

    fn request(&self, path: &Path, action: Action) -> Result<Call> {
        let (user, path) = (self.user.clone(), bytes(path));
        check_path(&path).map(|()| Call::File { user, path, action })
    }
}

/// Keeps an empty string from standing for the whole home.
fn named(path: &Path) -> Result<Bytes> {
    if path.file_name().is_none() {
        let what = format!("the path {path:?}");
        return Err(Error::invalid(what, "must end in a name"));
    }
    let path = bytes(path);
    check_path(&path).map(|()| path)
}
