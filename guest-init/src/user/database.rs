//! Reads `/etc/passwd` and `/etc/group`, and adds the account `user` to them.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::chown;

use spacelet_protocol::HOME;

use crate::error::{Context, Result};
use crate::files::make_folder;

pub const DEFAULT_USER: &str = "user";
const DEFAULT_ID: u32 = 1000;

/// Adds the account `user` and its home, unless the image has them.
pub fn ensure_default_user() -> Result<()> {
    let (uid, gid) = match default_user_ids(&read_table("/etc/passwd")) {
        Some(ids) => ids,
        None => add_account(&read_table("/etc/group"))?,
    };
    make_folder(HOME)?;
    chown(HOME, Some(uid), Some(gid)).context("give the user a home")
}

pub fn read_table(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

fn default_user_ids(passwd: &str) -> Option<(u32, u32)> {
    rows(passwd).find_map(|row| match row[..] {
        [DEFAULT_USER, _, uid, gid, ..] => uid.parse().ok().zip(gid.parse().ok()),
        _ => None,
    })
}

/// The `primary` group, and then each other group that lists `account` as a member.
pub fn group_ids(groups: &str, account: &str, primary: u32) -> impl Iterator<Item = u32> {
    let others = rows(groups).filter_map(move |row| match row[..] {
        [_, _, gid, members] if members.split(',').any(|name| name == account) => gid.parse().ok(),
        _ => None,
    });
    std::iter::once(primary).chain(others.filter(move |&gid| gid != primary))
}

fn add_account(groups: &str) -> Result<(u32, u32)> {
    let id = DEFAULT_ID;
    append_row(
        "/etc/passwd",
        &format!("{DEFAULT_USER}:x:{id}:{id}::{HOME}:/bin/sh"),
    )?;
    if !rows(groups).any(|row| row[0] == DEFAULT_USER) {
        append_row("/etc/group", &format!("{DEFAULT_USER}:x:{id}:"))?;
    }
    Ok((id, id))
}

fn append_row(path: &str, row: &str) -> Result<()> {
    let table = read_table(path);
    let lacks_newline = !table.is_empty() && !table.ends_with('\n');
    let separator = if lacks_newline { "\n" } else { "" };
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(path)
        .and_then(|mut file| writeln!(file, "{separator}{row}"))
        .context(format_args!("add the user to {path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_account_by_its_whole_name() {
        let passwd =
            "root:x:0:0::/root:/bin/sh\n\nusers:x:7:7::/:/bin/sh\nuser:x:1001:50::/h:/bin/sh";
        assert_eq!(default_user_ids(passwd), Some((1001, 50)));
        assert_eq!(
            default_user_ids("node:x:1000:1000::/home/node:/bin/sh\nuser:x\n"),
            None
        );
    }

    #[test]
    fn lists_each_group_once() {
        let groups = "sudo:x:27:admin,user\nuser:x:1000:user\nstaff:x:50:users\nbroken\n";
        assert_eq!(
            group_ids(groups, DEFAULT_USER, 1000).collect::<Vec<_>>(),
            [1000, 27]
        );
    }
}
