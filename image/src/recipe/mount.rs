//! What `RUN --mount` gives a step.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::copy::Copy;
use super::location::Location;
use super::text::suggest;

const OPTIONS: [&str; 14] = [
    "type",
    "target",
    "source",
    "from",
    "id",
    "env",
    "readonly",
    "readwrite",
    "required",
    "sharing",
    "mode",
    "uid",
    "gid",
    "size",
];

/// Something that a step sees only while it runs.
#[derive(Clone, Debug)]
pub struct Mount {
    /// An absolute path. Only a secret that is given as a variable has none.
    pub target: Option<String>,
    /// What is there.
    pub kind: MountKind,
    /// Whether the step may not write to it.
    pub is_read_only: bool,
}

/// The types of `--mount`.
#[derive(Clone, Debug)]
pub enum MountKind {
    /// A file or a folder of the context, a stage or an image. Changes to it are discarded.
    Bind(Box<Copy>),
    /// A folder that is kept from build to build.
    Cache {
        /// Mounts with the same id share the folder.
        id: String,
        /// Those of the folder when it is new.
        permissions: Permissions,
        /// What the folder holds when it is new.
        initial_files: Option<Box<Copy>>,
    },
    /// An empty folder in memory.
    Tmpfs {
        /// In bytes.
        size: Option<u64>,
    },
    /// A value that the build is given, and that no layer keeps.
    Secret {
        /// The name under which the build is given it.
        id: String,
        /// The variable that holds it.
        variable: Option<String>,
        /// Those of its file.
        permissions: Permissions,
        /// Whether the build fails without it.
        is_required: bool,
    },
}

/// A mode and an owner.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Permissions {
    /// The permission bits.
    pub mode: u16,
    /// The user's number.
    pub uid: u32,
    /// The group's number.
    pub gid: u32,
}

/// The options of one `--mount`, each under its usual name.
pub(super) struct MountOptions(BTreeMap<&'static str, String>);

impl MountOptions {
    /// Reads `NAME=VALUE` pairs with commas between them.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut options = BTreeMap::new();
        for option in text.split(',').filter(|option| !option.is_empty()) {
            let (written, value) = option.split_once('=').unwrap_or((option, "true"));
            let written = written.to_ascii_lowercase();
            let usual = match written.as_str() {
                "dst" | "destination" => "target",
                "src" => "source",
                "ro" => "readonly",
                "rw" => "readwrite",
                other => other,
            };
            let name = OPTIONS
                .into_iter()
                .find(|known| *known == usual)
                .ok_or_else(|| {
                    format!(
                        "--mount has no option {written:?}; {}",
                        suggest(usual, &OPTIONS)
                    )
                })?;
            options.insert(name, value.to_owned());
        }
        Ok(Self(options))
    }

    /// `absolute` resolves a path against the working folder. An optional SSH agent gives no mount.
    pub fn to_mount(
        &self,
        absolute: impl Fn(&str) -> Result<String, String>,
        location: &Location,
    ) -> Result<Option<Mount>, String> {
        let kind = self.get("type").unwrap_or("bind").to_ascii_lowercase();
        let mut target = self.get("target").map(absolute).transpose()?;
        let files = || {
            let source = self.get("source").unwrap_or(".");
            Box::new(Copy::for_mount(source, self.get("from"), location))
        };
        let kind = match (kind.as_str(), &target) {
            ("bind" | "cache" | "tmpfs", None) => {
                return Err(format!("--mount=type={kind} needs a target"));
            }
            ("bind", _) => MountKind::Bind(files()),
            ("cache", Some(target)) => MountKind::Cache {
                id: self.get("id").unwrap_or(target).into(),
                permissions: self.permissions(0o755)?,
                initial_files: self.get("from").map(|_| files()),
            },
            ("tmpfs", _) => MountKind::Tmpfs {
                size: self.get("size").map(parse_size).transpose()?,
            },
            ("secret", _) => {
                let file_name = target.as_deref().and_then(|path| path.rsplit('/').next());
                let id = self.get("id").or(self.get("source")).or(file_name);
                let id = id.ok_or("--mount=type=secret needs an id")?.to_owned();
                let variable = self.get("env").map(str::to_owned);
                if variable.is_none() {
                    let name = id.rsplit('/').next().unwrap_or_default();
                    target.get_or_insert(format!("/run/secrets/{name}"));
                }
                MountKind::Secret {
                    id,
                    variable,
                    permissions: self.permissions(0o400)?,
                    is_required: self.flag("required")? == Some(true),
                }
            }
            ("ssh", _) if self.flag("required")? != Some(true) => return Ok(None),
            ("ssh", _) => {
                return Err("a build has no SSH agent; give the step a key as a secret".into());
            }
            _ => {
                let hint = suggest(&kind, &["bind", "cache", "secret", "ssh", "tmpfs"]);
                return Err(format!("--mount has no type {kind:?}; {hint}"));
            }
        };
        if target.as_deref() == Some("/") {
            return Err("the target of a mount can't be /".into());
        }
        let is_writable = self.flag("readwrite")?;
        let is_read_only = self.flag("readonly")?.or(is_writable.map(|flag| !flag));
        Ok(Some(Mount {
            is_read_only: is_read_only.unwrap_or(matches!(
                kind,
                MountKind::Bind(_) | MountKind::Secret { .. }
            )),
            target,
            kind,
        }))
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.0
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    fn flag(&self, name: &str) -> Result<Option<bool>, String> {
        self.get(name)
            .map(|value| parse_flag(name, value))
            .transpose()
    }

    fn permissions(&self, default_mode: u16) -> Result<Permissions, String> {
        let number = |name: &str, radix, max, default| {
            let Some(text) = self.get(name) else {
                return Ok(default);
            };
            let number = u32::from_str_radix(text, radix)
                .ok()
                .filter(|&number| number <= max);
            number.ok_or_else(|| format!("the {name} {text:?} of a mount is not a valid number"))
        };
        Ok(Permissions {
            mode: number("mode", 8, 0o7777, default_mode.into())? as u16,
            uid: number("uid", 10, u32::MAX - 1, 0)?,
            gid: number("gid", 10, u32::MAX - 1, 0)?,
        })
    }
}

/// A value of an option that is on or off. An option that is given without a value is on.
pub(super) fn parse_flag(name: &str, value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "" | "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => Err(format!("{name} must be true or false")),
    }
}

/// Bytes, or a number of KiB, MiB or GiB such as `64m`.
fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.to_ascii_lowercase();
    let digits = lower.trim_end_matches(char::is_alphabetic);
    let unit = match lower[digits.len()..].trim_end_matches(['i', 'b']) {
        "" => Some(1),
        "k" => Some(1 << 10),
        "m" => Some(1 << 20),
        "g" => Some(1 << 30),
        _ => None,
    };
    let size = || digits.parse::<u64>().ok()?.checked_mul(unit?);
    size().ok_or_else(|| format!("the size {text:?} of a mount must be a number, such as 64m"))
}
