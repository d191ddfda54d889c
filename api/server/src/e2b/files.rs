//! A guest's files as E2B's clients expect them. Relative paths start at the home of the account
//! that a call names, and that account owns what is created, but it may access any path.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use jiff::Timestamp;
use serde_json::{Value, json};
use spacelet_vmm::{Async, Error, FileInfo, FileKind, FileWriter, Files};

use super::error::{ErrorCode, Result};
use super::guest::{Guest, ROOT};
use super::protocol_v1::{self, CHOWN, MAKE_FOLDERS, run_script};
/// The limit on the file descriptions in one response, whose size the guest decides.
pub const MAX_DESCRIBED_BYTES: usize = 32 << 20;
/// Linux's own limit.
const MAX_LINKS: usize = 40;

/// The guest starts relative paths at the account's home, which is all that `~` means.
pub fn expand_home(path: &str) -> PathBuf {
    match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
        _ => path,
    }
    .into()
}

pub fn is_denied<T>(result: &spacelet_vmm::Result<T>) -> bool {
    matches!(result, Err(Error::Guest { kind, .. }) if *kind == ErrorKind::PermissionDenied)
}

/// A file being written.
pub struct Upload {
    pub writer: FileWriter<Async>,
    /// The file is new and root is creating it, so it must be given to the account afterwards.
    needs_chown: bool,
}

impl Guest {
    /// Runs `work` as the account, and again as root if permission is denied.
    pub async fn with_root_fallback<T, F: Future<Output = spacelet_vmm::Result<T>>>(
        &self,
        path: &Path,
        work: impl Fn(Files<Async>, PathBuf) -> F,
    ) -> Result<T> {
        match work(self.user_files(), path.into()).await {
            denied if is_denied(&denied) => {
                Ok(work(self.root_files(), self.absolute_path(path).await?).await?)
            }
            result => Ok(result?),
        }
    }

    pub async fn stat(&self, path: &Path) -> Result<FileInfo> {
        self.with_root_fallback(path, |files, path| files.stat(path))
            .await
    }

    pub async fn absolute_path(&self, path: &Path) -> Result<PathBuf> {
        if path.is_absolute() {
            Ok(path.into())
        } else {
            Ok(self.user_files().stat("").await?.path.join(path))
        }
    }

    /// Returns false if the folder existed already.
    pub async fn make_folder(&self, path: &Path) -> Result<bool> {
        let made = self.user_files().make_folder(path).await;
        if !is_denied(&made) {
            return Ok(made?);
        }
        let path = self.absolute_path(path).await?;
        match self.root_files().make_folder_for(&path, &self.user).await {
            Err(error) if protocol_v1::is_needed(&error) => {
                let is_new = self.stat(&path).await.is_err();
                run_script(self, MAKE_FOLDERS, &path).await.map(|()| is_new)
            }
            made => Ok(made?),
        }
    }

    pub async fn begin_upload(&self, path: &Path) -> Result<Upload> {
        let (writer, needs_chown) = match self.user_files().create(path).await {
            denied if is_denied(&denied) => {
                let path = self.absolute_path(path).await?;
                self.make_folder(path.parent().unwrap_or(&path)).await?;
                let is_new = self.stat(&path).await.is_err();
                (self.root_files().create(path).await?, is_new)
            }
            writer => (writer?, false),
        };
        Ok(Upload {
            writer,
            needs_chown,
        })
    }

    pub async fn finish_upload(&self, upload: Upload) -> Result<FileInfo> {
        let info = upload.writer.finish().await?;
        if upload.needs_chown {
            match self.root_files().set_owner(&info.path, &self.user).await {
                Err(error) if protocol_v1::is_needed(&error) => {
                    run_script(self, CHOWN, &info.path).await?
                }
                changed => changed?,
            }
        }
        Ok(info)
    }

    /// Describes a file as an `EntryInfo`. A link has the type of its target.
    pub async fn entry(&self, info: &FileInfo) -> Result<Value> {
        let is_link = matches!(info.kind, FileKind::Link(_));
        let mut kind = info.kind.clone();
        let mut path = info.path.clone();
        for _ in 0..MAX_LINKS {
            let FileKind::Link(target) = &kind else { break };
            path.set_file_name("");
            path.push(target);
            match self.stat(&path).await {
                Ok(found) => kind = found.kind,
                Err(error) if error.code == ErrorCode::NotRunning => return Err(error),
                Err(_) => break,
            }
        }
        Ok(json!({
            "name": info.path.file_name().unwrap_or_default().to_string_lossy(),
            "type": match kind {
                FileKind::Folder => "FILE_TYPE_DIRECTORY",
                FileKind::Link(_) => "FILE_TYPE_SYMLINK",
                _ => "FILE_TYPE_FILE",
            },
            "path": info.path.to_string_lossy(),
            "size": info.size.min(i64::MAX as u64).to_string(),
            "mode": info.mode,
            "permissions": permissions(&info.kind, info.mode),
            "owner": info.owner,
            "group": info.group,
            "modifiedTime": timestamp(info.modified),
            "isSymlink": is_link,
            "symlinkTarget": is_link.then(|| normalized(&path).to_string_lossy().into_owned()),
        }))
    }

    pub fn root_files(&self) -> Files<Async> {
        self.files().user(ROOT)
    }

    fn user_files(&self) -> Files<Async> {
        self.files().user(&self.user)
    }
}

/// A mode as `ls -l` shows it, with Go's `L` for a link.
fn permissions(kind: &FileKind, mode: u32) -> String {
    let letter = match kind {
        FileKind::Folder => 'd',
        FileKind::Link(_) => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(right, bit)| if mode >> bit & 1 == 1 { right } else { '-' });
    [letter].into_iter().chain(bits).collect()
}

/// Clamps a time to the years that the protocol can express.
fn timestamp(time: SystemTime) -> Timestamp {
    const YEAR_ONE: Timestamp = Timestamp::constant(-62_135_596_800, 0);
    Timestamp::try_from(time).unwrap_or_default().max(YEAR_ONE)
}

/// Resolves each `..` without following links.
fn normalized(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(normalized.pop()),
            other => normalized.push(other),
        }
    }
    normalized
}
