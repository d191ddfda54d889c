//! The account that a call names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use spacelet_guest_init::HOME;
use spacelet_guest_init::service::Surroundings;

use crate::error::{Context, Error, Result};
use crate::user::{self, User, read_table, rows};

/// Linux's own limit.
const LONGEST_PATH: usize = 4095;

pub struct Account {
    name: String,
    pub user: User,
    home: PathBuf,
}

impl Account {
    /// Finds the account. This thread takes on its groups, for its own use and its children's.
    pub fn assume(name: &str) -> Result<Self> {
        let passwd = read_table("/etc/passwd");
        let found = rows(&passwd).find_map(|row| match row[..] {
            [found, _, uid, gid, _, home, ..] if found == name => {
                let id = |text: &str| text.parse().ok().filter(|&id| id != u32::MAX);
                Some((id(uid)?, id(gid)?, home))
            }
            _ => None,
        });
        let (uid, gid, home) = found.ok_or_else(|| {
            Error::new(format_args!("act as {name:.80}"), Errno::INVAL)
                .because("there is no such user")
        })?;
        user::join_groups(&read_table("/etc/group"), name, gid)?;
        Ok(Self {
            name: name.into(),
            user: User {
                uid: Uid::from_raw(uid),
                gid: Gid::from_raw(gid),
            },
            home: Path::new("/").join(if name == user::NAME { HOME } else { home }),
        })
    }

    /// The path in full, without needless dots and slashes.
    pub fn resolve(&self, path: &[u8]) -> Result<PathBuf> {
        if path.len() > LONGEST_PATH {
            return Err(Error::new("use that path", Errno::NAMETOOLONG));
        }
        Ok(self.home.join(text(path)).components().collect())
    }

    /// Writes the working folder out in full, and checks that the account can enter it.
    pub fn settle(&self, surroundings: &mut Surroundings) -> Result<()> {
        let folder = self.resolve(&surroundings.folder)?;
        let enter = || accessat(CWD, folder.join("."), Access::EXEC_OK, AtFlags::EACCESS);
        (self.user.act(enter)).context(format_args!("work in {}", folder.display()))?;
        surroundings.folder = folder.as_os_str().as_bytes().to_vec().into();
        Ok(())
    }

    /// Gives `command` this account's variables, and then the settled `surroundings`.
    pub fn furnish(&self, command: &mut Command, surroundings: &Surroundings) {
        let variables = surroundings.env.iter();
        command
            .current_dir(text(&surroundings.folder))
            .env("HOME", &self.home)
            .env("LOGNAME", &self.name)
            .env("PWD", text(&surroundings.folder))
            .env("USER", &self.name)
            .envs(variables.map(|(name, value)| (text(name), text(value))));
    }
}

pub fn text(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}
