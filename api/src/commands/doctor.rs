//! `spacelet doctor`.

use std::fmt::Display;

use rustix::fs::{Access, access, statvfs};
use spacelet_vmm::internal::cache::{Recipe, Tool, describe_missing};
use spacelet_vmm::internal::{self, Home};
use spacelet_vmm::{Hypervisor, Jail};

use crate::failure::{Result, print};
use crate::host::{self, Host};
use crate::{emulated, jail};

const OLDEST_LINUX: [u32; 2] = [6, 1];
/// About what building the kernel and the root disk takes at its peak.
const ROOM_GIB: u64 = 3;
const DISK_TOOLS: [Tool; 1] = [Tool::program("mke2fs", "e2fsprogs")];
const IMAGE_TOOLS: [Tool; 2] = [
    Tool::program("sqfstar", "squashfs-tools"),
    Tool::program("tar2sqfs", "squashfs-tools-ng"),
];

#[derive(PartialEq)]
enum Verdict {
    Fine,
    /// Sandboxes will run, but not at their best, or not at once.
    Note,
    Broken,
}
use Verdict::{Broken, Fine, Note};

type Finding = (Verdict, String);

/// Exits with 1 if sandboxes can't run here.
pub fn main() -> Result<u8> {
    let home = Home::from_env()?;
    let mut findings = vec![("Linux", linux())];
    match host::choose() {
        Ok(Host::Here) => {
            let settings = jail::from_env()?;
            findings.push(("KVM", (Fine, "can run Linux".into())));
            findings.extend([("jail", layers(&settings)), ("cgroup", cgroup(&settings))]);
        }
        Ok(Host::Emulated(emulation)) => {
            let text = format!(
                "{}, so sandboxes run on the emulated host, which is slow and no security boundary; \
                 use a machine with hardware virtualization for real work",
                emulation.why
            );
            findings.push(("KVM", (Note, text)));
            let host = match emulated::missing_packages().as_slice() {
                [] => built(&home, &emulated::RECIPE),
                missing => needs(missing),
            };
            findings.push(("emulated host", host));
        }
        Err(failure) => findings.push(("KVM", (Broken, failure.message))),
    }
    findings.push(("state folder", state(&home)));
    findings.push(("guest kernel", built(&home, &internal::KERNEL)));
    findings.extend(internal::TEMPLATES.map(|(name, recipe)| match name {
        "base" => (name, built(&home, recipe)),
        _ => (name, optional(built(&home, recipe))),
    }));
    findings.push(("disks", installed(&DISK_TOOLS)));
    findings.push(("own images", optional(installed(&IMAGE_TOOLS))));

    for (subject, (verdict, text)) in &findings {
        let verdict = match verdict {
            Fine => "ok",
            Note => "note",
            Broken => "FAIL",
        };
        print(format_args!("{verdict:<5} {subject:<14} {text}\n"))?;
    }
    Ok(findings
        .iter()
        .any(|(_, (verdict, _))| *verdict == Broken)
        .into())
}

fn broken(cause: impl Display) -> Finding {
    (Broken, cause.to_string())
}

fn linux() -> Finding {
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

fn cgroup(settings: &Jail) -> Finding {
    match settings
        .cgroup
        .as_deref()
        .map(|it| (it, jail::check_controllers(it)))
    {
        None => (Note, jail::NO_CGROUP.into()),
        Some((folder, Ok(()))) => (Fine, format!("{folder:?} limits CPU, memory and threads")),
        Some((folder, Err(error))) => broken(format!("cannot use {folder:?}: {error}")),
    }
}

fn layers(settings: &Jail) -> Finding {
    match Hypervisor::open().and_then(|hypervisor| internal::jail_gaps(&hypervisor)) {
        Ok(gaps) if gaps.is_empty() => (
            Fine,
            "namespaces, an empty root, Landlock and seccomp".into(),
        ),
        Ok(gaps) => {
            let cure =
                "allow unprivileged user namespaces, and have landlock in the kernel's lsm= list";
            (
                if settings.strict { Broken } else { Note },
                format!("workers go without {}; {cure}", gaps.join(", and without ")),
            )
        }
        Err(error) => broken(error),
    }
}

fn state(home: &Home) -> Finding {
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

fn built(home: &Home, recipe: &Recipe) -> Finding {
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

fn installed(tools: &[Tool]) -> Finding {
    let missing = tools.iter().filter(|tool| !tool.is_installed());
    match &*Vec::from_iter(missing.map(|tool| tool.package)) {
        [] => (Fine, "the tools are installed".into()),
        missing => needs(missing),
    }
}

fn needs(packages: &[&str]) -> Finding {
    broken(describe_missing(packages))
}

/// For what a plain `spacelet run` does without.
fn optional((verdict, text): Finding) -> Finding {
    (if verdict == Fine { Fine } else { Note }, text)
}
