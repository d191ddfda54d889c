//! A real `spacelet serve`, and the requests to it that are timed.

use std::fs::{self, File};
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use spacelet_vmm::Language;
use tempfile::TempDir;
use ureq::Agent;

use crate::bench::Bench;
use crate::contender::{Contender, Machine, RunningGuest, Started, Times};
use crate::error::{During, Error, Result, check};
use crate::jobs::{Job, RUN_TIMEOUT};
use crate::samples::{FIRST_RESULT, RESTORE, System};
use crate::staging::temporary_folder;

/// Lets the server tear down the last sandbox, and replace a ready one that was taken.
const PAUSE_BETWEEN_REQUESTS: Duration = Duration::from_millis(150);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const LOG: &str = "log";

/// Dropping it kills the server, whose sandboxes end with it.
pub(crate) struct Server {
    child: Child,
    folder: TempDir,
    agent: Agent,
    url: String,
    authorization: String,
    template: String,
    has_pool: bool,
}

/// Dropping it removes the sandbox.
struct RemoteSandbox<'a> {
    server: &'a Server,
    path: String,
}

impl Server {
    /// With `has_pool` it keeps sandboxes ready, as it does by default.
    pub(crate) fn start(bench: &Bench, has_pool: bool) -> Result<Self> {
        let folder = temporary_folder(&bench.scratch)?;
        let config = folder.path().join("config.toml");
        fs::write(&config, config_text(bench, has_pool)).during("write the server's config")?;
        let log = File::create(folder.path().join(LOG)).during("make the server's log")?;
        let mut command = bench.own_command()?;
        command
            .args(["serve", "--listen", "127.0.0.1:0", "--config"])
            .arg(config)
            .env("SPACELET_DATA", folder.path().join("data"))
            .env_remove("SPACELET_API_KEY")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log);
        let agent = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_recv_response(Some(RUN_TIMEOUT))
            .max_idle_age(RUN_TIMEOUT)
            .build();
        let mut server = Self {
            child: command.spawn().during("start `spacelet serve`")?,
            folder,
            agent: agent.into(),
            url: String::new(),
            authorization: String::new(),
            template: bench.setup.template.clone(),
            has_pool,
        };
        server.wait_until_ready().map(|()| server)
    }

    /// Runs `job` with `POST /v1/run`.
    pub(crate) fn running<'a>(&'a self, job: &'a Job) -> Contender<'a> {
        let body = json!({
            "template": self.template,
            "language": language_name(job.language),
            "code": job.code,
        });
        self.contender(move || {
            let requested = Instant::now();
            let response = self.post("/v1/run", &body)?;
            let mut times = Times::until_now(requested, FIRST_RESULT);
            check_output(job, &response, response["exit_code"] == 0)?;
            if let Some(millis) = response["timings"]["restore_ms"].as_f64() {
                let restore = Duration::from_secs_f64(millis / 1000.0);
                times.clocks.insert(0, (RESTORE, restore));
            }
            Ok(Started {
                times,
                machine: Machine::Exited,
            })
        })
    }

    /// Creates a sandbox and a context, and runs `job` as the first cell.
    pub(crate) fn first_cell<'a>(&'a self, job: &'a Job) -> Contender<'a> {
        self.contender(move || {
            let requested = Instant::now();
            let sandbox = self.create_sandbox()?;
            let language = json!({"language": language_name(job.language)});
            let context = sandbox.post("contexts", &language)?;
            let cells = format!("contexts/{}/cells", context["id"]);
            let cell = sandbox.post(&cells, &json!({"code": job.code}))?;
            let times = Times::until_now(requested, FIRST_RESULT);
            check_output(job, &cell, cell["error"].is_null())?;
            Ok(sandbox.into_started(times))
        })
    }

    /// Runs `python3 -c` in a sandbox that is running, and has done so `earlier_runs` times.
    pub(crate) fn executing<'a>(&'a self, job: &'a Job, earlier_runs: u32) -> Contender<'a> {
        let body = json!({"command": ["python3", "-c", job.code]});
        self.contender(move || {
            let sandbox = self.create_sandbox()?;
            for _ in 0..earlier_runs {
                sandbox.post("exec", &body)?;
            }
            thread::sleep(PAUSE_BETWEEN_REQUESTS);
            let requested = Instant::now();
            let response = sandbox.post("exec", &body)?;
            let times = Times::until_now(requested, FIRST_RESULT);
            check_output(job, &response, response["exit_code"] == 0)?;
            Ok(sandbox.into_started(times))
        })
    }

    fn contender<'a>(&self, start: impl Fn() -> Result<Started<'a>> + Sync + 'a) -> Contender<'a> {
        let contender = Contender::new(System::Spacelet, move || {
            thread::sleep(PAUSE_BETWEEN_REQUESTS);
            let started = start()?;
            // The server's work after the response must not fall into another system's sample.
            thread::sleep(PAUSE_BETWEEN_REQUESTS);
            Ok(started)
        });
        contender.with_pool(self.has_pool)
    }

    fn create_sandbox(&self) -> Result<RemoteSandbox<'_>> {
        let sandbox = self.post("/v1/sandboxes", &json!({"template": self.template}))?;
        let id = sandbox["id"].as_str().unwrap_or_default();
        Ok(RemoteSandbox {
            server: self,
            path: format!("/v1/sandboxes/{id}"),
        })
    }

    fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let failure = |problem: String| Error::Server(format!("answered {path} with {problem}"));
        let (status, text) = self
            .agent
            .post(format!("{}{path}", self.url))
            .header("Authorization", &self.authorization)
            .send(body.to_string())
            .and_then(|mut response| Ok((response.status(), response.body_mut().read_to_string()?)))
            .map_err(|error| failure(format!("nothing ({error})")))?;
        match serde_json::from_str(&text) {
            Ok(value) if status.is_success() => Ok(value),
            _ => Err(failure(format!("{status}: {text:?}"))),
        }
    }

    /// Takes the key and the address from the server's first lines.
    fn wait_until_ready(&mut self) -> Result<()> {
        let deadline = Instant::now() + RUN_TIMEOUT;
        loop {
            let log = fs::read_to_string(self.folder.path().join(LOG)).unwrap_or_default();
            let word = |prefix| log.split_whitespace().find(|word| word.starts_with(prefix));
            if let (Some(key), Some(url)) = (word("spl_"), word("http://"))
                && let Ok(response) = self.agent.get(format!("{url}/readyz")).call()
                && response.status().is_success()
            {
                self.authorization = format!("Bearer {key}");
                self.url = url.into();
                return Ok(());
            }
            if !matches!(self.child.try_wait(), Ok(None)) || Instant::now() > deadline {
                let last_line = log.lines().last().unwrap_or_default();
                return Err(Error::Server(format!("did not start: {last_line:?}")));
            }
            thread::sleep(POLL_INTERVAL);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl<'a> RemoteSandbox<'a> {
    fn post(&self, path: &str, body: &Value) -> Result<Value> {
        self.server.post(&format!("{}/{path}", self.path), body)
    }

    fn into_started(self, times: Times) -> Started<'a> {
        Started {
            times,
            machine: Machine::Other(Box::new(self)),
        }
    }
}

impl RunningGuest for RemoteSandbox<'_> {
    fn check_alive(&self) -> Result<()> {
        self.post("exec", &json!({"command": ["true"]})).map(drop)
    }
}

impl Drop for RemoteSandbox<'_> {
    fn drop(&mut self) {
        let Server { agent, url, .. } = self.server;
        let _ = agent
            .delete(format!("{url}{}", self.path))
            .header("Authorization", &self.server.authorization)
            .call();
    }
}

/// The defaults, but for the template's size. The scratch folder may have less room than a sandbox
/// reserves, so the disk is overcommitted.
fn config_text(bench: &Bench, has_pool: bool) -> String {
    let setup = bench.setup;
    let ready = if has_pool { "" } else { "ready = 0" };
    format!(
        "[limits]\ndisk = \"8T\"\n{ready}\n\
         [templates.{:?}]\ncpus = {}\nmemory = \"{}B\"\ndisk = \"{}B\"\n",
        setup.template, setup.cpus, setup.memory, setup.disk
    )
}

fn check_output(job: &Job, response: &Value, has_succeeded: bool) -> Result<()> {
    let got = match response["stdout"].as_str() {
        Some(stdout) if has_succeeded => stdout.to_owned(),
        _ => response.to_string(),
    };
    let what = format_args!("the server's {:?}", job.name);
    check(what, got.as_bytes(), job.output)
}

pub(crate) fn language_name(language: Language) -> String {
    format!("{language:?}").to_lowercase()
}
