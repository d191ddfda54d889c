//! Turns a [`View`] into the files and variables that the machine gets.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;
use std::{env, fs, io};

use rustix::process::{getegid, geteuid, getgroups};

use crate::error::{Context, Error};
use crate::inside::{CLOCK_VARIABLE, SCRATCH_FOLDER};
use crate::launch::{Launch, View};
use crate::protocol::{CopiedFile, Layout, Share, User};

/// Each shared folder is a PCI function.
const MAX_SHARES: usize = 128;
/// The kernel's own limit.
const MAX_SYMLINK_HOPS: usize = 40;
/// What a dynamically linked program needs in order to run.
pub const SYSTEM_PATHS: [&str; 8] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc/ld.so.cache",
];
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];
const HARMLESS_VARIABLES: [&str; 5] = ["TERM", "LANG", "NO_COLOR", "RUST_BACKTRACE", "RUST_LOG"];

/// Relative paths start at `current_folder`. `binary` is the calling program.
pub fn layout(launch: &Launch, current_folder: &Path, binary: &Path) -> Result<Layout, Error> {
    let mut tree = Tree {
        folders: [current_folder.into()].into(),
        ..Tree::default()
    };
    if launch.view == View::Everything {
        tree.add(Path::new("/"), false)?;
        tree.add(current_folder, true)?;
    } else {
        for path in SYSTEM_PATHS {
            tree.add(Path::new(path), false)?;
        }
    }
    for path in &launch.readable {
        tree.add(&current_folder.join(path), false)?;
    }
    for path in launch.writable.iter().chain([&launch.state_folder]) {
        tree.add(&current_folder.join(path), true)?;
    }
    let mut hidden = Vec::from(KERNEL_FOLDERS.map(PathBuf::from));
    if launch.view == View::Minimal {
        let existing = launch
            .private_folders
            .iter()
            .filter_map(|path| path.canonicalize().ok());
        hidden.extend(existing.flat_map(|folder| tree.unnamed_parts(folder)));
    }
    hidden.retain(|path| path.is_dir() && !tree.shares.contains_key(path));
    tree.finish(binary, hidden)
}

/// The command's variables. A later entry overrides an earlier one of the same name.
pub fn environment(launch: &Launch) -> Vec<(OsString, OsString)> {
    let mut variables: Vec<_> = env::vars_os().collect();
    if launch.view == View::Minimal {
        variables.retain(|(name, _)| is_harmless_variable(name));
        variables.push((
            "PATH".into(),
            "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin".into(),
        ));
    }
    let clock = if launch.counted {
        "counted"
    } else {
        "emulated"
    };
    let fixed = [
        (CLOCK_VARIABLE, clock),
        ("TMPDIR", SCRATCH_FOLDER),
        ("SPACELET_SCRATCH", SCRATCH_FOLDER),
    ];
    variables.extend(fixed.map(|(name, value)| (name.into(), value.into())));
    variables.extend(launch.env.iter().cloned());
    variables
}

fn is_harmless_variable(name: &OsStr) -> bool {
    HARMLESS_VARIABLES.iter().any(|harmless| name == *harmless)
}

/// The machine has its own `/proc`, `/sys` and `/dev`, but can take files in `/dev/shm`.
fn is_in_kernel_folder(path: &Path) -> bool {
    let in_devices = path.starts_with("/dev") && path != "/dev" && !path.starts_with("/dev/shm");
    in_devices || path.starts_with("/proc") || path.starts_with("/sys")
}

/// The named files and folders, and all that lies on the way to them.
#[derive(Default)]
struct Tree {
    /// Each shared folder, and whether it is writable.
    shares: BTreeMap<PathBuf, bool>,
    copies: BTreeMap<PathBuf, CopiedFile>,
    folders: BTreeSet<PathBuf>,
    symlinks: BTreeMap<PathBuf, PathBuf>,
}

impl Tree {
    /// A path that doesn't exist is left out, so that the command reports it as it would anywhere.
    fn add(&mut self, path: &Path, writable: bool) -> Result<(), Error> {
        use io::ErrorKind::{NotADirectory, NotFound};
        match self.try_add(path, writable) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Ok(()),
            outcome => outcome.context(format_args!("show {path:?} to the emulated host")),
        }
    }

    fn try_add(&mut self, path: &Path, writable: bool) -> io::Result<()> {
        let path = self.resolve(PathBuf::new(), path, &mut 0)?;
        let metadata = fs::metadata(&path)?;
        if metadata.is_dir() {
            *self.shares.entry(path).or_default() |= writable;
        } else if metadata.is_file() {
            let copy = CopiedFile {
                path: path.clone().into(),
                writable,
                mode: metadata.permissions().mode() & 0o777,
                modified: metadata
                    .modified()?
                    .duration_since(UNIX_EPOCH)
                    .unwrap_or_default(),
            };
            self.copies.entry(path).or_insert(copy).writable |= writable;
        } else {
            return Err(io::Error::other("it is neither a plain file nor a folder"));
        }
        Ok(())
    }

    /// Resolves `path` from `current` as the kernel would, and records each folder and link on the way.
    fn resolve(
        &mut self,
        mut current: PathBuf,
        path: &Path,
        hops: &mut usize,
    ) -> io::Result<PathBuf> {
        for component in path.components() {
            match component {
                Component::CurDir => continue,
                Component::ParentDir => _ = current.pop(),
                _ => current.push(component),
            }
            if is_in_kernel_folder(&current) {
                return Err(io::ErrorKind::NotFound.into());
            }
            let metadata = fs::symlink_metadata(&current)?;
            if metadata.is_dir() {
                self.folders.insert(current.clone());
            } else if metadata.is_symlink() {
                *hops += 1;
                if *hops > MAX_SYMLINK_HOPS {
                    return Err(rustix::io::Errno::LOOP.into());
                }
                let target = fs::read_link(&current)?;
                self.symlinks.insert(current.clone(), target.clone());
                current.pop();
                current = self.resolve(current, &target, hops)?;
            }
        }
        Ok(current)
    }

    /// What to hide of `folder`: all of it, or its other entries if a named path lies within it.
    fn unnamed_parts(&self, folder: PathBuf) -> Vec<PathBuf> {
        if !self.folders.contains(&folder) {
            return vec![folder];
        }
        if self.shares.contains_key(&folder) {
            return Vec::new();
        }
        let entries = folder.read_dir().into_iter().flatten().flatten();
        entries
            .map(|entry| entry.path())
            .filter(|path| !self.folders.contains(path))
            .collect()
    }

    /// Whether a share above `path` already gives that much access to it.
    fn covers(&self, path: &Path, writable: bool) -> bool {
        path.ancestors()
            .skip(1)
            .take_while(|above| *above != "/dev")
            .any(|above| {
                self.shares
                    .get(above)
                    .is_some_and(|&access| access >= writable)
            })
    }

    fn finish(self, binary: &Path, hidden: Vec<PathBuf>) -> Result<Layout, Error> {
        let shares: Vec<_> = self
            .shares
            .iter()
            .filter(|(path, writable)| !self.covers(path, **writable))
            .map(|(path, &writable)| Share {
                path: path.into(),
                writable,
            })
            .collect();
        if shares.len() > MAX_SHARES {
            return Err(Error::TooManyFolders {
                count: shares.len(),
                limit: MAX_SHARES,
            });
        }
        Ok(Layout {
            shares,
            hidden: hidden.into_iter().map(Into::into).collect(),
            copies: self
                .copies
                .iter()
                .filter(|(path, copy)| *path != binary && !self.covers(path, copy.writable))
                .map(|(_, copy)| copy.clone())
                .collect(),
            binary: (!self.covers(binary, false)).then(|| binary.into()),
            folders: self.folders.into_iter().map(Into::into).collect(),
            symlinks: self
                .symlinks
                .into_iter()
                .map(|(path, to)| (path.into(), to.into()))
                .collect(),
            user: current_user().context("list our groups")?,
        })
    }
}

fn current_user() -> io::Result<User> {
    Ok(User {
        uid: geteuid().as_raw(),
        gid: getegid().as_raw(),
        groups: getgroups()?.iter().map(|group| group.as_raw()).collect(),
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn plan(folder: &Path, read: &[&str], write: &[&str]) -> Result<Layout, Error> {
        let paths = |names: &[&str]| names.iter().map(PathBuf::from).collect();
        let launch = Launch {
            readable: paths(read),
            writable: paths(write),
            state_folder: "state".into(),
            private_folders: vec![folder.join("state/one"), folder.join("state/two")],
            ..Launch::default()
        };
        layout(&launch, folder, Path::new("/opt/spacelet"))
    }

    fn folder_with(names: &[&str]) -> (tempfile::TempDir, PathBuf) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap();
        for name in names {
            fs::create_dir_all(path.join(name)).unwrap();
        }
        (folder, path)
    }

    fn shares_in(folder: &Path, layout: &Layout) -> Vec<(String, bool)> {
        let name = |share: &Share| {
            let relative = Path::new(&share.path).strip_prefix(folder).ok()?;
            Some((relative.display().to_string(), share.writable))
        };
        layout.shares.iter().filter_map(name).collect()
    }

    #[test]
    fn a_named_file_shares_no_folder() {
        let (_guard, folder) = folder_with(&["data"]);
        fs::write(folder.join("data/a"), "").unwrap();
        symlink("data/a", folder.join("link")).unwrap();
        let layout = plan(&folder, &["link", "missing", "/dev/stdin"], &[]).unwrap();
        assert_eq!(shares_in(&folder, &layout), []);
        assert!(
            layout
                .copies
                .iter()
                .any(|copy| copy.path == folder.join("data/a"))
        );
        assert!(
            layout
                .symlinks
                .contains(&(folder.join("link").into(), "data/a".into()))
        );
    }

    #[test]
    fn a_folder_within_another_is_shared_only_for_more_access() {
        let (_guard, folder) = folder_with(&["in/read", "in/write/deeper"]);
        let layout = plan(
            &folder,
            &["in/read", "in", "in/write/deeper"],
            &["in/write"],
        )
        .unwrap();
        let expected = [("in".to_owned(), false), ("in/write".to_owned(), true)];
        assert_eq!(shares_in(&folder, &layout), expected);
    }

    #[test]
    fn a_private_folder_is_hidden_unless_something_in_it_is_named() {
        let (_guard, folder) = folder_with(&["state/one", "state/two/data", "state/two/other"]);
        let hidden = plan(&folder, &[], &["state/two/data"]).unwrap().hidden;
        assert!(hidden.contains(&folder.join("state/one").into()));
        assert!(hidden.contains(&folder.join("state/two/other").into()));
        assert!(!hidden.contains(&folder.join("state/two").into()));
        assert!(!hidden.contains(&folder.join("state/two/data").into()));
    }

    #[test]
    fn loops_and_too_many_folders_are_refused() {
        let names: Vec<_> = (0..MAX_SHARES).map(|index| index.to_string()).collect();
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        let (_guard, folder) = folder_with(&names);
        assert!(matches!(
            plan(&folder, &names, &[]),
            Err(Error::TooManyFolders { .. })
        ));
        symlink("loop", folder.join("loop")).unwrap();
        let message = plan(&folder, &["loop"], &[]).unwrap_err().to_string();
        assert!(message.contains("symbolic links"), "{message}");
    }

    #[test]
    fn only_harmless_variables_pass() {
        assert!(
            !is_harmless_variable("SPACELET_TOKEN".as_ref())
                && is_harmless_variable("TERM".as_ref())
        );
        assert!(
            !is_harmless_variable("API_TOKEN".as_ref())
                && !is_harmless_variable("TERM_SESSION".as_ref())
        );
    }
}
