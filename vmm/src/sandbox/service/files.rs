//! A sandbox's files.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::{Duration, Instant};

use spacelet_error::{Error, Result};
use spacelet_protocol::Bytes;
use spacelet_protocol::service::{FileAction, Request, Response};

use super::client::{Client, receive_done, receive_list};
use super::command::{checked_path, from_bytes};
use super::file_info::FileInfo;
use super::file_io::{FileReader, FileWriter};
use super::version1;
use crate::sandbox::call::ServiceCall;
use crate::sandbox::handle::Sandbox;
use crate::sandbox::mode::{Blocking, Mode};
use crate::sandbox::program::to_bytes;

const MAX_READ_BYTES: u64 = 256 << 20;
/// A large tree takes long, and the guest says nothing until it is gone.
const REMOVE_TIMEOUT: Duration = Duration::from_secs(600);

/// A sandbox's files, as one of its accounts sees them. A relative path starts at that account's
/// home.
///
/// What the guest refuses is an [`Error::Guest`] with the usual kind, such as `NotFound`.
#[derive(Debug, Clone)]
pub struct Files<M: Mode = Blocking> {
    pub(super) client: Client<M>,
    user: String,
}

impl<M: Mode> Sandbox<M> {
    /// Its files, with the rights of the template's account. Relative paths start at its working
    /// folder.
    pub fn files(&self) -> Files<M> {
        Files {
            client: self.client(),
            user: String::new(),
        }
    }

    /// Describes what [`download_changes`](Self::download_changes) would find, but for folders. The
    /// paths are relative to the working folder.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn changed_files(&self) -> M::Result<'static, Vec<FileInfo>> {
        self.client().call(Ok(Request::ListChanges), |call| {
            receive_list(call, FileInfo::from_response)
        })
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
        let owned_path = path.as_ref().to_owned();
        self.call(path, FileAction::Read, |mut call| async move {
            call.timeouts.limit_total(Instant::now());
            let mut reader = FileReader::<M>::new(call).await?;
            let mut contents = Vec::new();
            while reader.info().size.max(contents.len() as u64) <= MAX_READ_BYTES {
                match reader.next_chunk().await? {
                    Some(chunk) => contents.extend(chunk),
                    None => return Ok(contents),
                }
            }
            Err(Error::too_many_bytes(owned_path, MAX_READ_BYTES))
        })
    }

    /// Starts to read a plain file of any size.
    pub fn open(&self, path: impl AsRef<Path>) -> M::Result<'static, FileReader<M>> {
        self.call(path, FileAction::Read, FileReader::new)
    }

    /// Starts to read a plain file at `offset`. Nothing comes if the file ends before that.
    pub fn open_at(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
    ) -> M::Result<'static, FileReader<M>> {
        let from_start = self
            .client
            .open(self.request(path.as_ref(), FileAction::Read));
        self.call(path, FileAction::ReadFrom(offset), move |call| async move {
            version1::or_skip_to(FileReader::new(call).await, from_start, offset).await
        })
    }

    /// Writes a whole file, as [`create`](Self::create) does.
    pub fn write<'a>(
        &self,
        path: impl AsRef<Path>,
        contents: impl AsRef<[u8]> + Send + 'a,
    ) -> M::Result<'a, FileInfo> {
        self.call(path, FileAction::Write, |call| async move {
            let mut writer = FileWriter::<M>::new(call).await?;
            writer.send_all(contents.as_ref()).await?;
            writer.commit().await
        })
    }

    /// Starts to write a file, and makes its parent folders. It appears, or replaces the old one
    /// and takes its mode, only once it is [finished](FileWriter::finish). Links are followed.
    pub fn create(&self, path: impl AsRef<Path>) -> M::Result<'static, FileWriter<M>> {
        self.call(path, FileAction::Write, FileWriter::new)
    }

    /// Makes `folder`, and starts to unpack there the tar archive that you append. Each file
    /// appears whole, or stays as it was. What was unpacked before a failure stays.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn unpack(&self, folder: impl AsRef<Path>) -> M::Result<'static, FileWriter<M>> {
        self.call(folder, FileAction::Unpack, FileWriter::new)
    }

    /// Describes what is at `path`, without following a link there.
    pub fn stat(&self, path: impl AsRef<Path>) -> M::Result<'static, FileInfo> {
        self.call(path, FileAction::Stat, |call| async move {
            call.receive_as(FileInfo::from_response).await
        })
    }

    /// Describes each entry of a folder, sorted by name.
    pub fn list(&self, folder: impl AsRef<Path>) -> M::Result<'static, Vec<FileInfo>> {
        self.call(folder, FileAction::List, |call| async {
            let mut entries = receive_list(call, FileInfo::from_response).await?;
            entries.sort_unstable_by(|one, other| one.path.cmp(&other.path));
            Ok(entries)
        })
    }

    /// Makes a folder and its parents. Returns false if it was there already.
    pub fn make_folder(&self, path: impl AsRef<Path>) -> M::Result<'static, bool> {
        self.call(path, FileAction::MakeFolder, receive_is_new)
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
        self.call(
            path,
            FileAction::MakeFolderFor(owner.into()),
            receive_is_new,
        )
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
        self.call(path, FileAction::SetOwner(owner.into()), receive_done)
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
        let prefix = to_bytes(prefix);
        self.call(path, FileAction::GetXattrs { prefix }, |call| async move {
            call.receive_as(xattrs_from_response).await
        })
    }

    /// Sets extended attributes, each a full name and a value, in order and up to the first
    /// failure. The file keeps its other attributes. A link is followed.
    ///
    /// A sandbox that an older release started refuses this as `Unsupported`.
    pub fn set_xattrs(
        &self,
        path: impl AsRef<Path>,
        xattrs: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<[u8]>)>,
    ) -> M::Result<'static, ()> {
        let xattrs = xattrs
            .into_iter()
            .map(|(name, value)| (to_bytes(name), Bytes::from(value.as_ref())))
            .collect();
        self.call(path, FileAction::SetXattrs(xattrs), receive_done)
    }

    /// Moves a file or a folder within its file system, and makes the new parent folders. A file
    /// at `to` is replaced.
    pub fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> M::Result<'static, ()> {
        let request = named_path(from.as_ref())
            .and(named_path(to.as_ref()))
            .and_then(|to| self.request(from.as_ref(), FileAction::Rename(to)));
        self.client.call(request, receive_done)
    }

    /// Removes a file, a link, or a folder with all that it holds.
    pub fn remove(&self, path: impl AsRef<Path>) -> M::Result<'static, ()> {
        let request =
            named_path(path.as_ref()).and_then(|_| self.request(path.as_ref(), FileAction::Remove));
        self.client.call(request, |mut call| async move {
            call.timeouts.per_message = Some(REMOVE_TIMEOUT);
            call.receive_done().await
        })
    }

    /// Asks for `action` on `path`, and has `finish` read the responses.
    pub(super) fn call<'a, T: 'a, F: Future<Output = Result<T>> + Send + 'a>(
        &self,
        path: impl AsRef<Path>,
        action: FileAction,
        finish: impl FnOnce(ServiceCall) -> F + Send + 'a,
    ) -> M::Result<'a, T> {
        self.client
            .call(self.request(path.as_ref(), action), finish)
    }

    fn request(&self, path: &Path, action: FileAction) -> Result<Request> {
        Ok(Request::File {
            user: self.user.clone(),
            path: checked_path(path)?,
            action,
        })
    }
}

/// The guest describes a folder that it has made, and sends `Done` for a folder that existed.
async fn receive_is_new(call: ServiceCall) -> Result<bool> {
    Ok(call.receive().await? != Response::Done)
}

fn xattrs_from_response(response: Response) -> Option<Vec<(OsString, Vec<u8>)>> {
    let Response::Xattrs(xattrs) = response else {
        return None;
    };
    Some(
        xattrs
            .into_iter()
            .map(|(name, value)| (from_bytes(&name), value.into_vec()))
            .collect(),
    )
}

/// Refuses a path with no final name, so that an empty string can't mean the whole home folder.
fn named_path(path: &Path) -> Result<Bytes> {
    if path.file_name().is_none() {
        let what = format!("the path {path:?}");
        return Err(Error::invalid(what, "must end in a name"));
    }
    checked_path(path)
}
