//! Asks the user's own tools and files where packages come from.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, path, thread};

use super::config::{self, HostConfig};
use crate::base::{BASE, ROOT_DISK};
use crate::cache::Cache;
use crate::data::DATA;
use crate::dev::DEV;
use crate::recipe::packages::Manager;

const TOOL_TIMEOUT: Duration = Duration::from_secs(60);
const PRINT_PIP_DEFAULTS: &str =
    "from pip._internal.models.index import PyPI as i; print(i.simple_url, i.file_storage_domain)";

impl HostConfig {
    /// Collects the configuration of these managers. A missing tool or file is skipped.
    pub fn gather(managers: impl IntoIterator<Item = Manager>, cache: &Cache) -> Self {
        let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        };
        let mut host = Self {
            variables: env::vars_os().filter_map(text).collect(),
            ..Self::default()
        };
        for manager in managers {
            match manager {
                Manager::Apt => {
                    host.apt_sources = apt_sources();
                    host.apt_sources.extend(built_in_apt_sources(cache));
                }
                Manager::Pip => {
                    host.pip_config = output_of("python3", &["-m", "pip", "config", "list"])
                        .or_else(|| output_of("pip", &["config", "list"]))
                        .unwrap_or_default();
                    host.pip_defaults =
                        output_of("python3", &["-c", PRINT_PIP_DEFAULTS]).unwrap_or_default();
                }
                Manager::Npm => {
                    let arguments = ["config", "list", "--json", "--no-update-notifier"];
                    host.npm_config = output_of("npm", &arguments).unwrap_or_default();
                    let settings = config::npm(&host);
                    let home = host
                        .variables
                        .get("HOME")
                        .map(|home| format!("{home}/.npmrc"));
                    let files = [
                        settings.get("globalconfig"),
                        settings.get("userconfig").or(home.as_ref()),
                    ];
                    host.npmrc = files
                        .into_iter()
                        .filter_map(|path| fs::read_to_string(path?).ok())
                        .collect::<Vec<_>>()
                        .join("\n");
                }
            }
        }
        host
    }
}

fn apt_sources() -> Vec<String> {
    let mut paths: Vec<_> = fs::read_dir("/etc/apt/sources.list.d")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == "list" || extension == "sources")
        })
        .collect();
    paths.push("/etc/apt/sources.list".into());
    paths.sort();
    let mut texts: Vec<_> = paths
        .iter()
        .filter_map(|path| fs::read_to_string(path).ok())
        .collect();
    let uris: Vec<_> = texts
        .iter()
        .flat_map(|text| config::apt_uris(text))
        .collect();
    let mirror_lists = uris
        .iter()
        .filter_map(|uri| uri.strip_prefix("mirror+file:"));
    texts.extend(mirror_lists.filter_map(|path| fs::read_to_string(path).ok()));
    texts
}

/// The sources from which the built-in templates in `cache` were installed. No other image may
/// choose hosts, since steps can read the passwords of indexes.
fn built_in_apt_sources(cache: &Cache) -> impl Iterator<Item = String> {
    [BASE, DATA, DEV].into_iter().filter_map(|recipe| {
        let disk = path::absolute(cache.find(&recipe.key())?.path().join(ROOT_DISK)).ok()?;
        output_of(
            "unsquashfs",
            &["-cat", disk.to_str()?, "etc/apt/sources.list"],
        )
    })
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
