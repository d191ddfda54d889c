//! `spacelet ship`, with which `scripts/package` gathers the prebuilt files of a release.

use std::path::PathBuf;

use clap::Args;
use spacelet_vmm::Home;

use crate::failure::{Failure, Result};
use crate::progress;

#[derive(Args)]
pub struct Arguments {
    folder: PathBuf,
    /// Gather only the root disk of the template data
    #[arg(long)]
    data: bool,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    // A new release takes nothing from an installed one.
    let cache = Home::from_env()?.cache().with_shipped(Vec::new());
    let mut recipes = vec![
        &spacelet_guest_kernel::RECIPE,
        &spacelet_image::BASE,
        &spacelet_emulator::RECIPE,
    ];
    if arguments.data {
        recipes = vec![&spacelet_image::DATA];
    }
    for recipe in recipes {
        cache
            .build(recipe, &progress::reporter())
            .and_then(|entry| entry.ship(&recipe.key(), &arguments.folder))
            .map_err(Failure::internal)?;
    }
    Ok(0)
}
