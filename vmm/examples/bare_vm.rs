//! Boots your own kernel with a vsock service, saves it, and talks to two copies.
//!
//! Usage: `bare_vm KERNEL ROOT_DISK`. The disk must hold `/usr/bin/python3`.

use std::error::Error;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use spacelet_vmm::{Attachments, BootConfig, Hypervisor, Snapshot, Vm};

const PORT: u32 = 5;
/// The guest's PID 1. It knocks on the host when it is ready, and then numbers its greetings.
const SERVICE: &str = "from socket import *; import itertools; \
    server = socket(AF_VSOCK); server.bind((VMADDR_CID_ANY, 5)); server.listen(); \
    socket(AF_VSOCK).connect_ex((VMADDR_CID_HOST, 1)); \
    greet = lambda n, host: host.sendall(b'hello %b, you are caller %d' % (host.recv(99), n)); \
    [greet(n, server.accept()[0]) for n in itertools.count(1)]";

fn main() -> Result<(), Box<dyn Error>> {
    let [_, kernel, root] = &Vec::from_iter(std::env::args_os())[..] else {
        return Err("usage: bare_vm KERNEL ROOT_DISK".into());
    };
    let (hypervisor, root) = (Hypervisor::open()?, Arc::new(File::open(root)?));
    let cmdline = format!("quiet root=/dev/vda init=/usr/bin/python3 -- -c \"{SERVICE}\"");
    let config = BootConfig::new(File::open(kernel)?)
        .memory(128 << 20)
        .cmdline(cmdline);

    let (knock, knocks) = mpsc::channel();
    let attachments = Attachments::new().disk(root.clone());
    let attachments = attachments.on_connect(move |_| knock.send(()).ok().and(None));
    let vm = Vm::boot(&hypervisor, &config, attachments)?;
    while knocks.recv_timeout(Duration::from_secs(1)).is_err() {
        if let Some(reason) = vm.wait_timeout(Duration::ZERO) {
            return Err(format!("{reason}: {}", vm.console_tail()).into());
        }
    }
    println!("{}", greet(&vm, "original")?);

    let folder = tempfile::tempdir()?;
    vm.save(folder.path().join("saved"))?;
    let snapshot = Snapshot::open(folder.path().join("saved"))?;
    for name in ["one copy", "another"] {
        let copy = Vm::restore(
            &hypervisor,
            &snapshot,
            Attachments::new().disk(root.clone()),
        )?;
        println!("{}", greet(&copy, name)?);
    }
    Ok(())
}

fn greet(vm: &Vm, name: &str) -> Result<String, Box<dyn Error>> {
    let (mut stream, mut answer) = (vm.connect(PORT)?, String::new());
    stream.write_all(name.as_bytes())?;
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}
