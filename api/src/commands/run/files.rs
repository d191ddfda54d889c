//! Which of this machine's files go where in the sandbox.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use crate::failure::{Failure, Result};

pub struct Upload {
    pub host: PathBuf,
    pub guest: PathBuf,
    /// `host`, with no links or dots.
    real: PathBuf,
}

pub struct Files {
    pub uploads: Vec<Upload>,
    /// Where the program's own file will be.
    pub script: Option<PathBuf>,
}

impl Files {
    /// `named` are the values of `--file`. Each file is checked to be readable.
    pub fn plan(named: &[OsString], script: Option<&Path>) -> Result<Self> {
        let mut files = Self {
            uploads: Vec::new(),
            script: None,
        };
        for text in named {
            let (host, guest) = split(text);
            files.add(Upload::new(host, guest)?)?;
        }
        if let Some(script) = script {
            let script = Upload::new(script, Path::new(""))?;
            if script.real.is_dir() {
                let problem =
                    "is a folder; name the program's file, and bring the folder with --file";
                return Err(Failure::usage(format!("{:?} {problem}", script.host)));
            }
            // Among the files that were brought, it runs beside its siblings.
            files.script = files
                .uploads
                .iter()
                .find_map(|upload| upload.place_of(&script.real));
            if files.script.is_none() {
                files.script = Some(script.guest.clone());
                files.add(script)?;
            }
        }
        Ok(files)
    }

    /// Refuses to go on if the file `secret` would be copied into the sandbox.
    pub fn keep_out(&self, secret: &Path) -> Result<()> {
        // On the emulated host it isn't there, and the outer process has checked.
        let real = fs::canonicalize(secret).unwrap_or_default();
        match self
            .uploads
            .iter()
            .find(|upload| real.starts_with(&upload.real))
        {
            Some(Upload { host, .. }) => Err(Failure::usage(format!(
                "{secret:?} holds a secret of the policy, and {host:?} would bring it into the sandbox; move it elsewhere"
            ))),
            None => Ok(()),
        }
    }

    fn add(&mut self, upload: Upload) -> Result<()> {
        let clashes = |earlier: &Upload| {
            upload
                .clash_within(earlier)
                .or_else(|| earlier.clash_within(&upload))
        };
        if let Some([one, other, guest]) = self.uploads.iter().find_map(clashes) {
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
        let kind = fs::metadata(host).map_err(unreadable)?;
        if !kind.is_file() && !kind.is_dir() {
            return Err(Failure::usage(format!(
                "{host:?} is neither a plain file nor a folder; save it as a file"
            )));
        }
        File::open(host).map_err(unreadable)?;
        let text = guest.as_os_str().as_bytes();
        let is_folder = text.is_empty() || text.ends_with(b"/") || (text == b"." && kind.is_file());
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
            real: fs::canonicalize(host).map_err(unreadable)?,
        })
    }

    /// Where the file `real` lands, if this brings it.
    fn place_of(&self, real: &Path) -> Option<PathBuf> {
        Some(
            self.guest
                .iter()
                .chain(real.strip_prefix(&self.real).ok()?)
                .collect(),
        )
    }

    /// Two files that this and `outer`, which lands at or above it, would put at one guest path.
    fn clash_within(&self, outer: &Self) -> Option<[PathBuf; 3]> {
        let below = self.guest.strip_prefix(&outer.guest).ok()?;
        clash(
            &outer.real.iter().chain(below).collect::<PathBuf>(),
            &self.real,
            &self.guest,
        )
    }
}

/// Folders merge, but of two different files one would be lost.
fn clash(one: &Path, other: &Path, guest: &Path) -> Option<[PathBuf; 3]> {
    if one.canonicalize().ok()? == other.canonicalize().ok()? {
        return None;
    }
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|it| it.is_dir());
    if !is_folder(one) || !is_folder(other) {
        return Some([one, other, guest].map(PathBuf::from));
    }
    let mut names = fs::read_dir(other)
        .ok()?
        .flatten()
        .map(|entry| entry.file_name());
    names.find_map(|name| clash(&one.join(&name), &other.join(&name), &guest.join(&name)))
}

/// Splits `HOST[:GUEST]`. A file that has a colon in its name is taken whole.
fn split(text: &OsStr) -> (&Path, &Path) {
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
        let files = Files::plan(&named, Some(place(script).as_ref()))?;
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
