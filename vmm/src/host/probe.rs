//! Tests this host with a guest of a few instructions, which needs nothing to be built.

use std::path::Path;
use std::time::Instant;

use spacelet_error::{During, Result};
use spacelet_machine::arch::probe;
use spacelet_machine::config::MIB;
use spacelet_machine::memory::memory_file;
use spacelet_machine::snapshot::{MEMORY, Snapshot, SnapshotFiles, open_file};
use spacelet_worker::messages::{Preparation, RestoreOptions};
use spacelet_worker::supervisor::{Disks, FileBacking, Worker, Zygote};

use crate::embedded::ZYGOTE;
use crate::network::Gateway;
use crate::saving::{LayerStack, SandboxSource, SnapshotChain, TemplateBase, part};
use crate::{BootConfig, Hypervisor, Jail, Store};

const MEMORY_SIZE: u64 = 2 * MIB;
const DISK_SIZE: usize = 4096;
const SAVE_NAME: &str = "probe";

/// Has jailed workers boot, restore, fork, save and resume a guest of a few instructions,
/// with their files in the empty folder `folder`. `on_step` is called as each step begins.
pub fn try_probe_guest(folder: &Path, on_step: &mut dyn FnMut(&'static str)) -> Result<()> {
    on_step("boot");
    let hypervisor = Hypervisor::open()?;
    let disks = Disks {
        root: memory_file(&[0; DISK_SIZE])?,
        top: None,
        blank: memory_file(&[0; DISK_SIZE])?,
        layer_folder: folder.into(),
    };
    take_snapshot(&hypervisor, &disks, folder)?;
    on_step("restore");
    let source = open_snapshot(&hypervisor, disks, folder)?;
    let restored = start(&source)?;
    on_step("fork");
    let source = capture(&restored, &source, FileBacking::Memory)?;
    let fork = start(&source)?;
    on_step("save");
    let store_folder = folder.join("store");
    let source = capture(&fork, &source, FileBacking::Disk)?;
    Store::open(&store_folder)?.put(SAVE_NAME, SAVE_NAME, &source)?;
    on_step("resume");
    let (source, _) = Store::open(&store_folder)?.home(folder).load(SAVE_NAME)?;
    start(&source).map(drop)
}

fn take_snapshot(hypervisor: &Hypervisor, disks: &Disks, folder: &Path) -> Result<()> {
    let config = BootConfig::new(memory_file(&probe::elf(probe::COUNTER))?).memory(MEMORY_SIZE);
    let zygote = Zygote::booting(ZYGOTE, hypervisor, disks, &config, &Jail::default())?;
    let (worker, _control, _connections) = zygote.spawn(&[], Preparation::Nothing)?;
    worker.time_to_first_exit(Instant::now())?;
    worker.save(&SnapshotFiles::create(folder, 1)?)
}

fn open_snapshot(hypervisor: &Hypervisor, disks: Disks, folder: &Path) -> Result<SandboxSource> {
    let mut files = Vec::new();
    Snapshot::load(|name| {
        files.push(open_file(folder, name)?);
        open_file(folder, name)
    })?;
    let zygote = Zygote::restoring(
        ZYGOTE,
        hypervisor,
        &disks,
        &files,
        MEMORY_SIZE,
        RestoreOptions::default(),
        &Jail::default(),
    )?;
    let base = TemplateBase {
        cpus: 1,
        memory_size: MEMORY_SIZE,
        disk_size: DISK_SIZE as u64,
        protocol: spacelet_protocol::VERSION,
        root: part::temporary("root", disks.root)?,
        top: None,
        blank: part::temporary("blank", disks.blank)?,
        memory: Some(part::temporary("base", open_file(folder, MEMORY)?)?),
        authority: None,
    };
    let chain = SnapshotChain::original(base, LayerStack::default());
    Ok(SandboxSource::new(zygote, Gateway::new(None)?, chain))
}

/// Waits for the guest's first VM exit, which comes only if its register and its memory agree.
fn start(source: &SandboxSource) -> Result<Worker> {
    let (worker, _control, _connections) =
        source
            .zygote
            .spawn_from_layers(&[], Preparation::Nothing, source.chain.files())?;
    worker.time_to_first_exit(Instant::now())?;
    Ok(worker)
}

/// Captures `worker`, which was started from `source`, and leaves it paused.
fn capture(worker: &Worker, source: &SandboxSource, backing: FileBacking) -> Result<SandboxSource> {
    let written = worker.capture(worker.prepare_capture(backing)?)?;
    let captured = written
        .check(MEMORY_SIZE, DISK_SIZE as u64)
        .during("use what the worker process captured")?;
    let (_, chain) = source.chain.split_capture(captured)?;
    Ok(SandboxSource::new(
        source.zygote.clone(),
        source.gateway.clone(),
        chain.with_index()?,
    ))
}

/// As [`Template::jail_gaps`](crate::Template::jail_gaps), but it builds and stores nothing.
pub fn jail_gaps(hypervisor: &Hypervisor) -> Result<Vec<String>> {
    let disks = Disks {
        root: memory_file(&[])?,
        top: None,
        blank: memory_file(&[])?,
        layer_folder: std::env::temp_dir(),
    };
    let zygote = Zygote::booting(
        ZYGOTE,
        hypervisor,
        &disks,
        &BootConfig::new(memory_file(&[])?),
        &Jail::default(),
    )?;
    Ok(zygote.jail_gaps.clone())
}
