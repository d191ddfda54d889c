//! The operator's settings: a TOML file, and variables that override it.
#![allow(missing_docs, reason = "docs/server.md describes each key")]

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::{self, Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use serde::{Deserialize, Serialize};
use spacelet_vmm::{CpuBaseline, Jail, Mirror};

use crate::problem::{Code, Result};
use crate::{host_memory, units, user_files};

/// Where a server listens unless it is told otherwise.
pub const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 7820);
/// The template of a request that names none.
pub const DEFAULT_TEMPLATE: &str = "base";
/// The profile of the first key.
pub const DEFAULT_PROFILE: &str = "default";

#[derive(Clone, derive_more::Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub listen: SocketAddr,
    /// The folder of keys, records, volumes and saved sandboxes.
    pub data: Option<PathBuf>,
    /// With `blobs`, this makes the server one of a cluster. It may have a password.
    #[debug(skip)]
    pub database: Option<String>,
    pub blobs: Option<String>,
    pub cluster: ClusterConfig,
    pub cpu_baseline: Option<CpuBaseline>,
    /// Whether keys may build and remove templates.
    pub allow_builds: bool,
    /// Each is `[REGISTRY=]HOST`.
    pub registry_mirrors: Vec<String>,
    /// Whether every template that has been built is offered to the first key, which may share it.
    pub offer_built: Option<bool>,
    pub tls: Option<Tls>,
    pub limits: Limits,
    pub templates: BTreeMap<String, TemplateConfig>,
    pub profiles: BTreeMap<String, ProfileConfig>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// Only a server with `database` and `blobs` uses these.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClusterConfig {
    /// Where the other servers reach this one.
    pub listen: Option<SocketAddr>,
    pub lease: Time,
    /// This machine's copies of what is not in use.
    pub cache: Size,
    /// How long a save, a template or a volume counts as in use.
    pub idle: Time,
    /// How long a blob is kept once nothing names it.
    pub keep_unused: Time,
}

/// Limits for the whole server.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub running: NonZeroU32,
    /// The sum of the running sandboxes' sizes.
    pub memory: Option<Size>,
    /// What saves and volumes take, plus the disk and memory sizes of the running sandboxes.
    pub disk: Option<Size>,
    /// Sandboxes that are restored ahead of their requests, over all templates.
    pub ready: u32,
    /// Sandboxes that wait for another single run after a rewind.
    pub rewound: u32,
    /// Builds that run at once.
    pub builds: NonZeroU32,
    /// Templates that are kept open, each size counted apart.
    pub open_templates: usize,
    /// A template is closed when no sandbox has started from it for this long.
    pub template_idle: Time,
    pub snapshot_cache: Size,
    pub build_cache: Size,
    pub queue: u32,
    pub queue_wait: Time,
    pub body: Size,
    pub connections: NonZeroU32,
    /// This limit and the two disk rates apply to each sandbox.
    pub cpu_percent: Option<NonZeroU32>,
    pub disk_rate: Option<Size>,
    pub disk_requests: Option<NonZeroU64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TemplateConfig {
    /// The library's template, by default the one of the same name.
    pub from: Option<String>,
    pub cpus: u8,
    pub memory: Size,
    pub disk: Size,
    pub pool: usize,
}

/// Quotas and defaults, which apply to each key that has this profile.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProfileConfig {
    pub running: Option<NonZeroU32>,
    pub sandboxes: usize,
    pub snapshots: usize,
    pub volumes: usize,
    /// Tags count too, where they name different builds.
    pub templates: usize,
    /// Builds that have not ended.
    pub builds: usize,
    /// The largest sizes that a request may choose.
    pub max_cpus: u8,
    pub max_memory: Size,
    pub max_disk: Size,
    /// Whether a sandbox's ports may be open to clients without its token.
    pub public_ports: bool,
    /// The key's share of `limits.disk`, by default three quarters.
    pub disk: Option<Size>,
    pub requests_per_second: NonZeroU32,
    pub timeout: Time,
    pub max_timeout: Time,
    pub idle_timeout: Option<Time>,
    pub retention: Option<Time>,
    /// The rules of a sandbox whose request names none.
    pub allow: Vec<String>,
    /// A policy file. Without one, requests may allow any public address.
    pub ceiling: Option<PathBuf>,
}

/// Bytes, written like `512M`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(pub u64);

/// A duration, written like `30s`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Time(pub Duration);

impl Default for Config {
    fn default() -> Self {
        let templates = [DEFAULT_TEMPLATE, "data"].map(|name| (name.into(), Default::default()));
        Self {
            listen: DEFAULT_ADDRESS,
            data: None,
            database: None,
            blobs: None,
            cluster: ClusterConfig::default(),
            cpu_baseline: None,
            allow_builds: false,
            registry_mirrors: Vec::new(),
            offer_built: None,
            tls: None,
            limits: Limits::default(),
            templates: templates.into(),
            profiles: [(DEFAULT_PROFILE.into(), ProfileConfig::default())].into(),
        }
    }
}

impl Default for ClusterConfig {
    fn default() -> Self {
        Self {
            listen: None,
            lease: Time(Duration::from_secs(30)),
            cache: Size(32 << 30),
            idle: Time(Duration::from_secs(600)),
            keep_unused: Time(Duration::from_secs(3600)),
        }
    }
}

impl ClusterConfig {
    pub(crate) fn check(&self) -> Result<()> {
        for (name, time, min_seconds) in [
            ("lease", self.lease, 6),
            ("idle", self.idle, 1),
            ("keep_unused", self.keep_unused, 1),
        ] {
            if time.0.as_secs() < min_seconds {
                return Err(Code::Invalid
                    .because(format!("cluster.{name} must be at least {min_seconds}s")));
            }
        }
        Ok(())
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            running: const { NonZeroU32::new(100).unwrap() },
            memory: None,
            disk: None,
            ready: 8,
            rewound: 16,
            builds: const { NonZeroU32::new(2).unwrap() },
            open_templates: 16,
            template_idle: Time(Duration::from_secs(600)),
            snapshot_cache: Size(32 << 30),
            build_cache: Size(32 << 30),
            queue: 100,
            queue_wait: Time(Duration::from_secs(30)),
            body: Size(8 << 20),
            connections: const { NonZeroU32::new(4096).unwrap() },
            cpu_percent: None,
            disk_rate: None,
            disk_requests: None,
        }
    }
}

impl Default for TemplateConfig {
    fn default() -> Self {
        Self {
            from: None,
            cpus: 1,
            memory: Size(512 << 20),
            disk: Size(4 << 30),
            pool: 0,
        }
    }
}

impl Default for ProfileConfig {
    fn default() -> Self {
        Self {
            running: None,
            sandboxes: 1000,
            snapshots: 100,
            volumes: 100,
            templates: 1000,
            builds: 100,
            max_cpus: 8,
            max_memory: Size(8 << 30),
            max_disk: Size(64 << 30),
            public_ports: false,
            disk: None,
            requests_per_second: const { NonZeroU32::new(1000).unwrap() },
            timeout: Time(Duration::from_secs(300)),
            max_timeout: Time(Duration::from_secs(24 * 3600)),
            idle_timeout: None,
            retention: None,
            allow: Vec::new(),
            ceiling: None,
        }
    }
}

impl Config {
    /// Reads the file, if there is one, and then this process's variables.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let config = match file {
            Some(path) => {
                let unreadable = |error| user_files::unreadable(path, &error);
                let text = fs::read_to_string(path).map_err(unreadable)?;
                let absolute = path::absolute(path).map_err(unreadable)?;
                Self::parse(&text, absolute.parent().unwrap_or(&absolute))
                    .map_err(|cause| Code::Invalid.because(format!("{path:?}, {cause}")))?
            }
            None => Self::default(),
        };
        let variables = env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        config
            .overridden(variables)
            .map_err(|cause| Code::Invalid.because(cause))
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        let mut config: Self = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start));
            let line = before.unwrap_or_default().matches('\n').count() + 1;
            format!(
                "line {line}: {}",
                error.message().trim().replace('\n', "; ")
            )
        })?;
        let lists_templates = text
            .parse::<toml::Table>()
            .is_ok_and(|table| table.contains_key("templates"));
        config
            .offer_built
            .get_or_insert(config.allow_builds || !lists_templates);
        config.profiles.entry(DEFAULT_PROFILE.into()).or_default();
        let ceilings = config
            .profiles
            .values_mut()
            .filter_map(|profile| profile.ceiling.as_mut());
        let tls = config
            .tls
            .iter_mut()
            .flat_map(|tls| [&mut tls.certificate, &mut tls.key]);
        for path in ceilings.chain(tls).chain(&mut config.data) {
            *path = folder.join(&path);
        }
        Ok(config)
    }

    /// `SPACELET_LIMITS_QUEUE` sets `limits.queue`, and so on.
    fn overridden(self, variables: impl Iterator<Item = (String, String)>) -> Result<Self, String> {
        let mut tree = serde_json::to_value(self).map_err(|error| error.to_string())?;
        let mut applied = Vec::new();
        for (name, text) in variables.filter(|(_, text)| !text.is_empty()) {
            let Some(key) = name.strip_prefix("SPACELET_").map(str::to_lowercase) else {
                continue;
            };
            match key.split_once('_') {
                Some((table @ ("tls" | "cluster"), key)) => tree[table][key] = text.into(),
                Some(("limits", key @ ("queue_wait" | "template_idle"))) => {
                    tree["limits"][key] = text.into()
                }
                Some(("limits", key)) => {
                    tree["limits"][key] = text.parse::<u64>().map_or(text.into(), Into::into);
                }
                _ if matches!(
                    &*key,
                    "listen" | "data" | "database" | "blobs" | "cpu_baseline"
                ) =>
                {
                    tree[&key] = text.into()
                }
                _ => continue,
            }
            applied.push(name);
        }
        serde_json::from_value(tree).map_err(|error| format!("{}: {error}", applied.join(" or ")))
    }

    pub(crate) fn mirrors(&self) -> Result<Vec<Mirror>> {
        let parse = |text: &String| text.parse().map_err(|error| Code::Invalid.because(error));
        self.registry_mirrors.iter().map(parse).collect()
    }

    /// Adds the limits for each sandbox to `jail`.
    pub(crate) fn limit_jail(&self, mut jail: Jail) -> Result<Jail> {
        if let Some(Size(0)) = self.limits.disk_rate {
            return Err(Code::Invalid.because("limits.disk_rate is 0; leave it out for no limit"));
        }
        jail.disk_bytes_per_second = self
            .limits
            .disk_rate
            .and_then(|rate| NonZeroU64::new(rate.0));
        jail.disk_requests_per_second = self.limits.disk_requests;
        jail.cpu_percent = self.limits.cpu_percent;
        Ok(jail)
    }

    /// `server` in `$SPACELET_HOME`, or else `spacelet/server` in the user's XDG data folder.
    pub fn data_folder(&self) -> Result<PathBuf> {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        let user_folder = || {
            let xdg_folder = variable("XDG_DATA_HOME").filter(|folder| folder.is_absolute());
            Some(
                xdg_folder
                    .or(Some(env::home_dir()?.join(".local/share")))?
                    .join("spacelet"),
            )
        };
        self.data
            .clone()
            .or_else(|| {
                Some(
                    variable("SPACELET_HOME")
                        .or_else(user_folder)?
                        .join("server"),
                )
            })
            .and_then(|folder| path::absolute(folder).ok())
            .ok_or_else(|| Code::Invalid.because("the data folder is unknown; set SPACELET_DATA"))
    }
}

impl Limits {
    /// The memory limit in bytes. The default is all that this process may use.
    pub fn memory(&self) -> u64 {
        self.memory.map_or_else(host_memory::usable, |size| size.0)
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        units::size(&text).map(Self)
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        format!("{}B", size.0)
    }
}

impl TryFrom<String> for Time {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        units::duration(&text).map(|time| Self(time.min(CENTURY)))
    }
}

impl From<Time> for String {
    fn from(time: Time) -> Self {
        format!("{}s", time.0.as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_for_each_sandbox_reach_its_jail() {
        let jail = |limits| {
            Config::parse(&format!("limits = {{ {limits} }}"), Path::new("/"))
                .unwrap()
                .limit_jail(Jail::default())
        };
        let limited = jail("cpu_percent = 50, disk_rate = '2K', disk_requests = 9")
            .ok()
            .unwrap();
        let rates = [
            limited.disk_bytes_per_second,
            limited.disk_requests_per_second,
        ];
        assert_eq!(
            (limited.cpu_percent, rates),
            (NonZeroU32::new(50), [2048, 9].map(NonZeroU64::new))
        );
        assert!(jail("disk_rate = '0B'").is_err());
    }

    #[test]
    fn variables_beat_the_file_whose_paths_start_at_its_folder() {
        let text = "data = 'd'\nlimits = { queue = 1, body = '1K' }";
        let variables = [
            ("LIMITS_QUEUE", "7"),
            ("LIMITS_QUEUE_WAIT", "5"),
            ("LISTEN", "[::1]:1"),
            ("HOME", "x"),
        ];
        let variables = variables.map(|(name, value)| (format!("SPACELET_{name}"), value.into()));
        let config = Config::parse(text, Path::new("/etc")).unwrap();
        let Config {
            listen,
            data,
            limits,
            ..
        } = config.overridden(variables.into_iter()).unwrap();
        assert_eq!((listen.port(), data), (1, Some("/etc/d".into())));
        assert_eq!(
            (limits.queue, limits.queue_wait.0.as_secs(), limits.body.0),
            (7, 5, 1024)
        );
    }
}
