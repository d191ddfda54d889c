//! Boots a kernel, and runs `uname` from its root disk.

use std::error::Error;
use std::fs::File;
use std::{env, io};

use spacelet_machine::{Attachments, BootConfig, Hypervisor, Vm};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args_os().collect();
    let [_, kernel, root_disk] = &arguments[..] else {
        return Err("usage: boot KERNEL ROOT_DISK".into());
    };
    let config = BootConfig::new(File::open(kernel)?)
        .memory(128 << 20)
        .cmdline("quiet root=/dev/vda init=/bin/uname -- -a");
    let attachments = Attachments::new()
        .disk(File::open(root_disk)?)
        .console(io::stdout());
    let vm = Vm::boot(&Hypervisor::open()?, &config, attachments)?;
    // Linux panics when its first process exits, which ends the guest.
    println!("{}", vm.wait());
    Ok(())
}
