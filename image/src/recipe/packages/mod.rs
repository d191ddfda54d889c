//! The commands that install packages, and the names that they accept.

use super::shell::shell_argv;

/// A package manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Manager {
    /// Debian's.
    Apt,
    /// Python's.
    Pip,
    /// Node's.
    Npm,
}

impl Manager {
    /// Its key in a recipe.
    pub fn name(self) -> &'static str {
        match self {
            Self::Apt => "apt",
            Self::Pip => "pip",
            Self::Npm => "npm",
        }
    }

    /// The packages are the script's arguments, so no shell reads them.
    pub(super) fn argv(self, packages: &[String]) -> Vec<String> {
        let mut argv = shell_argv(match self {
            Self::Apt => include_str!("apt.sh"),
            Self::Pip => include_str!("pip.sh"),
            Self::Npm => include_str!("npm.sh"),
        });
        argv.push(self.name().to_owned());
        argv.extend_from_slice(packages);
        argv
    }
}

pub(super) fn check_names(packages: &[String]) -> Result<(), String> {
    if packages.is_empty() {
        return Err("no package is named".into());
    }
    packages.iter().try_for_each(|name| {
        if name.is_empty() {
            Err("a package's name is empty".into())
        } else if name.starts_with('-') {
            Err(format!(
                "{name:?} is an option, not a package; to pass options, use a run step"
            ))
        } else if name.contains(char::is_control) {
            Err(format!(
                "the package {name:?} holds a control character; use a list for several"
            ))
        } else {
            Ok(())
        }
    })
}

pub(super) fn check_python_module(name: &str) -> Result<(), String> {
    let is_identifier = |part: &str| {
        part.starts_with(|c: char| !c.is_numeric())
            && part.chars().all(|c| c.is_alphanumeric() || c == '_')
    };
    if name.split('.').all(is_identifier) {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a Python module; name it as `import` does, such as os.path"
    ))
}

pub(super) fn check_node_module(name: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./:~".contains(c);
    let rest = name.strip_prefix('@').unwrap_or(name);
    if rest.starts_with(|c| c != '-' && c != '.') && rest.chars().all(allowed) {
        return Ok(());
    }
    Err(format!(
        "{name:?} is not a Node module; name it as `require` does, with no version"
    ))
}
