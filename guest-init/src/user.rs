//! Acting with an account's rights, and the account `user`.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::chown;

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use spacelet_protocol::HOME;

use crate::boot::make_folder;
use crate::error::{Context, Result};

pub const NAME: &str = "user";
const DEFAULT_ID: u32 = 1000;

#[derive(Debug, Clone, Copy)]
pub struct User {
    pub uid: Uid,
    pub gid: Gid,
}

impl User {
    /// Does `work` on this thread with the user's rights alone.
    pub fn act<T>(self, work: impl FnOnce() -> T) -> T {
        // Root's saved id allows both switches. Going on with the wrong rights would be worse
        // than stopping.
        let switch = |uid: Uid, gid: Gid| {
            set_thread_res_gid(Gid::ROOT, gid, gid)
                .and_then(|()| set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT))
                .context("switch users")
                .unwrap_or_else(|error| crate::stop(error));
        };
        switch(self.uid, self.gid);
        let result = work();
        switch(Uid::ROOT, Gid::ROOT);
        result
    }
}

/// Makes sure of the account `user` and of its home.
pub fn add_if_missing() -> Result<()> {
    let (uid, gid) = match find_ids(&read_table("/etc/passwd")) {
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

fn find_ids(passwd: &str) -> Option<(u32, u32)> {
    rows(passwd).find_map(|row| match row[..] {
        [NAME, _, uid, gid, ..] => uid.parse().ok().zip(gid.parse().ok()),
        _ => None,
    })
}

pub fn memberships(groups: &str, account: &str, primary: u32) -> impl Iterator<Item = u32> {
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
        &format!("{NAME}:x:{id}:{id}::{HOME}:/bin/sh"),
    )?;
    if !rows(groups).any(|row| row[0] == NAME) {
        append_row("/etc/group", &format!("{NAME}:x:{id}:"))?;
    }
    Ok((id, id))
}

fn append_row(path: &str, row: &str) -> Result<()> {
    let table = read_table(path);
    let unfinished = !table.is_empty() && !table.ends_with('\n');
    let gap = if unfinished { "\n" } else { "" };
    OpenOptions::new()
        .append(true)
        .create(true)
        .open(path)
        .and_then(|mut file| writeln!(file, "{gap}{row}"))
        .context(format_args!("add the user to {path}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_account_by_its_whole_name() {
        let passwd =
            "root:x:0:0::/root:/bin/sh\n\nusers:x:7:7::/:/bin/sh\nuser:x:1001:50::/h:/bin/sh";
        assert_eq!(find_ids(passwd), Some((1001, 50)));
        assert_eq!(
            find_ids("node:x:1000:1000::/home/node:/bin/sh\nuser:x\n"),
            None
        );
    }

    #[test]
    fn lists_each_group_once() {
        let groups = "sudo:x:27:admin,user\nuser:x:1000:user\nstaff:x:50:users\nbroken\n";
        assert_eq!(
            memberships(groups, NAME, 1000).collect::<Vec<_>>(),
            [1000, 27]
        );
    }
}
