//! `spacelet run --batch`: runs each line of a file on a private server, and prints the results.

mod defaults;
mod input;

use std::fs::File;
use std::io::{self, IsTerminal, Seek, Write};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::thread;

use futures_util::{StreamExt, stream};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::{Deserialize, Serialize};
use spacelet_emulator::BlockingWriter;
use spacelet_server::config::{Size, TemplateConfig};
use spacelet_server::report::{EXIT_INTERNAL, JsonLine};
use spacelet_server::v1::{Batch, BatchLine};
use spacelet_server::{Config, Server, Settings};
use tokio::sync::mpsc;

use super::arguments::Arguments;
use crate::console::say;
use crate::failure::{Context, Failure, Result, output_error_status};
use crate::host::{self, Host};
use crate::private::{self, PrivateServer};
use crate::{mounts, server};

const BAR_TEMPLATE: &str = "{bar:30} {pos}/{len} runs, {eta} left";
const COUNT_TEMPLATE: &str = "{pos} runs in {elapsed}";
const REDRAWS_PER_SECOND: u8 = 10;

/// What the outer process knows and the inner one can't find out. The runs come on standard input.
#[derive(Serialize, Deserialize)]
struct Task {
    defaults_json: String,
    /// Known if the runs are in a plain file.
    count: Option<u64>,
    shows_progress: bool,
}

#[derive(Default)]
struct Tally {
    succeeded: u64,
    failed: u64,
    not_run: u64,
}

pub fn main(arguments: &Arguments, file: &Path) -> Result<u8> {
    if spacelet_emulator::has_link() {
        let (settings, task, _link) = server::inner_settings(&arguments.mounts, drop)?;
        return run(settings, arguments, task);
    }
    arguments.template.builder()?;
    // It names the flag of a wrong rule.
    arguments.network.policy(&mut Default::default())?;
    let task = Task {
        defaults_json: serde_json::Value::from(defaults::from_arguments(arguments)?).to_string(),
        count: redirect_input(file).map_err(|error| Failure::unreadable(file, &error))?,
        // On a terminal the results show the progress, and a bar would be drawn between them.
        shows_progress: io::stderr().is_terminal() && !io::stdout().is_terminal(),
    };
    let mounts = mounts::open_all(&arguments.mounts)?;
    let PrivateServer {
        settings,
        data_folder: _data_folder,
        ..
    } = PrivateServer::new(config(arguments)?, mounts)?;
    match host::choose()? {
        Host::Native => run(settings, arguments, task),
        Host::Emulated(emulated) => server::run_emulated(&settings, &emulated, None, task),
    }
}

/// Makes `path` standard input, unless it is `-`. Returns the number of runs in a plain file.
fn redirect_input(path: &Path) -> io::Result<Option<u64>> {
    if path == Path::new("-") {
        return Ok(None);
    }
    let mut file = File::open(path)?;
    let mut count = None;
    // Reading a folder gives the error for it.
    if file.metadata()?.is_file() || file.metadata()?.is_dir() {
        count = Some(input::lines(&file).try_fold(0, |count, line| line.map(|_| count + 1))?);
        file.rewind()?;
    }
    rustix::stdio::dup2_stdin(&file)?;
    Ok(count)
}

fn config(arguments: &Arguments) -> Result<Config> {
    let mut config = private::default_config()?;
    let size = &arguments.template.size;
    let template = TemplateConfig {
        cpus: size.machine.cpus,
        memory: Size(size.machine.memory),
        disk: Size(size.disk),
        ..TemplateConfig::default()
    };
    config
        .templates
        .insert(arguments.template.name.clone(), template);
    private::default_profile(&mut config).allow = arguments.network.allow.clone();
    Ok(config)
}

fn run(settings: Settings, arguments: &Arguments, task: Task) -> Result<u8> {
    server::run(settings, async |server| {
        Ok(print_results(server, arguments, task).await)
    })?
}

async fn print_results(server: Arc<Server>, arguments: &Arguments, task: Task) -> Result<u8> {
    let defaults = serde_json::from_str(&task.defaults_json).context("set up the batch")?;
    let batch = Batch::of_first_key(server, defaults, arguments.batch.jobs)?;
    let (sender, mut runs) = mpsc::channel(1);
    let reader = thread::spawn(move || {
        for line in input::lines(io::stdin()) {
            let (number, line) = line?;
            if sender.blocking_send(input::parse(number, &line)).is_err() {
                break;
            }
        }
        io::Result::Ok(())
    });
    let mut lines = pin!(batch.run(stream::poll_fn(|context| runs.poll_recv(context))));
    let bar = progress_bar(&task)?;
    let mut tally = Tally::default();
    while let Some(line) = lines.next().await {
        match &line {
            BatchLine::Done => break,
            BatchLine::Result { result, .. } if result.ending.exit_code == 0 => {
                tally.succeeded += 1
            }
            BatchLine::Result { .. } => tally.failed += 1,
            BatchLine::Problem { index: Some(_), .. } => tally.not_run += 1,
            BatchLine::Problem { problem, .. } => return Err(Failure::internal(&problem.detail)),
        }
        let text = format!("{}\n", JsonLine(line));
        if let Err(error) = BlockingWriter(io::stdout()).write_all(text.as_bytes()) {
            return output_error_status(error);
        }
        bar.inc(1);
    }
    bar.finish_and_clear();
    if let Ok(read) = reader.join() {
        read.context("read the batch")?;
    }
    let Tally {
        succeeded,
        failed,
        not_run,
    } = tally;
    say(format_args!(
        "runs: {succeeded} succeeded, {failed} failed, {not_run} could not be carried out"
    ));
    Ok(if not_run == 0 { 0 } else { EXIT_INTERNAL })
}

fn progress_bar(task: &Task) -> Result<ProgressBar> {
    if !task.shows_progress {
        return Ok(ProgressBar::hidden());
    }
    // On the emulated host, standard error is a pipe to the terminal.
    let terminal = Box::new(console::Term::stderr());
    let target = ProgressDrawTarget::term_like_with_hz(terminal, REDRAWS_PER_SECOND);
    let template = task.count.map_or(COUNT_TEMPLATE, |_| BAR_TEMPLATE);
    let style = ProgressStyle::with_template(template).context("draw a progress bar")?;
    Ok(ProgressBar::with_draw_target(task.count, target).with_style(style))
}
