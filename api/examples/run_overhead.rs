//! Measures what `POST /v1/run` adds to the library's first result. The two are timed alternately.
//!
//! Usage: `spacelet with-kvm --counted -- run_overhead PATH_OF_SPACELET`

use std::error::Error;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use spacelet_vmm::{Language, Program, Template};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const KEY: &str = "a-key-for-this-benchmark";
const CODE: &str = "print(1+1)";
const WARM_UPS: usize = 5;
const SAMPLES: usize = 40;
/// Long enough for a teardown, so that no sample pays for the one before.
const PAUSE: Duration = Duration::from_millis(100);

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn main() -> Result<()> {
    let binary = env::args_os().nth(1).ok_or("give the path of spacelet")?;
    let template = Template::open("base")?;
    let folder = tempfile::tempdir_in("/dev/shm")?;
    let log = folder.path().join("log");
    let mut server = Command::new(binary)
        .args(["serve", "--listen", "127.0.0.1:0"])
        .env("SPACELET_API_KEY", KEY)
        .env("SPACELET_LIMITS_READY", "0")
        .env("SPACELET_DATA", folder.path())
        .stderr(File::create(&log)?)
        .spawn()
        .map(KillOnDrop)?;
    let mut client = BufReader::new(TcpStream::connect(wait_for_address(&mut server, &log)?)?);

    let mut library = Vec::new();
    let mut http = Vec::new();
    for _ in 0..WARM_UPS + SAMPLES {
        thread::sleep(PAUSE);
        library.push(time_library_run(&template)?);
        thread::sleep(PAUSE);
        http.push(time_server_run(&mut client)?);
    }
    let [library, http] = [library, http].map(|mut samples| {
        let samples = &mut samples[WARM_UPS..];
        samples.sort();
        samples[SAMPLES / 2].as_secs_f64() * 1000.0
    });
    let clock = env::var("SPACELET_CLOCK").unwrap_or("native".into());
    println!("medians of {SAMPLES}, in {clock} time");
    println!(
        "library       {library:.3} ms\nPOST /v1/run  {http:.3} ms\nadded         {:.3} ms",
        http - library
    );
    Ok(())
}

fn wait_for_address(server: &mut KillOnDrop, log: &Path) -> Result<String> {
    loop {
        let text = fs::read_to_string(log)?;
        let address = text
            .lines()
            .find_map(|line| Some(line.split_once("http://")?.1));
        match address {
            Some(address) if text.contains("\"ready\"") => return Ok(address.into()),
            _ if server.0.try_wait()?.is_some() => return Err(text.into()),
            _ => thread::sleep(PAUSE),
        }
    }
}

fn time_library_run(template: &Template) -> Result<Duration> {
    let start = Instant::now();
    let sandbox = template.sandbox().language(Language::Python).start()?;
    let output = sandbox.run(&Program::code(Language::Python, CODE))?;
    let elapsed = start.elapsed();
    assert_eq!(output.stdout, b"2\n");
    Ok(elapsed)
}

/// From the request's first byte to the response's last, on a connection that is open already.
fn time_server_run(client: &mut BufReader<TcpStream>) -> Result<Duration> {
    let body = format!(r#"{{"code": "{CODE}"}}"#);
    let request = format!(
        "POST /v1/run HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let start = Instant::now();
    client.get_mut().write_all(request.as_bytes())?;
    let mut length = 0;
    for line in client.by_ref().lines() {
        match line?.split_once(": ") {
            Some(("content-length", value)) => length = value.parse()?,
            None if length > 0 => break,
            _ => {}
        }
    }
    let mut response = vec![0; length];
    client.read_exact(&mut response)?;
    let elapsed = start.elapsed();
    let response: serde_json::Value = serde_json::from_slice(&response)?;
    assert_eq!(response["stdout"], "2\n", "{response}");
    Ok(elapsed)
}
