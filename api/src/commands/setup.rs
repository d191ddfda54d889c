//! `spacelet setup`.

use clap::Args;

use super::sizes::TemplateChoice;
use crate::console::say;
use crate::failure::Result;
use crate::host::{self, Host};

#[derive(Args)]
pub struct Arguments {
    /// Build a built-in template's disk again, with the packages of today
    #[arg(long)]
    refresh: bool,
    #[command(flatten)]
    template: TemplateChoice,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let builder = arguments.template.builder()?;
    let host = host::choose()?;
    // On the emulated host, the process outside has done this.
    if arguments.refresh && !spacelet_emulator::is_inside() {
        builder.refresh()?;
    }
    builder.prepare()?;
    if let Host::Emulated(emulated) = host {
        return emulated.run(host::relaunch(arguments.template.size.machine.memory)?);
    }
    builder.open()?;
    say("ready");
    Ok(0)
}
