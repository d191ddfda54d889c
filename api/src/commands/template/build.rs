//! `spacelet template build`.
//!
//! Without KVM, downloading and packing still happen here. Each job that needs a VM is given to
//! this same command with `--job`, which moves to the emulated host as `run` does.

use std::env;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::Once;

use rustix::process::{Signal, set_parent_process_death_signal};
use spacelet_server::report::EXIT_INTERNAL;
use spacelet_vmm::proxy::Policy;
use spacelet_vmm::{BuildJob, TemplateBuilder};

use super::arguments::Arguments;
use crate::console::say;
use crate::failure::{Context, Failure, Result};
use crate::host::{self, Host};
use crate::network::Networking;

pub fn main(arguments: &Arguments) -> Result<u8> {
    let builder = arguments.size.builder(&arguments.name)?;
    if arguments.job {
        return run_job_from_stdin(arguments, &builder);
    }
    let recipe = arguments.recipe()?;
    let networking = Networking::open(&arguments.network)?;
    let mut recipe = recipe.policy(Policy::clone(&networking.policy));
    let host = host::choose()?;
    if matches!(host, Host::Emulated(_)) {
        // The emulated host has one CPU, on which more vCPUs only make steps slower.
        recipe = recipe.step_cpus(1);
    }
    let announcement = Once::new();
    builder.build_with(&recipe, &|job| match &host {
        Host::Native => run_job_here(&builder, job, &networking),
        Host::Emulated(emulated) => {
            announcement.call_once(|| emulated.announce());
            run_in_child(job)
        }
    })?;
    say(format_args!("built the template {:?}", arguments.name));
    Ok(networking.finish(0))
}

fn run_job_here(builder: &TemplateBuilder, job: &BuildJob, networking: &Networking) -> Result<()> {
    Ok(builder.run_job(job, &networking.policy, &|sandbox| {
        networking.configure(sandbox)
    })?)
}

/// The job goes through a pipe, since it may hold passwords.
fn run_in_child(job: &BuildJob) -> Result<()> {
    let run = || {
        let mut child = Command::new(env::current_exe()?)
            .args(["template", "build", "--job"])
            .args(env::args_os().skip(3))
            .stdin(Stdio::piped())
            .spawn()?;
        let bytes = postcard::to_stdvec(job).map_err(io::Error::other)?;
        // If the child has exited, its status says more than this error would.
        _ = child.stdin.take().map(|mut input| input.write_all(&bytes));
        child.wait()
    };
    let status = run().context("start the build's job")?;
    match status.code() {
        Some(0) => Ok(()),
        // The child has printed the reason.
        Some(code) => Err(Failure::new(code.try_into().unwrap_or(EXIT_INTERNAL), "")),
        None => Err(Failure::internal(format!(
            "the build's job ended with {status}"
        ))),
    }
}

fn run_job_from_stdin(arguments: &Arguments, builder: &TemplateBuilder) -> Result<u8> {
    let mut networking = Networking::open(&arguments.network)?;
    let mut bytes = Vec::new();
    io::stdin()
        .read_to_end(&mut bytes)
        .context("read the build's job")?;
    let job: BuildJob = postcard::from_bytes(&bytes).context("read the build's job")?;
    let Host::Emulated(mut emulated) = host::choose()? else {
        run_job_here(builder, &job, &networking)?;
        return Ok(networking.finish(0));
    };
    _ = set_parent_process_death_signal(Some(Signal::TERM));
    // The parent has printed the notice.
    emulated.quiet = true;
    networking.policy = job.policy(Policy::clone(&networking.policy))?.into();
    let mut launch = host::relaunch(job.memory())?;
    launch.input = Some(bytes);
    networking.run_emulated(&emulated, launch, Vec::new())
}
