//! Who programs run as by default, where, and with which variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs, io};

use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::io::Errno;
use spacelet_protocol::{BUILD_VARIABLE, HOME, SETTINGS_FILE, Settings};

use crate::account::Account;
use crate::boot::make_folder;
use crate::error::{Context, Error, Result};
use crate::network::trust;
use crate::{lock, user};

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Debian's trusts the system's bundle. Other builds have roots of their own.
const DEBIANS_NODE: &str = "/usr/bin/node";
/// Leads to the working folder, where the template `data` puts charts.
const FOLDER_LINK: &str = "/run/spacelet/workdir";

static CURRENT: Mutex<Option<Arc<Profile>>> = Mutex::new(None);

pub struct Profile {
    pub settings: Settings,
    /// Its `folder` is the working folder.
    pub account: Account,
    search_path: OsString,
    bundle: &'static str,
    node_needs_authority: bool,
}

pub fn is_building() -> bool {
    env::var_os(BUILD_VARIABLE).is_some()
}

pub fn current() -> Arc<Profile> {
    (lock(&CURRENT).clone()).unwrap_or_else(|| crate::stop("no account is set up"))
}

/// Adopts the root disk's settings.
pub fn set_up() -> Result<()> {
    if is_building() {
        return adopt(Settings {
            user: Some("0".into()),
            folder: Some("/".into()),
            ..Settings::default()
        });
    }
    adopt(match fs::read(SETTINGS_FILE) {
        Ok(bytes) => Settings::from_file(&bytes).ok_or_else(|| {
            let cause = io::Error::other("it is damaged, or from a later release");
            Error::new(format_args!("read {SETTINGS_FILE}"), cause)
        })?,
        Err(_) => Settings::default(),
    })?;
    make_folder("/run/spacelet")?;
    let _ = fs::remove_file(FOLDER_LINK);
    symlink(&current().account.folder, FOLDER_LINK).context(format_args!("make {FOLDER_LINK}"))
}

/// The calling thread takes on the account's groups, which mean nothing to root, so that threads
/// and children inherit them.
pub fn adopt(settings: Settings) -> Result<()> {
    let mut account = match &settings.user {
        Some(name) => Account::find(name)?,
        None => user::add_if_missing().and_then(|()| Account::find(user::NAME))?,
    };
    account.join_groups()?;
    let variable = |name| settings.env.iter().rfind(|it| it.0 == name).map(|it| &it.1);
    if let Some(home) = variable("HOME") {
        account.home = home.into();
    }
    let has_home = account.home.is_dir() && account.home.parent().is_some();
    account.folder = match &settings.folder {
        Some(folder) => Path::new("/").join(folder).components().collect(),
        None if has_home => account.home.clone(),
        None => HOME.into(),
    };
    provide_folder(&account)?;
    if let Some(path) = variable("PATH").filter(|_| !is_building()) {
        keep_in_login_shells(path);
    }
    let own_path = format!(
        "{}:{SYSTEM_PATH}",
        account.home.join(".local/bin").display()
    );
    let mut profile = Profile {
        search_path: variable("PATH").unwrap_or(&own_path).into(),
        bundle: trust::bundle(),
        node_needs_authority: false,
        settings,
        account,
    };
    profile.node_needs_authority =
        !is_building() && (profile.find("node")).is_some_and(|it| it != Path::new(DEBIANS_NODE));
    *lock(&CURRENT) = Some(Arc::new(profile));
    Ok(())
}

/// Programs and their files are put there, so outside a build the account must be able to write.
fn provide_folder(account: &Account) -> Result<()> {
    let (folder, user) = (&account.folder, account.user);
    let can_write = || accessat(CWD, folder, Access::WRITE_OK, AtFlags::EACCESS).is_ok();
    if folder.is_dir() && (is_building() || user.act(can_write)) {
        return Ok(());
    }
    fs::create_dir_all(folder)
        .and_then(|()| chown(folder, Some(user.uid.as_raw()), Some(user.gid.as_raw())))
        .context(format_args!("make the working folder {folder:?}"))
}

/// `/etc/profile` sets a `PATH` of its own, and then runs the scripts in this folder, if it exists.
fn keep_in_login_shells(path: &str) {
    let script = format!("export PATH='{}'\n", path.replace('\'', r"'\''"));
    let _ = fs::write("/etc/profile.d/00-spacelet.sh", script);
}

impl Profile {
    /// The first of `names` that is in the image's `PATH`.
    pub fn require(&self, names: &[&str]) -> Result<PathBuf> {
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
        let standard = || Some(PathBuf::from("/bin/sh")).filter(|it| is_program(it));
        (self.require(&["bash", "sh"])).or_else(|error| standard().ok_or(error))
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
                ("REQUESTS_CA_BUNDLE", self.bundle),
                ("SSL_CERT_FILE", self.bundle),
                ("USER", name),
            ])
            .envs((self.node_needs_authority).then_some(("NODE_EXTRA_CA_CERTS", trust::AUTHORITY)))
            .envs(self.settings.env.iter().map(|(name, value)| (name, value)))
            .env("PWD", folder);
        command
    }

    fn find(&self, name: &str) -> Option<PathBuf> {
        let mut candidates = env::split_paths(&self.search_path).map(|folder| folder.join(name));
        candidates.find(|path| path.is_absolute() && is_program(path))
    }
}

pub fn is_program(path: &Path) -> bool {
    (path.metadata()).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
