//! The flags for a VM's size and template, which several subcommands share.

use clap::Args;
use spacelet_server::units;
use spacelet_vmm::{Jail, Template, TemplateBuilder};

use crate::failure::Result;
use crate::{jail, progress};

#[derive(Args)]
pub struct MachineSize {
    /// Virtual CPUs, from 1 to 8
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub cpus: u8,
    /// Memory, such as 512M or 8G
    #[arg(long, value_name = "SIZE", default_value = "512M", value_parser = units::size)]
    pub memory: u64,
}

#[derive(Args)]
#[command(next_help_heading = "Sandbox")]
pub struct TemplateChoice {
    /// The system that the sandbox starts from
    #[arg(long = "template", value_name = "NAME", default_value = "base")]
    pub name: String,
    #[command(flatten)]
    pub size: SandboxSize,
}

#[derive(Args)]
pub struct SandboxSize {
    #[command(flatten)]
    pub machine: MachineSize,
    /// Writable disk
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = units::size)]
    pub disk: u64,
}

impl SandboxSize {
    /// Also moves this process out of the cgroup that workers will be put under.
    pub fn builder(&self, template: &str) -> Result<TemplateBuilder> {
        let jail = jail::from_env()?;
        jail::leave_cgroup(&jail)?;
        Ok(self.builder_with_jail(template, jail))
    }

    pub fn builder_with_jail(&self, template: &str, jail: Jail) -> TemplateBuilder {
        Template::builder(template)
            .cpus(self.machine.cpus)
            .memory(self.machine.memory)
            .disk(self.disk)
            .jail(jail)
            .on_progress(progress::reporter())
    }
}

impl TemplateChoice {
    /// Refuses a wrong choice now, ahead of anything slow.
    pub fn builder(&self) -> Result<TemplateBuilder> {
        let builder = self.size.builder(&self.name)?;
        builder.check()?;
        Ok(builder)
    }
}
