//! `spacelet template build`.
//!
//! Without KVM, downloading and packing still happen here. Each job that needs a VM is given to
//! this same command with `--job`, which moves to the emulated host as `run` does.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::{env, process, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use spacelet_vmm::TemplateBuilder;
use spacelet_vmm::internal::{self, Job};

use super::arguments::Arguments;
use crate::emulated;
use crate::failure::{Failure, OUR_FAULT, Result, say};
use crate::host::{self, Host};
use crate::network::Networking;

const JOB_SOCKET: &str = "job";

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
    Ok(networking.finish(0))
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
    let mut networking = Networking::open(&arguments.network)?;
    let unreadable = |error| Failure::ours(format!("cannot read the build's job: {error}"));
    let bytes = read_job().map_err(unreadable)?;
    let job: Job = postcard::from_bytes(&bytes)
        .map_err(io::Error::other)
        .map_err(unreadable)?;
    let Host::Emulated(mut emulation) = host::choose()? else {
        carry_out(builder, &job, &networking)?;
        return Ok(networking.finish(0));
    };
    _ = set_parent_process_death_signal(Some(Signal::TERM));
    emulation.is_announced = true;
    networking.set_policy(job.policy(networking.policy().clone())?);
    networking.lend(|mut extras| {
        let mut socket = extras.socket(JOB_SOCKET).map_err(unreadable)?;
        thread::spawn(move || socket.write_all(&bytes));
        (emulation.with(extras)).rerun(Vec::new(), Vec::new(), job.memory())
    })
}

fn read_job() -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if emulated::has_sockets() {
        emulated::connect(JOB_SOCKET)?.read_to_end(&mut bytes)?;
    } else {
        io::stdin().read_to_end(&mut bytes)?;
    }
    Ok(bytes)
}
