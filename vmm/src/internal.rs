//! Old names that `api/` still uses. Each comment gives the replacement.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

// `spacelet_guest_kernel::{IMAGE, RECIPE}`
pub use spacelet_guest_kernel::{IMAGE as KERNEL_IMAGE, RECIPE as KERNEL};
// `spacelet_image::cache`
pub use spacelet_image::cache;
use spacelet_proxy::Policy;

// `spacelet_vmm::host::{jail_gaps, try_probe_guest}`
pub use crate::host::{jail_gaps, try_probe_guest};
// `spacelet_vmm::{BUILT_IN_TEMPLATES, BuildJob, Home, built_in_recipe}`
pub use crate::{
    BUILT_IN_TEMPLATES as TEMPLATES, BuildJob as Job, Home, built_in_recipe as root_recipe,
};
use crate::{
    Error, Hypervisor, Mode, Progress, Recipe, Result, Sandbox, SandboxBuilder, TemplateBuilder,
    Templates,
};

/// `builder.check()`
pub fn check_settings(builder: &TemplateBuilder) -> Result<()> {
    builder.check()
}

/// `templates.revision(name)`
pub fn revision(templates: &Templates, name: &str) -> Option<String> {
    templates.revision(name)
}

/// `templates.identity(name)`
pub fn identity(templates: &Templates, name: &str) -> Option<String> {
    templates.identity(name)
}

/// `templates.assign_identity(name)`
pub fn assign_identity(templates: &Templates, name: &str) -> Result<String> {
    templates.assign_identity(name)
}

/// `builder.on_training_failure(|failure| …)`, where `failure` displays as this line.
pub fn training_failure(progress: &Progress) -> Option<&str> {
    match progress {
        Progress::Output { line } if line.starts_with("training failed") => Some(line),
        _ => None,
    }
}

/// `Templates::open()?.root_disk(name, progress)`
pub fn root_disk(name: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
    Templates::open()?.root_disk(name, progress)
}

/// `recipe.confined()`
pub fn confine(recipe: Recipe) -> Recipe {
    recipe.confined()
}

/// `builder.kernel(file)`
pub fn use_kernel(builder: TemplateBuilder, file: &Path) -> TemplateBuilder {
    builder.kernel(file)
}

/// `sandbox.disk_layers()`
pub fn disk_layers<M: Mode>(sandbox: &Sandbox<M>) -> BTreeMap<String, u64> {
    sandbox.disk_layers()
}

/// `sandbox.unshared_disk()`
pub fn unshared_disk<M: Mode>(sandbox: &Sandbox<M>) -> Result<u64> {
    sandbox.unshared_disk()
}

/// `hypervisor.create_empty_vm()`
pub fn create_empty_vm(hypervisor: &Hypervisor) -> Result<impl Sized + use<>> {
    hypervisor.create_empty_vm()
}

/// `(hypervisor.tsc_khz(), hypervisor.can_scale_tsc())`
pub fn tsc(hypervisor: &Hypervisor) -> (u32, bool) {
    (hypervisor.tsc_khz(), hypervisor.can_scale_tsc())
}

/// `builder.build_with(recipe, run_job)`
pub fn build_elsewhere<E: From<Error>>(
    builder: &TemplateBuilder,
    recipe: &Recipe,
    run_job: &dyn Fn(&Job) -> Result<(), E>,
) -> Result<(), E> {
    builder.build_with(recipe, run_job)
}

/// `builder.run_job(job, policy, equip)`
pub fn carry_out(
    builder: &TemplateBuilder,
    job: &Job,
    policy: &Policy,
    equip: &dyn Fn(SandboxBuilder) -> SandboxBuilder,
) -> Result<()> {
    builder.run_job(job, policy, equip)
}
