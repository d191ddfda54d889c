//! `spacelet setup`.

use clap::Args;

use super::sizes::TemplateChoice;
use crate::console::say;
use crate::failure::Result;
use crate::host::{self, Host};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    template: TemplateChoice,
}

pub fn main(arguments: &Arguments) -> Result<u8> {
    let builder = arguments.template.builder()?;
    let host = host::choose()?;
    builder.prepare()?;
    if let Host::Emulated(emulated) = host {
        return emulated.run(host::relaunch(arguments.template.size.machine.memory)?);
    }
    builder.open()?;
    say("ready");
    Ok(0)
}
