//! Spacelet's ways to start a sandbox.

use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use spacelet_vmm::{ColdTemplate, Error, Program, Sandbox, Status, StopReason, Template};

use crate::contender::{Contender, Machine, Started, TIME_IN_POOL, Times};
use crate::error::{During, Result, check};
use crate::jobs::{Job, RUN_TIMEOUT};
use crate::samples::{COLD_BOOT, FIRST_REPLY, FIRST_RESULT, RESTORE, System};

/// Restores a sandbox and runs `job`. The probe guest takes none.
pub(crate) fn restoring<'a>(template: Template, job: Option<&'a Job>) -> Contender<'a> {
    Contender::new(System::Spacelet, move || {
        let requested = Instant::now();
        let sandbox = match job {
            Some(job) => template.sandbox().language(job.language).start()?,
            None => template.start()?,
        };
        let result = job.map(|job| run(&sandbox, job, requested)).transpose()?;
        let timings = sandbox.timings()?;
        let mut clocks = vec![(RESTORE, timings.restore)];
        clocks.extend(timings.first_reply.map(|time| (FIRST_REPLY, time)));
        clocks.extend(result.map(|time| (FIRST_RESULT, time)));
        let mut phases = sandbox.phases()?;
        if let Some((reply, result)) = timings.first_reply.zip(result) {
            let so_far = phases.iter().map(|(_, time)| time).sum();
            phases.extend([
                ("to the first reply", reply.saturating_sub(so_far)),
                ("to the result", result.saturating_sub(reply)),
            ]);
        }
        Ok(Started {
            times: Times {
                requested,
                clocks,
                phases,
            },
            machine: Machine::Spacelet(sandbox.into()),
        })
    })
}

/// Restores the probe guest that has a working set. Its reboot is its result.
pub(crate) fn probe_with_working_set(template: Template) -> Contender<'static> {
    Contender::new(System::Spacelet, move || {
        let requested = Instant::now();
        let sandbox = template.start()?;
        let ending = sandbox.mark_files();
        let mut times = Times::until_now(requested, FIRST_RESULT);
        match ending {
            Err(Error::Stopped {
                reason: StopReason::Rebooted,
                ..
            }) => {}
            other => check(
                "the probe guest",
                format!("{other:?}").as_bytes(),
                "a reboot",
            )?,
        }
        times
            .clocks
            .insert(0, (RESTORE, sandbox.timings()?.restore));
        times.phases = sandbox.phases()?;
        Ok(Started {
            times,
            machine: Machine::Spacelet(sandbox.into()),
        })
    })
}

/// Takes a sandbox from the template's pool, which is full again before each request.
pub(crate) fn pooled(template: Template, job: &Job) -> Contender<'_> {
    let contender = restoring(template.clone(), Some(job)).with_pool(true);
    contender.with_setup(move || {
        template.wait_for_pools();
        std::thread::sleep(TIME_IN_POOL);
        Ok(())
    })
}

/// Rewinds one sandbox, which has run `job`, and runs `job` again.
pub(crate) fn rewinding(template: Template, job: &Job) -> Contender<'_> {
    let kept = Mutex::new(None);
    Contender::new(System::Spacelet, move || {
        let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
        let sandbox = match kept.take() {
            Some(sandbox) => sandbox,
            None => {
                let sandbox = template.sandbox().language(job.language).start()?;
                run(&sandbox, job, Instant::now())?;
                sandbox
            }
        };
        let requested = Instant::now();
        sandbox.rewind()?;
        let result = run(&sandbox, job, requested)?;
        *kept = Some(sandbox);
        Ok(without_machine(requested, result))
    })
}

pub(crate) fn booting(template: ColdTemplate, job: &Job) -> Contender<'_> {
    let template = Mutex::new(template);
    Contender::new(System::Spacelet, move || {
        let mut template = template.lock().unwrap_or_else(PoisonError::into_inner);
        let requested = Instant::now();
        let sandbox = template.start()?;
        let ready = requested.elapsed();
        let result = run(&sandbox, job, requested)?;
        Ok(Started {
            times: Times {
                requested,
                clocks: vec![(COLD_BOOT, result)],
                phases: vec![
                    ("boot to guest-init", ready),
                    ("start Python and run", result - ready),
                ],
            },
            machine: Machine::Spacelet(sandbox.into()),
        })
    })
}

/// Starts an interpreter for `job` in `sandbox`, which is running already and keeps its page cache.
pub(crate) fn fresh_python(sandbox: Sandbox, job: &Job) -> Contender<'_> {
    Contender::new(System::Spacelet, move || {
        let requested = Instant::now();
        let output =
            sandbox.execute(&spacelet_vmm::Command::new("python3").args(["-c", job.code]))?;
        let elapsed = requested.elapsed();
        check(
            "a fresh python3",
            &[output.stdout, output.stderr].concat(),
            job.output,
        )?;
        Ok(without_machine(requested, elapsed))
    })
}

/// Runs `job` with `command`, a `spacelet run`, from that process's start to its exit.
pub(crate) fn whole_process(command: Command, job: &Job) -> Contender<'_> {
    let command = Mutex::new(command);
    Contender::new(System::Spacelet, move || {
        let mut command = command.lock().unwrap_or_else(PoisonError::into_inner);
        let requested = Instant::now();
        let output = command
            .stdin(Stdio::null())
            .output()
            .during("start `spacelet run`")?;
        let elapsed = requested.elapsed();
        let got = if output.status.success() {
            output.stdout
        } else {
            [format!("{}: ", output.status).into(), output.stderr].concat()
        };
        check("`spacelet run`", &got, job.output)?;
        Ok(without_machine(requested, elapsed))
    })
}

fn without_machine(requested: Instant, result: Duration) -> Started<'static> {
    Started {
        times: Times {
            requested,
            clocks: vec![(FIRST_RESULT, result)],
            phases: Vec::new(),
        },
        machine: Machine::Exited,
    }
}

/// The time from `requested` to the right result.
pub(crate) fn run(sandbox: &Sandbox, job: &Job, requested: Instant) -> Result<Duration> {
    let output = sandbox.run(&Program::code(job.language, job.code).timeout(RUN_TIMEOUT))?;
    let elapsed = requested.elapsed();
    let got = match output.outcome.status {
        Status::Exited(0) => [output.stdout, output.stderr].concat(),
        other => [format!("{other:?}: ").into(), output.stderr].concat(),
    };
    check(format_args!("Spacelet's {:?}", job.name), &got, job.output).map(|()| elapsed)
}
