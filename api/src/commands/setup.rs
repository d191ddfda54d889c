//! `spacelet setup`.

use clap::Args;

use super::TemplateChoice;
use crate::failure::{Result, say};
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
    if let Host::Emulated(emulation) = host {
        return emulation.rerun(
            Vec::new(),
            Vec::new(),
            arguments.template.size.machine.memory,
        );
    }
    builder.open()?;
    say("ready");
    Ok(0)
}
