//! Accounts, acting with their rights, and the defaults that programs run with.

pub mod account;
pub mod certificates;
pub mod database;
pub mod profile;

use std::io;
use std::path::Path;

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use crate::console::fatal;
use crate::error::Context;

/// A user id and a primary group id.
#[derive(Debug, Clone, Copy)]
pub struct Credentials {
    pub uid: Uid,
    pub gid: Gid,
}

impl Credentials {
    /// Makes this user and group the owners of `path`. A link is followed.
    pub fn take_ownership(self, path: &Path) -> io::Result<()> {
        Ok(rustix::fs::chown(path, Some(self.uid), Some(self.gid))?)
    }

    /// Does `work` on this thread with these rights alone, and then switches back to root.
    pub fn impersonate<T>(self, work: impl FnOnce() -> T) -> T {
        switch_thread_to(self.uid, self.gid);
        let result = work();
        switch_thread_to(Uid::ROOT, Gid::ROOT);
        result
    }
}

/// The real and saved user ids stay root's, which allows switching back. A failure is fatal, since
/// going on with the wrong rights would be worse.
fn switch_thread_to(uid: Uid, gid: Gid) {
    set_thread_res_gid(Gid::ROOT, gid, gid)
        .and_then(|()| set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT))
        .context("switch users")
        .unwrap_or_else(|error| fatal(error));
}
