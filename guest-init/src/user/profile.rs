//! Who programs run as by default, where, and with which variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs, io};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use spacelet_protocol::service::Environment;
use spacelet_protocol::{BUILD_VARIABLE, HOME, SETTINGS_FILE, Settings};

use super::account::Account;
use super::certificates::{AUTHORITY_FILE, bundle_path};
use crate::console::fatal;
use crate::error::{Context, Error, Result};
use crate::files::{RUNTIME_FOLDER, make_folder, os_str};
use crate::mutex::lock;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A link to the working folder. The template `data` saves charts through it.
const WORKING_FOLDER_LINK: &str = "/run/spacelet/workdir";

static CURRENT: Mutex<Option<Arc<Profile>>> = Mutex::new(None);

pub struct Profile {
    pub settings: Settings,
    /// The template's account, whose `folder` is the working folder.
    pub account: Account,
    search_path: OsString,
    ca_bundle: &'static str,
}

pub fn is_building() -> bool {
    env::var_os(BUILD_VARIABLE).is_some()
}

pub fn current() -> Arc<Profile> {
    lock(&CURRENT)
        .clone()
        .unwrap_or_else(|| fatal("no account is set up"))
}

/// Applies the root disk's settings.
pub fn set_up() -> Result<()> {
    if is_building() {
        return apply(Settings {
            user: Some("0".into()),
            folder: Some("/".into()),
            ..Settings::default()
        });
    }
    apply(match fs::read(SETTINGS_FILE) {
        Ok(bytes) => Settings::from_file(&bytes)
            .ok_or_else(|| io::Error::other("it is damaged, or from a later release"))
            .context(format_args!("read {SETTINGS_FILE}"))?,
        Err(_) => Settings::default(),
    })?;
    make_folder(RUNTIME_FOLDER)?;
    let _ = fs::remove_file(WORKING_FOLDER_LINK);
    symlink(&current().account.folder, WORKING_FOLDER_LINK)
        .context(format_args!("make {WORKING_FOLDER_LINK}"))
}

/// Replaces the current profile. The calling thread joins the account's groups, which make no
/// difference to root, so that its children and new threads inherit them.
pub fn apply(settings: Settings) -> Result<()> {
    let mut account = match &settings.user {
        Some(name) => Account::find(name)?,
        None => Account::ensure_default()?,
    };
    account.join_groups()?;
    let variable = |name| variable(&settings, name);
    if let Some(home) = variable("HOME") {
        account.home = home.into();
    }
    let has_home = account.home.is_dir() && account.home.parent().is_some();
    account.folder = match &settings.folder {
        Some(folder) => Path::new("/").join(folder).components().collect(),
        None if has_home => account.home.clone(),
        None => HOME.into(),
    };
    ensure_working_folder(&account)?;
    if let Some(path) = variable("PATH").filter(|_| !is_building()) {
        set_login_shell_path(path);
    }
    let default_path = format!(
        "{}:{SYSTEM_PATH}",
        account.home.join(".local/bin").display()
    );
    let profile = Profile {
        search_path: variable("PATH").unwrap_or(&default_path).into(),
        ca_bundle: bundle_path(),
        settings,
        account,
    };
    *lock(&CURRENT) = Some(Arc::new(profile));
    Ok(())
}

fn variable<'a>(settings: &'a Settings, wanted: &str) -> Option<&'a str> {
    let (_, value) = settings.env.iter().rfind(|(name, _)| name == wanted)?;
    Some(value)
}

/// Programs and their files go in the working folder, so outside a build the account must be able
/// to write to it.
fn ensure_working_folder(account: &Account) -> Result<()> {
    let Account {
        folder,
        credentials,
        ..
    } = account;
    let can_write = || accessat(CWD, folder, Access::WRITE_OK, AtFlags::EACCESS).is_ok();
    if folder.is_dir() && (is_building() || credentials.impersonate(can_write)) {
        return Ok(());
    }
    fs::create_dir_all(folder)
        .and_then(|()| credentials.take_ownership(folder))
        .context(format_args!("make the working folder {folder:?}"))
}

/// `/etc/profile` overwrites `PATH`, and then runs the scripts in `/etc/profile.d` if that exists.
fn set_login_shell_path(path: &str) {
    let script = format!("export PATH='{}'\n", path.replace('\'', r"'\''"));
    let _ = fs::write("/etc/profile.d/00-spacelet.sh", script);
}

impl Profile {
    /// Finds an account. An empty name means the template's account.
    pub fn find_account(&self, name: &str) -> Result<Account> {
        if name.is_empty() || name == self.account.name {
            Ok(self.account.clone())
        } else {
            Account::find(name)
        }
    }

    pub fn is_default_account(&self, account: &Account) -> bool {
        account.name == self.account.name && account.credentials.gid == self.account.credentials.gid
    }

    /// Gives `command` the variables of `account`, and then the resolved `environment`.
    pub fn customize(&self, command: &mut Command, account: &Account, environment: &Environment) {
        if !self.is_default_account(account) {
            command
                .env("HOME", &account.home)
                .env("LOGNAME", &account.name)
                .env("USER", &account.name);
        }
        command
            .current_dir(os_str(&environment.folder))
            .env("PWD", os_str(&environment.folder))
            .envs(
                environment
                    .env
                    .iter()
                    .map(|(name, value)| (os_str(name), os_str(value))),
            );
    }

    /// The first of `names` that is in the image's `PATH`.
    pub fn require_program(&self, names: &[&str]) -> Result<PathBuf> {
        names
            .iter()
            .find_map(|name| self.find(name))
            .ok_or_else(|| {
                let action = format!("find {} in this template", names.join(" or "));
                Error::new(action, Errno::NOENT)
            })
    }

    /// bash, or where the image has none, the shell that it does have.
    pub fn shell(&self) -> Result<PathBuf> {
        let bin_sh = || Some(PathBuf::from("/bin/sh")).filter(|path| is_executable(path));
        self.require_program(&["bash", "sh"])
            .or_else(|error| bin_sh().ok_or(error))
    }

    /// A program in the working folder, with the default environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let Account {
            name, home, folder, ..
        } = &self.account;
        let mut command = Command::new(program);
        command
            .current_dir(folder)
            .env_clear()
            .env("HOME", home)
            .env("PATH", &self.search_path)
            .env("SHELL", self.shell().unwrap_or_else(|_| "/bin/sh".into()))
            .envs([
                ("LANG", "C.UTF-8"),
                ("LOGNAME", name),
                ("REQUESTS_CA_BUNDLE", self.ca_bundle),
                ("SSL_CERT_FILE", self.ca_bundle),
                ("USER", name),
            ]);
        // Most builds of Node have their own roots. They warn if this file is missing.
        if Path::new(AUTHORITY_FILE).exists() {
            command.env("NODE_EXTRA_CA_CERTS", AUTHORITY_FILE);
        }
        command
            .envs(self.settings.env.iter().map(|(name, value)| (name, value)))
            .env("PWD", folder);
        command
    }

    /// The template's own value for a variable.
    pub fn variable(&self, name: &str) -> Option<&str> {
        variable(&self.settings, name)
    }

    /// A program in the image's `PATH`.
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        env::split_paths(&self.search_path)
            .map(|folder| folder.join(name))
            .find(|path| path.is_absolute() && is_executable(path))
    }
}

pub fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
