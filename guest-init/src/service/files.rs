//! The actions on a file or a folder. The caller has switched to the account's rights.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, OFlags, XattrFlags, accessat, setxattr};
use rustix::io::Errno;
use spacelet_protocol::service::{FileAction, Response, Stat};
use spacelet_protocol::{Bytes, MAX_CHUNK};

use super::call::{receive_chunk, unexpected_call};
use super::unpack::unpack;
use crate::cgroup::freezer::Freezer;
use crate::changes::Baseline;
use crate::connection::ServiceConnection;
use crate::error::{Context, Error, Result};
use crate::files::atomic::{AtomicFile, is_temp_name};
use crate::files::{make_folder, make_parents, os_str, path_bytes, xattr};
use crate::user::account::Account;
use crate::user::database::{read_table, rows};
use crate::user::{Credentials, profile};

/// Sends all answers but the last, which it returns.
pub fn perform(
    account: &Account,
    path: &Path,
    action: FileAction,
    connection: &mut ServiceConnection,
    freezer: &Freezer,
) -> Result<Response> {
    let action_on_path = |verb: &str| format!("{verb} {}", path.display());
    let stat = |verb| OwnerNames::load().stat(path).context(action_on_path(verb));
    match action {
        FileAction::Stat => stat("find"),
        FileAction::List => list(path, connection, &action_on_path("list")),
        FileAction::Read => read(path, 0, connection, &action_on_path("read")),
        FileAction::ReadFrom(offset) => read(path, offset, connection, &action_on_path("read")),
        FileAction::Unpack => {
            unpack(path, connection, freezer)?;
            stat("find")
        }
        FileAction::Write => write(path, connection, freezer, &action_on_path("write")),
        FileAction::MakeFolder | FileAction::MakeFolderFor(_) if path.is_dir() => {
            Ok(Response::Done)
        }
        FileAction::MakeFolder => freezer
            .when_thawed(|| make_folder(path))
            .and_then(|()| stat("make")),
        FileAction::MakeFolderFor(owner) => {
            let owner = profile::current().find_account(&owner)?.credentials;
            freezer
                .when_thawed(|| make_folder_for(path, owner))
                .context(action_on_path("make"))?;
            stat("make")
        }
        FileAction::SetOwner(owner) => {
            let owner = profile::current().find_account(&owner)?.credentials;
            freezer
                .when_thawed(|| owner.take_ownership(path))
                .context(action_on_path("set the owner of"))?;
            Ok(Response::Done)
        }
        FileAction::GetXattrs { prefix } => {
            get_xattrs(path, &prefix).context(action_on_path("read the extended attributes of"))
        }
        FileAction::SetXattrs(xattrs) => freezer
            .when_thawed(|| set_xattrs(path, &xattrs))
            .context(action_on_path("set the extended attributes of")),
        FileAction::Rename(to) => {
            let to = account.resolve(&to)?;
            freezer
                .when_thawed(|| rename(path, &to))
                .context(format_args!(
                    "{} to {}",
                    action_on_path("move"),
                    to.display()
                ))
        }
        FileAction::Remove => freezer
            .when_thawed(|| remove(path))
            .context(action_on_path("remove")),
        FileAction::Watch { .. } => Err(unexpected_call()),
    }
}

fn list(folder: &Path, connection: &mut ServiceConnection, action: &str) -> Result<Response> {
    let names = OwnerNames::load();
    for entry in fs::read_dir(folder).context(action)? {
        let entry = entry.context(action)?;
        match names.stat(&entry.path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ if is_temp_name(entry.file_name().as_bytes()) => {}
            stat => connection.send(&stat.context(action)?)?,
        }
    }
    Ok(Response::Done)
}

pub fn list_changes(baseline: &Baseline, connection: &mut ServiceConnection) -> Result<Response> {
    let names = OwnerNames::load();
    baseline
        .visit_changes(&mut |entry| {
            if entry.is_folder() {
                return Ok(());
            }
            let metadata = match entry.open(OFlags::PATH) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                opened => File::from(opened?).metadata()?,
            };
            let answer = names.to_answer(Path::new(os_str(entry.path)), &metadata);
            connection.send(&answer).map_err(io::Error::other)
        })
        .context("list the changes in the working folder")?;
    Ok(Response::Done)
}

fn read(
    path: &Path,
    offset: u64,
    connection: &mut ServiceConnection,
    action: &str,
) -> Result<Response> {
    // Opening a pipe would wait for its writer.
    let mut file = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)
        .context(action)?;
    let metadata = file.metadata().context(action)?;
    check_regular_file(&metadata, action)?;
    // Some of the kernel's own files can't seek at all.
    if offset > 0 {
        file.seek(SeekFrom::Start(offset)).context(action)?;
    }
    connection.send(&OwnerNames::load().to_answer(path, &metadata))?;
    loop {
        let mut chunk = vec![0; MAX_CHUNK];
        match file.read(&mut chunk).context(action)? {
            0 => return Ok(Response::Done),
            count => chunk.truncate(count),
        }
        connection.send(&Response::Data(chunk.into()))?;
    }
}

/// As with `open`, links are followed, and an existing file must be writable and keeps its mode.
fn write(
    path: &Path,
    connection: &mut ServiceConnection,
    freezer: &Freezer,
    action: &str,
) -> Result<Response> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = fs::metadata(&target).ok();
    if let Some(old) = &old {
        check_regular_file(old, action)?;
        accessat(CWD, &target, Access::WRITE_OK, AtFlags::EACCESS).context(action)?;
    }
    let mut file = freezer
        .when_thawed(|| AtomicFile::create(&target, old.is_some()))
        .context(action)?;
    connection.send(&Response::Done)?;
    while let Some(bytes) = receive_chunk(connection)? {
        file = freezer
            .when_thawed(|| file.append(&bytes))
            .context(action)?;
    }
    if let Some(old) = &old {
        file.try_to_keep_owner(old);
    }
    let mode = old.map_or(0o644, |old| old.mode());
    let metadata = freezer
        .when_thawed(|| file.commit(mode, None))
        .context(action)?;
    Ok(OwnerNames::load().to_answer(path, &metadata))
}

fn check_regular_file(metadata: &Metadata, action: &str) -> Result<()> {
    match metadata.file_type() {
        kind if kind.is_file() => Ok(()),
        kind if kind.is_dir() => Err(Error::new(action, Errno::ISDIR)),
        _ => Err(Error::new(action, Errno::INVAL).because("it is not a plain file")),
    }
}

fn rename(from: &Path, to: &Path) -> io::Result<Response> {
    fs::symlink_metadata(from)?;
    make_parents(to)?;
    fs::rename(from, to).map(|()| Response::Done)
}

fn remove(path: &Path) -> io::Result<Response> {
    if fs::symlink_metadata(path)?.is_dir() {
        fs::remove_dir_all(path)?;
    } else {
        fs::remove_file(path)?;
    }
    Ok(Response::Done)
}

/// Makes `path` and its missing parents, and gives each new folder to `owner`.
fn make_folder_for(path: &Path, owner: Credentials) -> io::Result<()> {
    let missing: Vec<_> = path
        .ancestors()
        .take_while(|folder| !folder.is_dir())
        .collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            // Another call has just made it.
            Err(_) if folder.is_dir() => {}
            created => created.and_then(|()| owner.take_ownership(folder))?,
        }
    }
    Ok(())
}

fn get_xattrs(path: &Path, prefix: &[u8]) -> io::Result<Response> {
    xattr::read(&fs::canonicalize(path)?, |name| name.starts_with(prefix)).map(Response::Xattrs)
}

fn set_xattrs(path: &Path, xattrs: &[(Bytes, Bytes)]) -> io::Result<Response> {
    for (name, value) in xattrs {
        setxattr(path, &name[..], value, XattrFlags::empty())?;
    }
    Ok(Response::Done)
}

/// The tables in which the names of a file's owner and group are looked up.
struct OwnerNames {
    passwd: String,
    group: String,
}

impl OwnerNames {
    fn load() -> Self {
        Self {
            passwd: read_table("/etc/passwd"),
            group: read_table("/etc/group"),
        }
    }

    /// A link is not followed.
    fn stat(&self, path: &Path) -> io::Result<Response> {
        Ok(self.to_answer(path, &fs::symlink_metadata(path)?))
    }

    fn to_answer(&self, path: &Path, metadata: &Metadata) -> Response {
        let name = |table: &str, id: u32| {
            let id = id.to_string();
            rows(table)
                .find(|row| row.get(2) == Some(&id.as_str()))
                .map_or(id, |row| row[0].into())
        };
        let link = if metadata.is_symlink() {
            fs::read_link(profile::current().account.folder.join(path)).ok()
        } else {
            None
        };
        Response::File(Stat {
            path: path_bytes(path),
            mode: metadata.mode(),
            size: metadata.size(),
            owner: name(&self.passwd, metadata.uid()),
            group: name(&self.group, metadata.gid()),
            modified: (metadata.mtime(), metadata.mtime_nsec() as u32),
            link: link.as_deref().map(path_bytes),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn missing_parents_are_made_but_a_file_in_the_way_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let owner = Credentials {
            uid: rustix::process::geteuid(),
            gid: rustix::process::getegid(),
        };
        make_folder_for(&root.path().join("a/b/c"), owner).unwrap();
        assert!(root.path().join("a/b/c").is_dir());

        fs::write(root.path().join("file"), "").unwrap();
        let error = make_folder_for(&root.path().join("file/d"), owner).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AlreadyExists);
    }

    #[test]
    fn extended_attributes_follow_links_and_are_filtered_by_prefix() {
        let root = tempfile::tempdir().unwrap();
        let link = root.path().join("link");
        symlink("file", &link).unwrap();
        assert_eq!(
            get_xattrs(&link, b"").unwrap_err().kind(),
            ErrorKind::NotFound
        );

        fs::write(root.path().join("file"), "").unwrap();
        let wanted = (Bytes::from("user.app.colour"), Bytes::from("red"));
        let other = (Bytes::from("user.other"), Bytes::from(""));
        set_xattrs(&link, &[wanted.clone(), other]).unwrap();
        assert_eq!(
            get_xattrs(&link, b"user.app.").unwrap(),
            Response::Xattrs(vec![wanted])
        );
    }
}
