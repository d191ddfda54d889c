//! The account that a template or a call names.

use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::set_thread_groups;
use spacelet_protocol::HOME;
use spacelet_protocol::service::Environment;

use super::Credentials;
use super::database::{DEFAULT_USER, add_default_user, group_ids, read_table, rows};
use crate::error::{Context, Error, Result};
use crate::files::{make_folder, os_str, path_bytes};

/// Linux's own limit.
const MAX_PATH_BYTES: usize = 4095;

#[derive(Clone)]
pub struct Account {
    pub name: String,
    pub credentials: Credentials,
    pub home: PathBuf,
    /// The working folder, where relative paths start.
    pub folder: PathBuf,
    /// As in Docker, naming a group leaves out all others.
    has_one_group: bool,
}

impl Account {
    /// The account `user`. It is added, with its home, unless the image has it.
    pub fn ensure_default() -> Result<Self> {
        let account = Self::find(DEFAULT_USER)
            .or_else(|_| add_default_user().and_then(|()| Self::find(DEFAULT_USER)))?;
        make_folder(HOME)?;
        account
            .credentials
            .take_ownership(Path::new(HOME))
            .context("give the user a home")?;
        Ok(account)
    }

    /// `USER[:GROUP]`, each a name or a number.
    pub fn find(name: &str) -> Result<Self> {
        Self::look_up(name, &read_table("/etc/passwd"), &read_table("/etc/group")).map_err(
            |cause| Error::new(format_args!("act as {name:.80}"), Errno::INVAL).because(cause),
        )
    }

    fn look_up(name: &str, passwd: &str, groups: &str) -> std::result::Result<Self, &'static str> {
        let parse_id = |text: &str| text.parse().ok().filter(|&id: &u32| id != u32::MAX);
        let (name, group) = name.split_once(':').unwrap_or((name, ""));
        let listed = rows(passwd).find_map(|row| match row[..] {
            [found, _, uid, gid, _, home, ..] if found == name || uid == name => {
                Some((found, parse_id(uid)?, parse_id(gid)?, home))
            }
            _ => None,
        });
        // An image may list no accounts at all.
        let unlisted_id = |name| {
            if name == "root" {
                Some(0)
            } else {
                parse_id(name)
            }
        };
        let unlisted = || Some((name, unlisted_id(name)?, 0, "/"));
        let (name, uid, mut gid, home) = listed.or_else(unlisted).ok_or("there is no such user")?;
        if !group.is_empty() {
            let listed = rows(groups)
                .find(|row| row[0] == group)
                .and_then(|row| parse_id(row.get(2)?));
            gid = listed
                .or(unlisted_id(group))
                .ok_or("there is no such group")?;
        }
        let home = Path::new("/").join(home);
        Ok(Self {
            name: name.into(),
            credentials: Credentials {
                uid: Uid::from_raw(uid),
                gid: Gid::from_raw(gid),
            },
            folder: home.clone(),
            home,
            has_one_group: !group.is_empty(),
        })
    }

    /// Gives this thread the account's groups, which its children and new threads inherit.
    pub fn join_groups(&self) -> Result<()> {
        let table = if self.has_one_group {
            String::new()
        } else {
            read_table("/etc/group")
        };
        let groups = group_ids(&table, &self.name, self.credentials.gid.as_raw());
        set_thread_groups(&Vec::from_iter(groups.map(Gid::from_raw_unchecked)))
            .context("join the user's groups")
    }

    /// Makes `path` absolute, and removes `.` components and repeated slashes.
    pub fn resolve(&self, path: &[u8]) -> Result<PathBuf> {
        if path.len() > MAX_PATH_BYTES {
            return Err(Error::new("use that path", Errno::NAMETOOLONG));
        }
        Ok(self.folder.join(os_str(path)).components().collect())
    }

    /// Fills in the account's name and the absolute working folder, and checks that the account can
    /// enter that folder.
    pub fn resolve_environment(&self, environment: &mut Environment) -> Result<()> {
        let folder = self.resolve(&environment.folder)?;
        let enter = || accessat(CWD, folder.join("."), Access::EXEC_OK, AtFlags::EACCESS);
        self.credentials
            .impersonate(enter)
            .context(format_args!("work in {}", folder.display()))?;
        environment.user.clone_from(&self.name);
        environment.folder = path_bytes(&folder);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_account_by_its_whole_name() {
        let ids = |passwd| {
            let Credentials { uid, gid } =
                Account::look_up(DEFAULT_USER, passwd, "").ok()?.credentials;
            Some((uid.as_raw(), gid.as_raw()))
        };
        let passwd =
            "root:x:0:0::/root:/bin/sh\n\nusers:x:7:7::/:/bin/sh\nuser:x:1001:50::/h:/bin/sh";
        assert_eq!(ids(passwd), Some((1001, 50)));
        assert_eq!(ids("node:x:1000:1000::/home/node:/bin/sh\nuser:x\n"), None);
    }

    #[test]
    fn users_and_groups_go_by_name_or_number_as_in_docker() {
        let find = |name| {
            let found = Account::look_up(name, "app:x:7:8::/srv:/bin/sh\n", "staff:x:50:\n");
            found.map(|account| {
                (
                    account.name,
                    account.credentials.uid.as_raw(),
                    account.credentials.gid.as_raw(),
                    account.home,
                )
            })
        };
        for (name, (expected_name, uid, gid, home)) in [
            ("app", ("app", 7, 8, "/srv")),
            ("7", ("app", 7, 8, "/srv")),
            ("app:staff", ("app", 7, 50, "/srv")),
            ("65532:65532", ("65532", 65532, 65532, "/")),
            ("9", ("9", 9, 0, "/")),
            ("root:root", ("root", 0, 0, "/")),
        ] {
            assert_eq!(
                find(name),
                Ok((expected_name.into(), uid, gid, home.into()))
            );
        }
        assert_eq!(find("nobody"), Err("there is no such user"));
        assert_eq!(find("4294967295"), Err("there is no such user"));
        assert_eq!(find("app:wheel"), Err("there is no such group"));
    }
}
