//! `spacelet cluster`.

use std::path::PathBuf;

use clap::Subcommand;
use spacelet_server::{Config, Imported, Settings};

use crate::console::print;
use crate::failure::Result;
use crate::server;

#[derive(Subcommand)]
pub enum Action {
    /// Copy a stopped server's keys, sandboxes, snapshots, templates and volumes into a cluster
    Import {
        /// The server's config, with the cluster's `database` and `blobs` added
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
}

pub fn main(action: Action) -> Result<u8> {
    let Action::Import { config } = action;
    let settings = Settings::new(Config::load(config.as_deref())?, server::options()?)?;
    let Imported {
        keys,
        sandboxes,
        snapshots,
        templates,
        volumes,
    } = settings.import_into_cluster()?;
    print(format_args!(
        "imported keys: {keys}, sandboxes: {sandboxes}, snapshots: {snapshots}, templates: {templates}, volumes: {volumes}\n"
    ))?;
    Ok(0)
}
