//! What `doctor` finds out without starting a guest.

use rustix::fs::{Access, access, statvfs};
use spacelet_vmm::internal::cache::{Recipe, Tool, describe_missing};
use spacelet_vmm::internal::{self, Home};
use spacelet_vmm::{Hypervisor, Jail};

use super::Verdict::{Broken, Fine, Note};
use super::{Finding, broken, machine};
use crate::jail;

/// Ubuntu's setting. At 1, a user namespace gives no capabilities without an AppArmor profile.
pub const APPARMOR_RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
const OLDEST_LINUX: [u32; 2] = [6, 1];
/// About what building the kernel and the root disk takes at its peak.
const ROOM_GIB: u64 = 3;
pub const DISK_TOOLS: [Tool; 1] = [Tool::program("mke2fs", "e2fsprogs")];
pub const IMAGE_TOOLS: [Tool; 2] = [
    Tool::program("sqfstar", "squashfs-tools"),
    Tool::program("tar2sqfs", "squashfs-tools-ng"),
];

pub fn linux() -> Finding {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|part| part.parse::<u32>().ok());
    match numbers.take(2).ge(OLDEST_LINUX) {
        true => (Fine, release),
        false => broken(format!("{release} is too old; upgrade to 6.1 or newer")),
    }
}

pub fn cgroup(settings: &Jail) -> Finding {
    match settings
        .cgroup
        .as_deref()
        .map(|it| (it, jail::check_controllers(it)))
    {
        None => (Note, spacelet_server::NO_CGROUP.into()),
        Some((folder, Ok(()))) => (Fine, format!("{folder:?} limits CPU, memory and threads")),
        Some((folder, Err(error))) => broken(format!("cannot use {folder:?}: {error}")),
    }
}

pub fn layers(settings: &Jail) -> Finding {
    match Hypervisor::open().and_then(|hypervisor| internal::jail_gaps(&hypervisor)) {
        Ok(gaps) if gaps.is_empty() => (
            Fine,
            "namespaces, an empty root, Landlock and seccomp".into(),
        ),
        Ok(gaps) => {
            let text = format!("workers go without {}", gaps.join(", and without "));
            let verdict = if settings.strict { Broken } else { Note };
            (verdict, with_jail_cure(&text))
        }
        Err(error) => broken(error),
    }
}

pub fn with_jail_cure(problem: &str) -> String {
    if machine::read_line(APPARMOR_RESTRICTION).as_deref() == Some("1") {
        return format!(
            "{problem}; AppArmor restricts user namespaces here, so install Spacelet's .deb, \
             or load its profile as docs/install.md shows"
        );
    }
    format!(
        "{problem}; allow unprivileged user namespaces, and have landlock in the kernel's lsm= list"
    )
}

pub fn state(home: &Home) -> Finding {
    const CURE: &str = "set SPACELET_HOME to another folder";
    let folder = home.folder();
    let existing = folder
        .ancestors()
        .find(|above| above.exists())
        .unwrap_or(folder);
    // The dot makes it fail for a plain file too.
    match access(existing.join("."), Access::WRITE_OK).and_then(|()| statvfs(existing)) {
        Ok(space) => match (space.f_bavail * space.f_frsize) >> 30 {
            free @ ROOM_GIB.. => (Fine, format!("{folder:?}, with {free} GiB free")),
            _ => (
                Note,
                format!("{folder:?} has under {ROOM_GIB} GiB free; make room, or {CURE}"),
            ),
        },
        Err(error) => broken(format!("cannot write {folder:?}: {error}; {CURE}")),
    }
}

pub fn is_cached(home: &Home, recipe: &Recipe) -> bool {
    home.cache().find(&recipe.key()).is_some()
}

pub fn built(home: &Home, recipe: &Recipe) -> Finding {
    let (cache, key) = (home.cache(), recipe.key());
    if let Some(entry) = cache.find(&key) {
        return (Fine, format!("built, in {:?}", entry.path()));
    }
    match (cache.find_shipped(&key), &*recipe.missing_packages()) {
        (Err(error), _) => broken(error),
        (Ok(Some(folder)), _) => (Fine, format!("shipped, in {folder:?}")),
        (Ok(None), []) => (
            Note,
            "not built yet; `spacelet setup` or the first run that needs it builds it".into(),
        ),
        (Ok(None), missing) => needs(missing),
    }
}

pub fn installed(tools: &[Tool]) -> Finding {
    let missing = tools.iter().filter(|tool| !tool.is_installed());
    match &*Vec::from_iter(missing.map(|tool| tool.package)) {
        [] => (Fine, "the tools are installed".into()),
        missing => needs(missing),
    }
}

pub fn needs(packages: &[&str]) -> Finding {
    broken(describe_missing(packages))
}

/// For what a plain `spacelet run` does without.
pub fn optional((verdict, text): Finding) -> Finding {
    (if verdict == Fine { Fine } else { Note }, text)
}
