//! What `doctor` finds out without starting a guest.

use rustix::fs::{Access, access, statvfs};
use spacelet_image::cache::{Recipe, Tool, describe_missing};
use spacelet_vmm::{Home, Hypervisor, Jail};

use super::finding::Verdict::{Fail, Note, Pass};
use super::finding::{Finding, failed};
use super::machine::{self, APPARMOR_RESTRICTION};
use crate::jail;

const MIN_LINUX_VERSION: [u32; 2] = [6, 1];
/// About what building the kernel and the root disk takes at its peak.
const MIN_FREE_GIB: u64 = 3;
pub const DISK_TOOLS: [Tool; 1] = [Tool::program("mke2fs", "e2fsprogs")];
pub const IMAGE_TOOLS: [Tool; 2] = [
    Tool::program("sqfstar", "squashfs-tools"),
    Tool::program("tar2sqfs", "squashfs-tools-ng"),
];

pub fn linux_version() -> Finding {
    let release = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map_while(|part| part.parse::<u32>().ok());
    if numbers.take(2).lt(MIN_LINUX_VERSION) {
        return failed(format!("{release} is too old; upgrade to 6.1 or newer"));
    }
    (Pass, release)
}

pub fn cgroup(settings: &Jail) -> Finding {
    let Some(folder) = &settings.cgroup else {
        return (Note, spacelet_server::NO_CGROUP.into());
    };
    match jail::check_controllers(folder) {
        Ok(()) => (Pass, format!("{folder:?} limits CPU, memory and threads")),
        Err(error) => failed(format!("cannot use {folder:?}: {error}")),
    }
}

pub fn jail_layers(settings: &Jail) -> Finding {
    match Hypervisor::open().and_then(|hypervisor| spacelet_vmm::host::jail_gaps(&hypervisor)) {
        Ok(gaps) if gaps.is_empty() => (
            Pass,
            "namespaces, an empty root, Landlock and seccomp".into(),
        ),
        Ok(gaps) => {
            let text = format!("workers go without {}", gaps.join(", and without "));
            let verdict = if settings.strict { Fail } else { Note };
            (verdict, with_jail_advice(&text))
        }
        Err(error) => failed(error),
    }
}

pub fn with_jail_advice(problem: &str) -> String {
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

pub fn state_folder(home: &Home) -> Finding {
    const ADVICE: &str = "set SPACELET_HOME to another folder";
    let folder = home.folder();
    let existing = folder
        .ancestors()
        .find(|above| above.exists())
        .unwrap_or(folder);
    // The dot makes the check fail for a plain file too.
    match access(existing.join("."), Access::WRITE_OK).and_then(|()| statvfs(existing)) {
        Ok(space) => match (space.f_bavail * space.f_frsize) >> 30 {
            free @ MIN_FREE_GIB.. => (Pass, format!("{folder:?}, with {free} GiB free")),
            _ => (
                Note,
                format!("{folder:?} has under {MIN_FREE_GIB} GiB free; make room, or {ADVICE}"),
            ),
        },
        Err(error) => failed(format!("cannot write {folder:?}: {error}; {ADVICE}")),
    }
}

pub fn is_cached(home: &Home, recipe: &Recipe) -> bool {
    home.cache().find(&recipe.key()).is_some()
}

pub fn built(home: &Home, recipe: &Recipe) -> Finding {
    let cache = home.cache();
    let key = recipe.key();
    if let Some(entry) = cache.find(&key) {
        return (Pass, format!("built, in {:?}", entry.path()));
    }
    match (cache.find_shipped(&key), &*recipe.missing_packages()) {
        (Err(error), _) => failed(error),
        (Ok(Some(folder)), _) => (Pass, format!("shipped, in {folder:?}")),
        (Ok(None), []) => (
            Note,
            "not built yet; `spacelet setup` or the first run that needs it builds it".into(),
        ),
        (Ok(None), missing) => missing_packages(missing),
    }
}

pub fn installed(tools: &[Tool]) -> Finding {
    let missing = tools.iter().filter(|tool| !tool.is_installed());
    match &*Vec::from_iter(missing.map(|tool| tool.package)) {
        [] => (Pass, "the tools are installed".into()),
        missing => missing_packages(missing),
    }
}

pub fn missing_packages(packages: &[&str]) -> Finding {
    failed(describe_missing(packages))
}

/// Turns a failure into a note, for something that a plain `spacelet run` doesn't need.
pub fn optional((verdict, text): Finding) -> Finding {
    (if verdict == Pass { Pass } else { Note }, text)
}
