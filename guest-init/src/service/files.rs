//! Reads, writes, lists, moves and removes files. The caller takes on the account's rights first.

use std::fs::{self, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use spacelet_protocol::service::{Action, Answer, Call, Stat};
use spacelet_protocol::{Bytes, CHUNK};

use super::line::Line;
use super::misplaced;
use super::unpack::unpack;
use crate::account::Account;
use crate::error::{Context, Error, Result};
use crate::files::{Draft, is_draft};
use crate::freezer::Freezer;
use crate::user::{read_table, rows};

/// Sends all answers but the last, which it returns.
pub fn act(
    account: &Account,
    path: &Path,
    action: Action,
    line: &mut Line,
    freezer: &Freezer,
) -> Result<Answer> {
    let doing = |verb: &str| format!("{verb} {}", path.display());
    match action {
        Action::Stat => Names::load().describe(path).context(doing("find")),
        Action::List => list(path, line, &doing("list")),
        Action::Read => read(path, 0, line, &doing("read")),
        Action::ReadFrom(offset) => read(path, offset, line, &doing("read")),
        Action::Unpack => {
            unpack(path, line, freezer)?;
            Names::load().describe(path).context(doing("find"))
        }
        Action::Write => write(path, line, freezer, &doing("write")),
        Action::MakeFolder if path.is_dir() => Ok(Answer::Done),
        Action::MakeFolder => freezer
            .outside(|| fs::create_dir_all(path))
            .and_then(|()| Names::load().describe(path))
            .context(doing("make")),
        Action::Rename(to) => {
            let to = account.resolve(&to)?;
            freezer.outside(|| rename(path, &to)).context(format_args!(
                "{} to {}",
                doing("move"),
                to.display()
            ))
        }
        Action::Remove => freezer.outside(|| remove(path)).context(doing("remove")),
        Action::Watch { .. } => Err(misplaced()),
    }
}

fn list(folder: &Path, line: &Line, action: &str) -> Result<Answer> {
    let names = Names::load();
    for entry in fs::read_dir(folder).context(action)? {
        let entry = entry.context(action)?;
        match names.describe(&entry.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ if is_draft(entry.file_name().as_bytes()) => {}
            described => line.send(&described.context(action)?)?,
        }
    }
    Ok(Answer::Done)
}

fn read(path: &Path, offset: u64, line: &Line, action: &str) -> Result<Answer> {
    // Opening a pipe would wait for its writer.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path);
    let mut file = file.context(action)?;
    let metadata = file.metadata().context(action)?;
    check_plain(&metadata, action)?;
    // Some of the kernel's own files can't seek at all.
    if offset > 0 {
        file.seek(SeekFrom::Start(offset)).context(action)?;
    }
    line.send(&Names::load().stat(path, &metadata))?;
    loop {
        let mut chunk = vec![0; CHUNK];
        match file.read(&mut chunk).context(action)? {
            0 => return Ok(Answer::Done),
            count => chunk.truncate(count),
        }
        line.send(&Answer::Data(chunk.into()))?;
    }
}

/// Like a plain write it follows links, and an existing file keeps its mode and must allow it.
fn write(path: &Path, line: &mut Line, freezer: &Freezer, action: &str) -> Result<Answer> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = fs::metadata(&target).ok();
    if let Some(old) = &old {
        check_plain(old, action)?;
        accessat(CWD, &target, Access::WRITE_OK, AtFlags::EACCESS).context(action)?;
    }
    let mut draft = freezer
        .outside(|| Draft::beside(&target, old.is_some()))
        .context(action)?;
    line.send(&Answer::Done)?;
    loop {
        match line.receive()? {
            Call::Data(bytes) => {
                draft = freezer.outside(|| draft.append(&bytes)).context(action)?
            }
            Call::DataEnd => break,
            _ => return Err(misplaced()),
        }
    }
    old.as_ref().inspect(|old| draft.try_to_keep_owner(old));
    let mode = old.map_or(0o644, |old| old.mode());
    let metadata = freezer
        .outside(|| draft.publish(&target, mode, None))
        .context(action)?;
    Ok(Names::load().stat(path, &metadata))
}

fn check_plain(metadata: &Metadata, action: &str) -> Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(Error::new(action, Errno::ISDIR)),
        _ => Err(Error::new(action, Errno::INVAL).because("it is not a plain file")),
    }
}

fn rename(from: &Path, to: &Path) -> io::Result<Answer> {
    fs::symlink_metadata(from)?;
    to.parent().map(fs::create_dir_all).transpose()?;
    fs::rename(from, to).map(|()| Answer::Done)
}

fn remove(path: &Path) -> io::Result<Answer> {
    match fs::symlink_metadata(path)?.is_dir() {
        true => fs::remove_dir_all(path)?,
        false => fs::remove_file(path)?,
    }
    Ok(Answer::Done)
}

/// The tables of users and of groups.
struct Names([String; 2]);

impl Names {
    fn load() -> Self {
        Self(["/etc/passwd", "/etc/group"].map(read_table))
    }

    fn describe(&self, path: &Path) -> io::Result<Answer> {
        Ok(self.stat(path, &fs::symlink_metadata(path)?))
    }

    fn stat(&self, path: &Path, metadata: &Metadata) -> Answer {
        let name = |table: &str, id: u32| {
            let id = id.to_string();
            let row = rows(table).find(|row| row.get(2) == Some(&id.as_str()));
            row.map_or(id, |row| row[0].into())
        };
        let bytes = |path: &Path| Bytes::from(path.as_os_str().as_bytes());
        let link = metadata.is_symlink().then(|| fs::read_link(path).ok());
        Answer::File(Stat {
            path: bytes(path),
            mode: metadata.mode(),
            size: metadata.size(),
            owner: name(&self.0[0], metadata.uid()),
            group: name(&self.0[1], metadata.gid()),
            modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
            link: link.flatten().as_deref().map(bytes),
        })
    }
}
