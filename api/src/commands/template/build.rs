//! `spacelet template build`.
//!
//! Without KVM, downloading and packing still happen here. Each job that needs a VM is given to
//! this same command with `--job`, which moves to the emulated host as `run` does.

use std::io::{self, Write};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::{env, process};

use rustix::process::{Signal, set_parent_process_death_signal};
use spacelet_vmm::TemplateBuilder;
use spacelet_vmm::internal::{self, Job};

use super::arguments::Arguments;
use crate::failure::{Failure, OUR_FAULT, Result, say};
use crate::host::{self, Host};
use crate::network::Networking;

/// Tells a job's outer process how large a machine to start.
const MEMORY_VARIABLE: &str = "SPACELET_JOB_MEMORY";

pub fn main(arguments: &Arguments) -> Result<u8> {
    let builder = arguments.size.builder(&arguments.name)?;
    if arguments.job {
        return do_job(arguments, &builder);
    }
    let recipe = arguments.recipe()?;
    let networking = Networking::open(&arguments.network)?;
    let (host, announcement) = (host::choose()?, Once::new());
    internal::build_elsewhere(&builder, &recipe, &|job| match &host {
        Host::Here => carry_out(&builder, job, &networking),
        Host::Emulated(emulation) => {
            announcement.call_once(|| emulation.announce());
            delegate(job)
        }
    })
    .or_else(|failure| match failure.message.is_empty() {
        // The job's own process has said why.
        true => process::exit(failure.status.into()),
        false => Err(failure),
    })?;
    say(format_args!("built the template {:?}", arguments.name));
    Ok(0)
}

fn carry_out(builder: &TemplateBuilder, job: &Job, networking: &Networking) -> Result<()> {
    let equip = |sandbox| networking.equip(sandbox);
    Ok(internal::carry_out(
        builder,
        job,
        networking.policy(),
        &equip,
    )?)
}

/// The job goes through a pipe, since it may hold passwords.
fn delegate(job: &Job) -> Result<()> {
    let run = || {
        let mut child = Command::new(env::current_exe()?)
            .args(["template", "build", "--job"])
            .args(env::args_os().skip(3))
            .env(MEMORY_VARIABLE, job.memory().to_string())
            .stdin(Stdio::piped())
            .spawn()?;
        let bytes = postcard::to_stdvec(job).map_err(io::Error::other)?;
        // If it has left, its status tells more.
        _ = child.stdin.take().map(|mut input| input.write_all(&bytes));
        child.wait()
    };
    let status =
        run().map_err(|error| Failure::ours(format!("cannot start the build's job: {error}")))?;
    match status.code() {
        Some(0) => Ok(()),
        Some(code) => Err(Failure {
            status: code.try_into().unwrap_or(OUR_FAULT),
            ..Failure::ours("")
        }),
        None => Err(Failure::ours(format!(
            "the build's job ended with {status}"
        ))),
    }
}

fn do_job(arguments: &Arguments, builder: &TemplateBuilder) -> Result<u8> {
    let networking = Networking::open(&arguments.network)?;
    if let Host::Emulated(mut emulation) = host::choose()? {
        _ = set_parent_process_death_signal(Some(Signal::TERM));
        emulation.is_announced = true;
        let memory = env::var(MEMORY_VARIABLE)
            .ok()
            .and_then(|it| it.parse().ok());
        let memory = memory.unwrap_or(arguments.size.machine.memory);
        return networking
            .lend(|extras| emulation.with(extras).rerun(Vec::new(), Vec::new(), memory));
    }
    let mut bytes = Vec::new();
    let job = (io::copy(&mut io::stdin(), &mut bytes))
        .and_then(|_| postcard::from_bytes(&bytes).map_err(io::Error::other))
        .map_err(|error| Failure::ours(format!("cannot read the build's job: {error}")))?;
    carry_out(builder, &job, &networking).map(|()| 0)
}
