//! For Spacelet's own command, benchmarks and tests. No part of it is promised to stay.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use spacelet_error::{During, Result};
pub use spacelet_guest_kernel::{IMAGE as KERNEL_IMAGE, RECIPE as KERNEL};
pub use spacelet_image::{ROOT_DISK, cache};
use spacelet_machine::arch::probe;
use spacelet_machine::memory::memory_file;
use spacelet_machine::snapshot::SnapshotFiles;
use spacelet_worker::messages::{Hints, PHASES, Preparation};
use spacelet_worker::supervisor::{Disks, Zygote};

pub use crate::building::{Job, build_elsewhere, carry_out};
use crate::embedded::ZYGOTE;
pub use crate::sandbox::usage::{disk_layers, unshared_disk};
use crate::template::training;
pub use crate::template::{Home, TEMPLATES, root_recipe};
pub use crate::trial::try_probe_guest;
use crate::{BootConfig, Hypervisor, Jail, Recipe, Sandbox, Template, TemplateBuilder, Templates};

/// Checks the name and the sizes, and builds nothing.
pub fn check_settings(builder: &TemplateBuilder) -> Result<()> {
    builder.check()
}

/// Changes whenever the user's template `name` is rebuilt. `None` if there is none.
pub fn revision(templates: &Templates, name: &str) -> Option<String> {
    // A damaged one is there too, and opening it says what is wrong.
    (templates.record(name)).map_or(Some(String::new()), |it| Some(it?.id))
}

/// What tells the user's template `name` from an earlier or later one of that name. A rebuild keeps it.
pub fn identity(templates: &Templates, name: &str) -> Option<String> {
    templates.identity(name)
}

/// Its [`identity`], which it is given if it has none.
pub fn assign_identity(templates: &Templates, name: &str) -> Result<String> {
    templates.assign_identity(name)
}

/// The message, if `progress` reports that a training run has failed.
pub fn training_failure(progress: &cache::Progress) -> Option<&str> {
    match progress {
        cache::Progress::Output { line } if line.starts_with(training::FAILED) => Some(line),
        _ => None,
    }
}

/// The root disk of a template, built if it is missing.
pub fn root_disk(name: &str, progress: &dyn Fn(cache::Progress)) -> Result<PathBuf> {
    Ok(Templates::open()?.root(name, progress)?.0.place.path)
}

/// Refuses a recipe whose source is a path that leads out of its context.
pub fn confine(mut recipe: Recipe) -> Recipe {
    recipe.is_confined = true;
    recipe
}

/// A kernel file that holds just `code`, which starts in long mode.
pub fn tiny_kernel(code: &[u8]) -> Result<File> {
    memory_file(&probe::elf(code))
}

/// A template with the size and devices of `builder`'s, but a guest of a few instructions.
/// Of its sandboxes only [`Sandbox::timings`] is any use. Its snapshot goes in `folder`.
pub fn probe_template(builder: &TemplateBuilder, folder: &Path) -> Result<Template> {
    let (hypervisor, parts) = (Hypervisor::open()?, builder.parts()?);
    let config = parts.boot_config(tiny_kernel(probe::STAND_IN)?);
    let (worker, _control, _connections) =
        Zygote::booting(ZYGOTE, &hypervisor, &parts.disks, &config, &parts.jail)?
            .spawn(&[], Preparation::Nothing)?;
    worker.time_to_first_exit(std::time::Instant::now())?;
    worker.save(&SnapshotFiles::create(folder, 1)?)?;
    parts.restoring(&hypervisor, folder, Hints::default())
}

/// Has the template boot the kernel in `file`, rather than Spacelet's own.
pub fn use_kernel(mut builder: TemplateBuilder, file: &Path) -> TemplateBuilder {
    builder.kernel = Some(file.into());
    builder
}

/// What a template's guest is booted from.
#[derive(Debug)]
pub struct Files {
    /// An ELF file.
    pub kernel: PathBuf,
    /// A squashfs.
    pub root_disk: PathBuf,
    /// An empty ext4, on which each sandbox has its own layer.
    pub blank_disk: PathBuf,
}

/// The template's files, which are built if they are missing.
pub fn files(builder: &TemplateBuilder) -> Result<Files> {
    let [kernel, root_disk, blank_disk] = builder.parts()?.paths();
    Ok(Files {
        kernel,
        root_disk,
        blank_disk,
    })
}

/// The folder of the snapshot that `template` restores.
pub fn snapshot_folder(template: &Template) -> Option<PathBuf> {
    template.snapshot_folder.as_deref().map(Path::to_owned)
}

/// Waits until each of the template's pools is full, for at most ten minutes.
pub fn await_pool(template: &Template) {
    for pool in template.pools.iter() {
        pool.await_full(Duration::from_secs(600));
    }
}

/// How long each phase took, in order, up to the mapping of the working set.
/// There are none if it failed.
pub fn phases(sandbox: &Sandbox) -> Vec<(&'static str, Duration)> {
    let ends = sandbox.worker().phase_ends(sandbox.requested_at());
    let mut start = Duration::ZERO;
    let lengths = (ends.into_iter().flatten())
        .map(|end| end.saturating_sub(std::mem::replace(&mut start, end)));
    PHASES.into_iter().zip(lengths).collect()
}

/// How long the sandbox's programs stood still for its latest fork or save.
pub fn last_hold(sandbox: &Sandbox) -> Option<Duration> {
    sandbox.last_hold()
}

/// Opens a stream to a vsock port of the guest. If nothing listens there, it ends at once.
pub fn connect_vsock(sandbox: &Sandbox, port: u32) -> Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair().during("create a socket pair")?;
    let asked = sandbox.worker().connect(port, theirs);
    asked.map(|()| ours).during("reach the sandbox")
}

/// Drops `sandbox`, and waits until the host has torn it down.
pub fn discard(sandbox: Sandbox) {
    sandbox.worker().kill_and_wait();
}

/// Starts sandboxes by booting them, with no snapshot.
#[derive(Debug)]
pub struct ColdTemplate(Template);

impl ColdTemplate {
    /// As [`TemplateBuilder::open`].
    pub fn open(builder: &TemplateBuilder) -> Result<Self> {
        builder.parts()?.booting(&Hypervisor::open()?).map(Self)
    }

    /// Boots a sandbox, and waits until it is ready for a program.
    pub fn start(&mut self) -> Result<Sandbox> {
        self.0.sandbox().booting().start()
    }
}

/// Calls `KVM_CREATE_VM`, and nothing else. Dropping the result ends the VM.
pub fn create_empty_vm(hypervisor: &Hypervisor) -> Result<impl Sized + use<>> {
    hypervisor.create_empty_vm()
}

/// The rate of the host's TSC in kHz, and whether KVM can give a guest another.
pub fn tsc(hypervisor: &Hypervisor) -> (u32, bool) {
    (hypervisor.tsc_khz(), hypervisor.can_scale_tsc())
}

/// As [`Template::jail_gaps`], but it builds and stores nothing.
pub fn jail_gaps(hypervisor: &Hypervisor) -> Result<Vec<String>> {
    let disks = Disks {
        root: memory_file(&[])?,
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
