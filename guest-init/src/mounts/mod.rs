//! Folders of the host. Each is a FUSE file system, whose requests are relayed over a vsock stream.

mod kernel;
mod relay;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use self::kernel::FuseMount;
use self::relay::Relay;
use crate::error::{Context, Result};
use crate::mutex::lock;
use crate::user::profile;

#[derive(Default)]
pub struct Mounts(Mutex<Vec<(PathBuf, Arc<Relay>)>>);

impl Mounts {
    pub fn contains(&self, path: &Path) -> bool {
        self.find(path).is_some()
    }

    /// Has the server at the other end of `socket` serve `path`, which is mounted if it isn't yet.
    pub fn attach(&self, path: &Path, writable: bool, socket: OwnedFd) -> Result<()> {
        let action = format!("mount a folder at {path:?}");
        let owner = profile::current().account.credentials;
        let relay = match self.find(path) {
            Some(relay) => relay,
            None => {
                let mount = FuseMount::new(path, writable, owner).context(&action)?;
                let relay = Relay::start(mount).context(&action)?;
                lock(&self.0).push((path.into(), relay.clone()));
                relay
            }
        };
        relay.connect(socket, writable, owner).context(&action)
    }

    /// Waits until the guest's caches reflect all that has changed on the host so far.
    pub fn sync(&self) {
        self.for_each(Relay::sync);
    }

    /// Waits until the host has all that programs have written through `mmap`.
    pub fn write_back(&self) {
        self.for_each(Relay::write_back);
    }

    /// Holds back new requests and fetches each server's state, before the machine is copied.
    pub fn hold(&self) {
        // A copy would otherwise write those pages again, over whatever the files hold by then.
        self.write_back();
        self.for_each(Relay::hold);
    }

    /// Ends the hold in the machine that was copied.
    pub fn release(&self) {
        self.for_each(Relay::release);
    }

    /// Ends the hold in a copy. A mount that has not been given a new server fails from now on.
    pub fn release_in_copy(&self) {
        self.for_each(Relay::disconnect_if_held);
    }

    fn find(&self, path: &Path) -> Option<Arc<Relay>> {
        let mounts = lock(&self.0);
        let (_, relay) = mounts.iter().find(|(mounted, _)| mounted == path)?;
        Some(relay.clone())
    }

    fn for_each(&self, action: fn(&Relay)) {
        let mounts = lock(&self.0).clone();
        for (_, relay) in mounts {
            action(&relay);
        }
    }
}
