//! Reads `/etc/passwd` and `/etc/group`, and adds the account `user` to them.

use std::fs::{self, OpenOptions};
use std::io::Write;

use spacelet_protocol::HOME;

use crate::error::{Context, Result};

pub const DEFAULT_USER: &str = "user";
const DEFAULT_ID: u32 = 1000;

pub fn read_table(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect())
}

/// The `primary` group, and then each other group that lists `account` as a member.
pub fn group_ids(groups: &str, account: &str, primary: u32) -> impl Iterator<Item = u32> {
    let others = rows(groups).filter_map(move |row| match row[..] {
        [_, _, gid, members] if members.split(',').any(|name| name == account) => gid.parse().ok(),
        _ => None,
    });
    std::iter::once(primary).chain(others.filter(move |&gid| gid != primary))
}

pub fn add_default_user() -> Result<()> {
    append_row(
        "/etc/passwd",
        &format!("{DEFAULT_USER}:x:{DEFAULT_ID}:{DEFAULT_ID}::{HOME}:/bin/sh"),
    )?;
    if !rows(&read_table("/etc/group")).any(|row| row[0] == DEFAULT_USER) {
        append_row("/etc/group", &format!("{DEFAULT_USER}:x:{DEFAULT_ID}:"))?;
    }
    Ok(())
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
    fn lists_each_group_once() {
        let groups = "sudo:x:27:admin,user\nuser:x:1000:user\nstaff:x:50:users\nbroken\n";
        assert_eq!(
            group_ids(groups, DEFAULT_USER, 1000).collect::<Vec<_>>(),
            [1000, 27]
        );
    }
}
