//! Keeps programs still while the machine is copied, so that in no copy do they run ahead of the
//! renewal of its randomness and clock.

use std::fs::{self, File};
use std::io::Write;

use crate::error::{Context, Result};
use crate::freezer::Freezer;

const FOLDER: &str = "/run/spacelet";
const ID_FILE: &str = "/run/spacelet/id";

pub fn hold(freezer: &Freezer, sync: bool) -> Result<()> {
    freezer.set(true);
    if !sync {
        return Ok(());
    }
    freezer.await_changes();
    let synced = File::open("/").and_then(|root| Ok(rustix::fs::syncfs(root)?));
    synced
        .context("write files out to the disk")
        .inspect_err(|_| freezer.set(false))
}

/// Releases the programs of a copy, with its id where they can read it.
pub fn release_as(freezer: &Freezer, id: &str) {
    let create = || File::create(ID_FILE);
    let file = create().or_else(|_| fs::create_dir_all(FOLDER).and_then(|()| create()));
    // A program that has filled /run only keeps itself from knowing.
    if let Err(error) = file.and_then(|mut file| file.write_all(id.as_bytes())) {
        crate::log(format_args!("cannot write {ID_FILE}: {error}"));
    }
    freezer.set(false);
}
