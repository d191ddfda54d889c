//! Prepares for the container engines that an image has.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};

use crate::console::log;
use crate::error::{Context, Result};
use crate::files::make_parents;
use crate::user::{Credentials, profile};

struct Engine {
    program: &'static str,
    /// Where it keeps images. A relative path is in the account's home.
    stores: &'static [&'static str],
    /// What it expects a boot to have cleared, though a step of the build may have left it.
    runtime_state: &'static [&'static str],
}

const ENGINES: [Engine; 3] = [
    Engine {
        program: "dockerd",
        stores: &["/var/lib/docker"],
        runtime_state: &["/run/docker", "/run/docker.pid"],
    },
    Engine {
        program: "containerd",
        stores: &["/var/lib/containerd"],
        runtime_state: &["/run/containerd"],
    },
    Engine {
        program: "podman",
        stores: &[
            "/var/lib/containers/storage",
            ".local/share/containers/storage",
        ],
        runtime_state: &["/run/containers/storage", "/run/libpod"],
    },
];

const PODMAN_SETTINGS_FILE: &str = "/etc/containers/containers.conf.d/00-spacelet.conf";
const PODMAN_SETTINGS: &str = "\
# A container's monitor stays in its caller's cgroup, so the container ends with that program.
[containers]
cgroups = \"no-conmon\"
";

/// `disk` is the root of the writable disk. A failure is only logged, since other programs work.
pub fn prepare(disk: &File) {
    if profile::is_building() {
        return;
    }
    let profile = profile::current();
    for engine in &ENGINES {
        if profile.find(engine.program).is_some() {
            prepare_engine(engine, disk).unwrap_or_else(log);
        }
    }
}

fn prepare_engine(engine: &Engine, disk: &File) -> Result<()> {
    for path in engine.runtime_state {
        let _ = fs::remove_dir_all(path).or_else(|_| fs::remove_file(path));
    }
    let propagation = MountPropagationFlags::SHARED | MountPropagationFlags::REC;
    mount_change("/", propagation).context("share the mounts")?;
    if engine.program == "podman" {
        make_parents(PODMAN_SETTINGS_FILE.as_ref())
            .and_then(|()| fs::write(PODMAN_SETTINGS_FILE, PODMAN_SETTINGS))
            .context(format_args!("write {PODMAN_SETTINGS_FILE}"))?;
    }
    let account = &profile::current().account;
    for (index, store) in engine.stores.iter().enumerate() {
        let backing = format!(
            "/proc/self/fd/{}/{}-{index}",
            disk.as_raw_fd(),
            engine.program
        );
        let mounted = if Path::new(store).is_absolute() {
            mount_store(backing.as_ref(), store.as_ref(), None)
        } else if account.credentials.uid.is_root() {
            continue;
        } else {
            let store = account.home.join(store);
            mount_store(backing.as_ref(), &store, Some(account.credentials))
        };
        mounted.context(format_args!("mount {store}"))?;
    }
    Ok(())
}

/// Mounts a folder of the ext4 disk on `store`, since the engines' overlayfs can't write to the
/// root's. A store that the image has filled is left as it is.
fn mount_store(backing: &Path, store: &Path, user: Option<Credentials>) -> io::Result<()> {
    match user {
        Some(user) => user.impersonate(|| fs::create_dir_all(store))?,
        None => fs::create_dir_all(store)?,
    }
    if fs::read_dir(store)?.next().is_some() {
        return Ok(());
    }
    // A recovered sandbox has it already.
    if !backing.exists() {
        let metadata = store.metadata()?;
        fs::create_dir(backing)?;
        std::os::unix::fs::chown(backing, Some(metadata.uid()), Some(metadata.gid()))?;
        fs::set_permissions(backing, metadata.permissions())?;
    }
    Ok(mount_bind(backing, store)?)
}
