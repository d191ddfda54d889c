//! `spacelet ship`, with which `scripts/package` gathers the prebuilt files of a release.

use std::path::PathBuf;

use clap::Args;
use spacelet_vmm::Home;

use crate::failure::{Failure, Result};
use crate::progress;

#[derive(Args)]
pub struct Arguments {
    folder: PathBuf,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    // A new release takes nothing from an installed one.
    let cache = Home::from_env()?.cache().with_shipped(Vec::new());
    let [(_, base), ..] = spacelet_vmm::BUILT_IN_TEMPLATES;
    for recipe in [
        &spacelet_guest_kernel::RECIPE,
        base,
        &spacelet_emulator::RECIPE,
    ] {
        cache
            .build(recipe, &progress::reporter())
            .and_then(|entry| entry.ship(&recipe.key(), &arguments.folder))
            .map_err(Failure::internal)?;
    }
    Ok(0)
}
