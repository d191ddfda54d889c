//! The account that a template or a call names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::set_thread_groups;
use spacelet_protocol::service::Surroundings;

use crate::error::{Context, Error, Result};
use crate::profile;
use crate::user::{User, memberships, read_table, rows};

/// Linux's own limit.
const LONGEST_PATH: usize = 4095;

#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub user: User,
    pub home: PathBuf,
    /// Where its relative paths start.
    pub folder: PathBuf,
    /// As in Docker, naming a group leaves out all others.
    has_one_group: bool,
}

impl Account {
    /// Finds the account, or for no name the template's. This thread takes on its groups, for its
    /// own use and its children's.
    pub fn assume(name: &str) -> Result<Self> {
        let usual = &profile::current().account;
        let account = match name.is_empty() || name == usual.name {
            true => usual.clone(),
            false => Self::find(name)?,
        };
        account.join_groups().map(|()| account)
    }

    /// `USER[:GROUP]`, each a name or a number.
    pub fn find(name: &str) -> Result<Self> {
        Self::look_up(name, &read_table("/etc/passwd"), &read_table("/etc/group")).map_err(
            |cause| Error::new(format_args!("act as {name:.80}"), Errno::INVAL).because(cause),
        )
    }

    fn look_up(name: &str, passwd: &str, groups: &str) -> std::result::Result<Self, &'static str> {
        let id = |text: &str| text.parse().ok().filter(|&id: &u32| id != u32::MAX);
        let (name, group) = name.split_once(':').unwrap_or((name, ""));
        let listed = rows(passwd).find_map(|row| match row[..] {
            [found, _, uid, gid, _, home, ..] if found == name || uid == name => {
                Some((found, id(uid)?, id(gid)?, home))
            }
            _ => None,
        });
        // An image may list no accounts at all.
        let number = |name| if name == "root" { Some(0) } else { id(name) };
        let unlisted = || Some((name, number(name)?, 0, "/"));
        let (name, uid, mut gid, home) = listed.or_else(unlisted).ok_or("there is no such user")?;
        if !group.is_empty() {
            let listed = rows(groups).find(|row| row[0] == group);
            let listed = listed.and_then(|row| id(row.get(2)?));
            gid = listed.or(number(group)).ok_or("there is no such group")?;
        }
        let home = Path::new("/").join(home);
        Ok(Self {
            name: name.into(),
            user: User {
                uid: Uid::from_raw(uid),
                gid: Gid::from_raw(gid),
            },
            folder: home.clone(),
            home,
            has_one_group: !group.is_empty(),
        })
    }

    pub fn is_usual(&self) -> bool {
        let usual = &profile::current().account;
        (&self.name, self.user.gid) == (&usual.name, usual.user.gid)
    }

    /// Gives this thread its groups.
    pub fn join_groups(&self) -> Result<()> {
        let table = match self.has_one_group {
            true => String::new(),
            false => read_table("/etc/group"),
        };
        let groups = memberships(&table, &self.name, self.user.gid.as_raw());
        set_thread_groups(&Vec::from_iter(groups.map(Gid::from_raw_unchecked)))
            .context("join the user's groups")
    }

    /// The path in full, without needless dots and slashes.
    pub fn resolve(&self, path: &[u8]) -> Result<PathBuf> {
        if path.len() > LONGEST_PATH {
            return Err(Error::new("use that path", Errno::NAMETOOLONG));
        }
        Ok(self.folder.join(text(path)).components().collect())
    }

    /// Writes the account and the working folder out in full, and checks that it can enter that.
    pub fn settle(&self, surroundings: &mut Surroundings) -> Result<()> {
        let folder = self.resolve(&surroundings.folder)?;
        let enter = || accessat(CWD, folder.join("."), Access::EXEC_OK, AtFlags::EACCESS);
        (self.user.act(enter)).context(format_args!("work in {}", folder.display()))?;
        surroundings.user.clone_from(&self.name);
        surroundings.folder = folder.as_os_str().as_bytes().to_vec().into();
        Ok(())
    }

    /// Gives `command` this account's variables, and then the settled `surroundings`.
    pub fn furnish(&self, command: &mut Command, surroundings: &Surroundings) {
        let variables = surroundings.env.iter();
        if !self.is_usual() {
            let names = ["LOGNAME", "USER"].map(|variable| (variable, &self.name));
            command.env("HOME", &self.home).envs(names);
        }
        command
            .current_dir(text(&surroundings.folder))
            .env("PWD", text(&surroundings.folder))
            .envs(variables.map(|(name, value)| (text(name), text(value))));
    }
}

pub fn text(bytes: &[u8]) -> &OsStr {
    OsStr::from_bytes(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_and_groups_go_by_name_or_number_as_in_docker() {
        let find = |name| {
            let found = Account::look_up(name, "app:x:7:8::/srv:/bin/sh\n", "staff:x:50:\n");
            found.map(|it| (it.name, it.user.uid.as_raw(), it.user.gid.as_raw(), it.home))
        };
        for (name, (called, uid, gid, home)) in [
            ("app", ("app", 7, 8, "/srv")),
            ("7", ("app", 7, 8, "/srv")),
            ("app:staff", ("app", 7, 50, "/srv")),
            ("65532:65532", ("65532", 65532, 65532, "/")),
            ("9", ("9", 9, 0, "/")),
            ("root:root", ("root", 0, 0, "/")),
        ] {
            assert_eq!(find(name), Ok((called.into(), uid, gid, home.into())));
        }
        assert_eq!(find("nobody"), Err("there is no such user"));
        assert_eq!(find("4294967295"), Err("there is no such user"));
        assert_eq!(find("app:wheel"), Err("there is no such group"));
    }
}
