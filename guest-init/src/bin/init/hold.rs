//! Keeps programs still while the machine is copied, so that in no copy do they run ahead of the
//! renewal of its randomness and clock.

use std::fs::{self, File};
use std::io::Write;

use crate::cgroup::{RUNS, set};
use crate::error::{Context, Result};

const FOLDER: &str = "/run/spacelet";
const ID_FILE: &str = "/run/spacelet/id";

/// It doesn't wait for the freeze: a task that is still in the kernel can no longer leave it.
pub fn hold(sync: bool) -> Result<()> {
    set(RUNS, "cgroup.freeze", "1")?;
    if !sync {
        return Ok(());
    }
    let synced = File::open("/").and_then(|root| Ok(rustix::fs::syncfs(root)?));
    synced
        .context("write files out to the disk")
        .inspect_err(|_| drop(release()))
}

pub fn release() -> Result<()> {
    set(RUNS, "cgroup.freeze", "0")
}

/// Releases the programs of a copy, with its id where they can read it.
pub fn release_as(id: &str) -> Result<()> {
    let create = || File::create(ID_FILE);
    let file = create().or_else(|_| fs::create_dir_all(FOLDER).and_then(|()| create()));
    // A program that has filled /run only keeps itself from knowing.
    if let Err(error) = file.and_then(|mut file| file.write_all(id.as_bytes())) {
        crate::log(format_args!("cannot write {ID_FILE}: {error}"));
    }
    release()
}
