//! A guest's files as E2B's clients expect them: the account that a call names has its home and
//! owns what is made, but may touch any path.

use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use serde_json::{Value, json};
use spacelet_vmm::{Async, Command, Error, FileInfo, FileKind, FileWriter, Files, Status};

use super::guest::Guest;
use super::refusal::{Code, Refusal, Result};

pub const ROOT: &str = "root";
const PATIENCE: Duration = Duration::from_secs(60);
/// Of one reply's descriptions, whose size the guest decides.
pub const MOST_DESCRIBED_BYTES: usize = 32 << 20;
/// Linux's own limit.
const MOST_LINKS: usize = 40;
/// Makes the folder `$2` and its missing parents, each for the owner `$1`.
const MAKE_FOLDERS: &str = r#"make() {
  [ -d "$1" ] || { make "$(dirname -- "$1")" && mkdir -- "$1" && chown -- "$owner" "$1"; }
}
owner=$1; make "$2""#;
const GIVE_AWAY: &str = r#"chown -- "$1" "$2""#;

/// The guest starts relative paths at the account's home, which is all that `~` means.
pub fn from_home(path: &str) -> PathBuf {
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
    /// It is new, and only root may make it.
    is_roots: bool,
}

impl Guest {
    /// Does `work` with the account's rights, and if those don't suffice with root's.
    pub async fn on_file<T, F: Future<Output = spacelet_vmm::Result<T>>>(
        &self,
        path: &Path,
        work: impl Fn(Files<Async>, PathBuf) -> F,
    ) -> Result<T> {
        let result = work(self.own_files(), path.into()).await;
        match is_denied(&result) {
            true => Ok(work(self.files().user(ROOT), self.in_full(path).await?).await?),
            false => Ok(result?),
        }
    }

    pub async fn stat(&self, path: &Path) -> Result<FileInfo> {
        self.on_file(path, |files, path| files.stat(path)).await
    }

    pub async fn in_full(&self, path: &Path) -> Result<PathBuf> {
        match path.is_absolute() {
            true => Ok(path.into()),
            false => Ok(self.own_files().stat("").await?.path.join(path)),
        }
    }

    /// Returns false if it was there already.
    pub async fn make_folder(&self, path: &Path) -> Result<bool> {
        let made = self.own_files().make_folder(path).await;
        if !is_denied(&made) {
            return Ok(made?);
        }
        let is_new = self.stat(path).await.is_err();
        self.run_script(MAKE_FOLDERS, path).await.map(|()| is_new)
    }

    pub async fn begin_upload(&self, path: &Path) -> Result<Upload> {
        let (writer, is_roots) = match self.own_files().create(path).await {
            denied if is_denied(&denied) => {
                let path = self.in_full(path).await?;
                self.make_folder(path.parent().unwrap_or(&path)).await?;
                let is_new = self.stat(&path).await.is_err();
                (self.files().user(ROOT).create(path).await?, is_new)
            }
            writer => (writer?, false),
        };
        Ok(Upload { writer, is_roots })
    }

    pub async fn finish_upload(&self, upload: Upload) -> Result<FileInfo> {
        let info = upload.writer.finish().await?;
        if upload.is_roots {
            self.run_script(GIVE_AWAY, &info.path).await?;
        }
        Ok(info)
    }

    /// Describes a file as an `EntryInfo`. A link has the type of what it leads to.
    pub async fn entry(&self, info: &FileInfo) -> Result<Value> {
        let is_link = matches!(info.kind, FileKind::Link(_));
        let (mut kind, mut path) = (info.kind.clone(), info.path.clone());
        for _ in 0..MOST_LINKS {
            let FileKind::Link(target) = &kind else { break };
            path.set_file_name("");
            path.push(target);
            match self.stat(&path).await {
                Ok(found) => kind = found.kind,
                Err(refusal) if refusal.code == Code::Gone => return Err(refusal),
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
            "symlinkTarget": is_link.then(|| tidy(&path).to_string_lossy().into_owned()),
        }))
    }

    fn own_files(&self) -> Files<Async> {
        self.files().user(&self.user)
    }

    async fn run_script(&self, script: &str, path: &Path) -> Result<()> {
        let owner = match self.user.is_empty() {
            true => self.as_usual("echo \"$(id -u):$(id -g)\"").await?,
            false => format!("{}:", self.user),
        };
        let command = Command::shell(script).args(["bash", owner.trim()]);
        let command = command.args([self.in_full(path).await?]);
        (self.as_root(command, &format!("make {path:?}")).await).map(drop)
    }

    /// What `script` prints when the template's account runs it.
    async fn as_usual(&self, script: &str) -> Result<String> {
        let output = self
            .execute(&Command::shell(script).timeout(PATIENCE))
            .await?;
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    /// Returns what it printed. `action` completes "cannot ...".
    pub async fn as_root(&self, command: Command, action: &str) -> Result<Vec<u8>> {
        let command = command.user(ROOT).timeout(PATIENCE);
        let output = self.execute(&command).await?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint = complaint.lines().last().unwrap_or("its process was ended");
        let complaint = complaint.replace(char::is_control, " ");
        match output.status {
            Status::Exited(0) => Ok(output.stdout),
            _ => Err(Refusal::invalid(format!(
                "cannot {action}: {complaint:.200}"
            ))),
        }
    }
}

fn permissions(kind: &FileKind, mode: u32) -> String {
    let letter = match kind {
        FileKind::Folder => 'd',
        FileKind::Link(_) => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let bits = bits.map(|(right, bit)| if mode >> bit & 1 == 1 { right } else { '-' });
    [letter].into_iter().chain(bits).collect()
}

/// Within the years that the protocol has.
fn timestamp(time: SystemTime) -> Timestamp {
    const YEAR_ONE: Timestamp = Timestamp::constant(-62_135_596_800, 0);
    Timestamp::try_from(time).unwrap_or_default().max(YEAR_ONE)
}

fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(tidy.pop()),
            other => tidy.push(other),
        }
    }
    tidy
}
