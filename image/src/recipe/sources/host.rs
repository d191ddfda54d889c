//! Asks the user's own tools and files where packages come from.

use std::ffi::OsString;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use super::config::{self, HostConfig};

const TOOL_TIMEOUT: Duration = Duration::from_secs(60);

impl HostConfig {
    /// Collects this user's configuration. A missing tool or file is skipped.
    pub fn gather() -> Self {
        let text = |(name, value): (OsString, OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let npm_arguments = ["config", "list", "--json", "--no-update-notifier"];
        let mut host = Self {
            variables: env::vars_os().filter_map(text).collect(),
            pip_config: output_of("python3", &["-m", "pip", "config", "list"])
                .or_else(|| output_of("pip", &["config", "list"]))
                .unwrap_or_default(),
            npm_config: output_of("npm", &npm_arguments).unwrap_or_default(),
            npmrc: String::new(),
        };
        let settings = config::npm(&host);
        let in_home = host
            .variables
            .get("HOME")
            .map(|home| format!("{home}/.npmrc"));
        let files = [
            settings.get("globalconfig"),
            settings.get("userconfig").or(in_home.as_ref()),
        ];
        let texts = files
            .into_iter()
            .filter_map(|path| fs::read_to_string(path?).ok());
        host.npmrc = Vec::from_iter(texts).join("\n");
        host
    }

    /// Only the variables that name root certificates, so no index and no password.
    pub fn only_certificates() -> Self {
        let variable = |name: &str| Some((name.to_owned(), env::var(name).ok()?));
        Self {
            variables: config::CERTIFICATE_VARIABLES
                .into_iter()
                .filter_map(variable)
                .collect(),
            ..Self::default()
        }
    }
}

/// A tool's output, if it succeeds in time.
fn output_of(program: &str, arguments: &[&str]) -> Option<String> {
    // In a project's folder, Python would import that project's files, and npm read its settings.
    let mut child = Command::new(program)
        .args(arguments)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .ok()?;
    let mut stdout = child.stdout.take()?;
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut text = String::new();
        sender
            .send(stdout.read_to_string(&mut text).map(|_| text))
            .ok();
    });
    let text = receiver.recv_timeout(TOOL_TIMEOUT).ok();
    if text.is_none() {
        child.kill().ok();
    }
    let succeeded = child.wait().ok()?.success();
    text?.ok().filter(|_| succeeded)
}
