//! Which of this machine's files go where in the sandbox.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use spacelet_vmm::Sandbox;

use crate::failure::{Failure, Result};
use crate::mounts::MountArgument;

pub struct Upload {
    pub host: PathBuf,
    pub guest: PathBuf,
    /// `host`, with no symbolic links or dots.
    canonical: PathBuf,
}

pub struct Files {
    pub uploads: Vec<Upload>,
    /// Where the program's own file will be.
    pub script: Option<PathBuf>,
    mounts: Vec<MountArgument>,
}

impl Files {
    /// `file_flags` are the values of `--file`. Each file is checked to be readable.
    pub fn plan(
        file_flags: &[OsString],
        script: Option<&Path>,
        mounts: &[MountArgument],
    ) -> Result<Self> {
        let mut files = Self {
            uploads: Vec::new(),
            script: None,
            mounts: mounts.into(),
        };
        for text in file_flags {
            let (host, guest) = split_flag(text);
            files.add(Upload::new(host, guest)?)?;
        }
        if let Some(script) = script {
            let script = Upload::new(script, Path::new(""))?;
            if script.canonical.is_dir() {
                return Err(Failure::usage(format!(
                    "{:?} is a folder; name the program's file, and bring the folder with --file",
                    script.host
                )));
            }
            // If `--file` or `--mount` brings the script anyway, it runs there, beside its siblings.
            files.script = files.find(&script.canonical).map(|(_, guest)| guest);
            if files.script.is_none() {
                files.script = Some(script.guest.clone());
                files.add(script)?;
            }
        }
        Ok(files)
    }

    /// Fails if the sandbox could read the file `secret`.
    pub fn refuse_to_expose(&self, secret: &Path) -> Result<()> {
        // On the emulated host the file isn't there, and the outer process has checked already.
        let canonical = fs::canonicalize(secret).unwrap_or_default();
        match self.find(&canonical) {
            Some((host, _)) => Err(Failure::usage(format!(
                "{secret:?} holds a secret of the policy, and {host:?} would bring it into the sandbox; move it elsewhere"
            ))),
            None => Ok(()),
        }
    }

    /// An upload into a mount would replace the user's own file.
    pub fn refuse_to_upload_into_mounts(&self, sandbox: &Sandbox) -> Result<()> {
        if self.mounts.is_empty() || self.uploads.is_empty() {
            return Ok(());
        }
        let working_folder = sandbox.files().stat(".")?.path;
        for upload in &self.uploads {
            let guest = working_folder.join(&upload.guest);
            let overlaps = |mount: &&MountArgument| match mount.guest.strip_prefix(&guest) {
                Ok(below) => upload
                    .canonical
                    .iter()
                    .chain(below)
                    .collect::<PathBuf>()
                    .exists(),
                Err(_) => guest.starts_with(&mount.guest),
            };
            if let Some(mount) = self.mounts.iter().find(overlaps) {
                return Err(Failure::usage(format!(
                    "{:?} would be copied into the mount at {:?}; mount that elsewhere, or choose another place with --file HOST:GUEST",
                    upload.host, mount.guest
                )));
            }
        }
        Ok(())
    }

    /// The upload or the mount that includes the file `canonical`, and the file's path in the guest.
    fn find(&self, canonical: &Path) -> Option<(&Path, PathBuf)> {
        let uploads = self.uploads.iter();
        let uploads = uploads.map(|upload| (&upload.host, upload.guest_path_of(canonical)));
        let mounts = self.mounts.iter();
        let mounts = mounts.map(|mount| (&mount.source, mount.guest_path_of(canonical)));
        uploads
            .chain(mounts)
            .find_map(|(host, guest)| Some((host.as_path(), guest?)))
    }

    fn add(&mut self, upload: Upload) -> Result<()> {
        let find_conflict = |earlier: &Upload| {
            upload
                .conflict_within(earlier)
                .or_else(|| earlier.conflict_within(&upload))
        };
        if let Some([one, other, guest]) = self.uploads.iter().find_map(find_conflict) {
            return Err(Failure::usage(format!(
                "{one:?} and {other:?} would both be {guest:?} in the sandbox; rename one with --file HOST:GUEST"
            )));
        }
        self.uploads.push(upload);
        Ok(())
    }
}

impl Upload {
    /// A `guest` that is empty or ends in a slash is a folder to put it in, under its own name.
    fn new(host: &Path, guest: &Path) -> Result<Self> {
        let unreadable = |error| Failure::unreadable(host, &error);
        let metadata = fs::metadata(host).map_err(unreadable)?;
        if !metadata.is_file() && !metadata.is_dir() {
            return Err(Failure::usage(format!(
                "{host:?} is neither a plain file nor a folder; save it as a file"
            )));
        }
        File::open(host).map_err(unreadable)?;
        let text = guest.as_os_str().as_bytes();
        let is_folder =
            text.is_empty() || text.ends_with(b"/") || (text == b"." && metadata.is_file());
        let guest = match host.file_name() {
            Some(name) if is_folder => guest.join(name),
            _ => guest.to_owned(),
        };
        Ok(Self {
            host: host.into(),
            guest: guest
                .components()
                .filter(|part| *part != Component::CurDir)
                .collect(),
            canonical: fs::canonicalize(host).map_err(unreadable)?,
        })
    }

    /// The path in the guest of the file `canonical`, if this upload includes it.
    fn guest_path_of(&self, canonical: &Path) -> Option<PathBuf> {
        Some(
            self.guest
                .iter()
                .chain(canonical.strip_prefix(&self.canonical).ok()?)
                .collect(),
        )
    }

    /// Finds two files that this upload and `outer` would put at one guest path, and that path.
    /// It only looks if `outer`'s guest path is this one's, or above it.
    fn conflict_within(&self, outer: &Self) -> Option<[PathBuf; 3]> {
        let below = self.guest.strip_prefix(&outer.guest).ok()?;
        conflict(
            &outer.canonical.iter().chain(below).collect::<PathBuf>(),
            &self.canonical,
            &self.guest,
        )
    }
}

/// Two folders at one guest path are merged. Two different files conflict, since one would be lost.
fn conflict(one: &Path, other: &Path, guest: &Path) -> Option<[PathBuf; 3]> {
    if one.canonicalize().ok()? == other.canonicalize().ok()? {
        return None;
    }
    let is_folder = |path: &Path| {
        path.symlink_metadata()
            .is_ok_and(|metadata| metadata.is_dir())
    };
    if !is_folder(one) || !is_folder(other) {
        return Some([one, other, guest].map(PathBuf::from));
    }
    fs::read_dir(other)
        .ok()?
        .flatten()
        .map(|entry| entry.file_name())
        .find_map(|name| conflict(&one.join(&name), &other.join(&name), &guest.join(&name)))
}

/// Splits `HOST[:GUEST]`. A file that has a colon in its name is taken whole.
fn split_flag(text: &OsStr) -> (&Path, &Path) {
    let path = |bytes| Path::new(OsStr::from_bytes(bytes));
    let bytes = text.as_bytes();
    match bytes.iter().rposition(|&byte| byte == b':') {
        Some(colon) if !Path::new(text).exists() => {
            (path(&bytes[..colon]), path(&bytes[colon + 1..]))
        }
        _ => (Path::new(text), Path::new("")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The guest paths of the uploads and then of the script, with `@` for the test's folder.
    fn plan(named: &[&str], script: &str) -> Result<Vec<String>> {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("src")).unwrap();
        for name in ["main.py", "a:b.csv", "src/main.py", "src/util.py"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let place = |text: &str| OsString::from(text.replace('@', folder.path().to_str().unwrap()));
        let named = Vec::from_iter(named.iter().map(|text| place(text)));
        let files = Files::plan(&named, Some(place(script).as_ref()), &[])?;
        let guests = files
            .uploads
            .into_iter()
            .map(|upload| upload.guest)
            .chain(files.script);
        Ok(guests.map(|path| path.display().to_string()).collect())
    }

    #[test]
    fn files_land_under_their_own_names_unless_told_otherwise() {
        let named = [
            "@/a:b.csv",
            "@/a:b.csv:in/",
            "@/src/util.py:./u.py",
            "@/src/",
            "@/src/util.py:.",
        ];
        let expected = [
            "a:b.csv",
            "in/a:b.csv",
            "u.py",
            "src",
            "util.py",
            "main.py",
            "main.py",
        ];
        assert_eq!(plan(&named, "@/main.py").unwrap(), expected);
    }

    #[test]
    fn a_script_that_is_brought_anyway_runs_where_it_lands() {
        assert_eq!(
            plan(&["@/src:app"], "@/src/main.py").unwrap(),
            ["app", "app/main.py"]
        );
        assert_eq!(
            plan(&["@/src:."], "@/src/main.py").unwrap(),
            ["", "main.py"]
        );
        assert_eq!(
            plan(&["@/main.py:m.py"], "@/main.py").unwrap(),
            ["m.py", "m.py"]
        );
    }

    #[test]
    fn one_file_never_silently_replaces_another() {
        for named in [
            &["@/src/main.py"][..],
            &["@/src:."],
            &["@/main.py", "@/src:."],
            &["@:.", "@/src:."],
        ] {
            let failure = plan(named, "@/main.py").unwrap_err();
            assert!(
                failure.message.contains("would both be \"main.py\""),
                "{failure:?}"
            );
        }
    }
}
