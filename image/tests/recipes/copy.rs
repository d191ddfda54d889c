//! Copying files from the build's context.

use std::fs::{self, File, Permissions};
use std::io::{Read, Seek};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use spacelet_image::Error;
use spacelet_image::recipe::{self, Action, Copy, Files, Lookup, Recipe};
use tempfile::TempDir;

use crate::{Plan, assert_error, plan_dockerfile, plan_toml, run_of};

struct FakeImage;

impl Lookup for FakeImage {
    fn is_folder(&self, path: &Path) -> bool {
        ["/etc", "/opt", "/opt/lib", "/srv", "/srv/lib"]
            .map(Path::new)
            .contains(&path)
    }

    fn is_file(&self, path: &Path) -> bool {
        self.read(path).is_some()
    }

    fn is_link(&self, path: &Path) -> bool {
        path == Path::new("/opt/lib")
    }

    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        match path.to_str()? {
            "/etc/passwd" => Some(b"user:x:1000:1000::/:/bin/sh\napp:x:7:8::/:/bin/sh\n".into()),
            "/etc/group" => Some(b"staff:x:50:\n".into()),
            _ => None,
        }
    }
}

/// A context, with a file `secret` beside it. Each file holds its own name.
struct BuildContext(TempDir);

impl BuildContext {
    fn new(files: &[&str]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        fs::write(folder.0.path().join("secret"), "secret").unwrap();
        files.iter().for_each(|name| folder.write(name, name));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("the context").join(name)
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path.parent().unwrap(), Permissions::from_mode(0o750)).unwrap();
        fs::set_permissions(path, Permissions::from_mode(0o640)).unwrap();
    }

    fn files(&self, copy: &Copy) -> Result<Files, Error> {
        let context = recipe::BuildContext {
            path: self.path(""),
            is_temporary: false,
        };
        copy.read_context(&context, &|_, _| {
            Ok(File::open(self.path("download")).unwrap())
        })
    }

    /// Each entry of each layer, as `NAME MODE UID:GID CONTENTS`.
    fn entries(&self, plan: Result<Plan, Error>) -> Result<Vec<String>, Error> {
        let mut lines = Vec::new();
        for step in plan?.0 {
            let Action::Copy(copy) = step.action else {
                continue;
            };
            let mut layer = tempfile::tempfile().unwrap();
            copy.write_layer(
                self.files(&copy)?,
                &FakeImage,
                self.0.path(),
                layer.try_clone().unwrap(),
            )?;
            layer.rewind().unwrap();
            for entry in tar::Archive::new(layer).entries().unwrap() {
                let mut entry = entry.unwrap();
                let link = entry.link_name().unwrap();
                let mut text = link
                    .map(|link| format!("-> {}", link.display()))
                    .unwrap_or_default();
                entry.read_to_string(&mut text).unwrap();
                let header = entry.header();
                let name = entry.path().unwrap();
                let mode = header.mode().unwrap();
                let uid = header.uid().unwrap();
                let gid = header.gid().unwrap();
                lines.push(
                    format!("{} {mode:o} {uid}:{gid} {text}", name.display())
                        .trim()
                        .to_owned(),
                );
            }
        }
        Ok(lines)
    }

    fn copy(&self, body: &str) -> Result<Vec<String>, Error> {
        self.entries(plan_dockerfile(body))
    }

    fn names(&self, body: &str) -> String {
        let lines = self.copy(body).unwrap();
        let names: Vec<_> = lines
            .iter()
            .filter_map(|line| line.split(' ').next())
            .collect();
        names.join(" ")
    }

    fn fingerprint(&self, body: &str) -> [u8; 32] {
        match &plan_dockerfile(body).unwrap().0[0].action {
            Action::Copy(copy) => copy.fingerprint(Some(&self.files(copy).unwrap())).unwrap(),
            _ => panic!("{body} copies nothing"),
        }
    }
}

#[test]
fn files_land_where_docker_puts_them() {
    let folder = BuildContext::new(&["a.txt", "b.txt", "src/lib/x", "src/y"]);
    for (body, expected) in [
        ("COPY a.txt /new/name", "new/name"),
        ("COPY /a.txt /new/name/", "new/name new/name/a.txt"),
        ("COPY a.txt /opt", "opt/a.txt"),
        ("COPY a.txt .", "a.txt"),
        ("COPY src /new", "new new/lib new/lib/x new/y"),
        ("COPY src/ /opt", "opt/lib/x opt/y"),
        ("COPY src/ /srv", "srv/lib srv/lib/x srv/y"),
        (
            "COPY --chown=app a.txt /opt/b/c/d",
            "opt/b opt/b/c opt/b/c/d",
        ),
        ("USER app\nWORKDIR /opt/b/c", "opt/b opt/b/c"),
        ("COPY *.txt absent* /opt/", "opt/a.txt opt/b.txt"),
        ("COPY [^a].tx? s*/*/x /opt/", "opt/b.txt opt/x"),
        ("COPY absent* /new/", ""),
        (
            "WORKDIR /opt\nCOPY [\"src/../a.txt\", \"b.txt\", \"../../etc\"]",
            "etc/a.txt etc/b.txt",
        ),
        (
            "ARG F=a\nWORKDIR /opt/new\nCOPY --link $F.txt c",
            "opt/new opt/new/c",
        ),
    ] {
        assert_eq!(folder.names(body), expected, "{body}");
    }
    assert_error(
        folder.copy("COPY *.txt /new"),
        "line 2: several files need a folder",
    );
    assert_error(
        folder.copy("COPY absent /a"),
        "line 2: \"absent\" is not in the build's folder",
    );
    assert_error(
        folder.copy("COPY src /etc/passwd"),
        "is a file in the image",
    );
    assert_error(
        folder.entries(plan_toml("[files]\n'absent*' = '/a/'")),
        "is not in the build's folder",
    );
    folder.write("lib", "");
    assert_error(
        folder.copy("COPY lib /opt/"),
        "cannot replace the image's folder",
    );
}

#[test]
fn owners_and_modes_follow_the_options() {
    let folder = BuildContext::new(&["a"]);
    for (options, expected) in [
        ("", "640 0:0"),
        ("--chown=app", "640 7:8"),
        ("--chown=app:staff --chmod=4755", "4755 7:50"),
        ("--chmod=u+x,go=r", "744 0:0"),
        ("--chmod=a+X", "640 0:0"),
        ("--chown=12", "640 12:12"),
        ("--chown=root:3", "640 0:3"),
    ] {
        let entries = folder
            .copy(&format!("USER app\nCOPY {options} a /a"))
            .unwrap();
        assert_eq!(entries, [format!("a {expected} a")]);
    }
    assert_eq!(folder.copy("USER app\nWORKDIR /w").unwrap(), ["w 755 7:8"]);
    assert_error(
        folder.copy("COPY --chown=ap a /a"),
        "the image has no user \"ap\"",
    );
    assert_error(
        folder.copy("COPY --chown=app:x a /a"),
        "the image has no group \"x\"",
    );
}

#[test]
fn options_choose_what_is_copied_and_under_which_names() {
    let folder = BuildContext::new(&["a/b/c.txt", "a/b/d.md", "a/e.txt"]);
    for (body, expected) in [
        (
            "COPY --exclude=**/*.md a /opt/",
            "opt/b opt/b/c.txt opt/e.txt",
        ),
        ("COPY --parents a/./b/c.txt /opt/", "opt/b/c.txt"),
    ] {
        assert_eq!(folder.names(body), expected, "{body}");
    }
    assert_eq!(
        folder
            .copy("ARG V=1\nCOPY <<one <<'two' /opt/\n$V\none\n$V\ntwo")
            .unwrap(),
        ["opt/one 644 0:0 1", "opt/two 644 0:0 $V"]
    );
}

#[test]
fn add_unpacks_the_archives_of_the_context_and_not_those_that_it_downloads() {
    let folder = BuildContext::new(&["d/inner", "fake.tar"]);
    let mut tar = tar::Builder::new(File::create(folder.path("download")).unwrap());
    tar.append_path_with_name(folder.path("d/inner"), "inner")
        .unwrap();
    tar.finish().unwrap();
    for (body, expected) in [
        ("ADD download /opt", "opt/inner"),
        ("ADD fake.tar /opt", "opt/fake.tar"),
        ("COPY download /opt", "opt/download"),
        ("ADD https://example.com/a%2Db.tar?c /opt/", "opt/a-b.tar"),
        ("ADD --unpack https://example.com/a.tar /opt/", "opt/inner"),
    ] {
        assert_eq!(folder.names(body), expected, "{body}");
    }
    assert_error(
        folder.copy("ADD https://example.com/a.git /a"),
        "line 2: ADD of a Git repository",
    );
}

#[test]
fn a_toml_recipes_files_belong_to_the_final_user() {
    let folder = BuildContext::new(&["a"]);
    let plan = |top: &str| plan_toml(&format!("{top}\nworkdir = '/w'\n[files]\na = '/b'"));
    assert_eq!(
        folder.entries(plan("")).unwrap(),
        ["w 755 1000:1000", "b 640 1000:1000 a"]
    );
    assert_eq!(
        folder.entries(plan("user = 'app'")).unwrap(),
        ["w 755 7:8", "b 640 7:8 a"]
    );

    let made_later = "user = 'new'\nrun = 'sh setup.sh'";
    assert_eq!(
        folder.entries(plan(made_later)).unwrap()[1],
        "b 640 65533:65533 a"
    );
    let (steps, _) = plan(made_later).unwrap();
    assert_eq!(run_of(&steps[3]).argv[4..], ["65533", "new", "/b", "/w"]);
}

#[test]
fn links_stay_links_and_nothing_outside_is_read() {
    let folder = BuildContext::new(&["d/file"]);
    let long = "n".repeat(200);
    for (target, link) in [
        ("../../secret", "d/out"),
        ("..", "up"),
        ("d/file", "inside"),
        (&long, "d/long"),
        (".//file/", "d/odd"),
    ] {
        symlink(target, folder.path(link)).unwrap();
    }
    folder.write(&format!("d/{long}"), "x");
    assert_eq!(
        folder.copy("COPY d /opt").unwrap(),
        [
            "opt/file 640 0:0 d/file",
            &format!("opt/long 777 0:0 -> {long}"),
            &format!("opt/{long} 640 0:0 x"),
            "opt/odd 777 0:0 -> .//file/",
            "opt/out 777 0:0 -> ../../secret",
        ]
    );
    assert_eq!(
        folder.copy("COPY inside /opt").unwrap(),
        ["opt/inside 640 0:0 d/file"]
    );
    assert_eq!(
        folder.copy("COPY u* up/s* */secret /opt").unwrap(),
        ["opt/up 777 0:0 -> .."]
    );
    for source in ["d/out", "up", "up/secret"] {
        assert_error(
            folder.copy(&format!("COPY {source} /opt")),
            "out of the build's folder",
        );
    }
    assert_error(
        folder.copy("COPY d/../../secret /a"),
        "is outside the build's folder",
    );
    let absolute = format!("[files]\n{:?} = '/a'", folder.0.path().join("secret"));
    assert_error(
        folder.entries(plan_toml(&absolute)),
        "is outside the build's folder",
    );
}

#[test]
fn dockerignore_hides_what_its_last_rule_covers() {
    let folder = BuildContext::new(&["a.md", "keep.md", "d/a.md", "d/e/b.log", "d/e/c"]);
    for (rules, expected) in [
        (
            "*.md\r\n!keep.md\n# d",
            "d d/a.md d/e d/e/b.log d/e/c keep.md",
        ),
        ("!keep.md\n**/*.md\n/d/e/", "d"),
        ("*\n!d/e/c", "d d/e d/e/c"),
        ("d\n!**/*.log\n?.md", "d d/e d/e/b.log keep.md"),
        ("d/**\n[a-j]*.md", "d keep.md"),
        ("*/*/*\ne", "a.md d d/a.md d/e keep.md"),
    ] {
        folder.write(".dockerignore", &format!(".dockerignore\n{rules}"));
        assert_eq!(folder.names("COPY . /"), expected, "{rules}");
    }
    assert_error(folder.copy("COPY d/e/c /"), "is excluded by .dockerignore");
    folder.write("Dockerfile.dockerignore", "\n[a");
    assert_error(
        folder.copy("COPY . /"),
        "Dockerfile.dockerignore, line 2: the pattern",
    );
}

#[test]
fn a_dockerfiles_own_rules_count_from_outside_the_context() {
    let folder = BuildContext::new(&["a", ".env"]);
    folder.write("../app.Dockerfile", "FROM base\nCOPY . /");
    folder.write("../app.Dockerfile.dockerignore", ".env");
    let recipe = Recipe::load(&folder.path("../app.Dockerfile"), &Default::default()).unwrap();
    let entries = folder.entries(recipe.stage.plan(&Default::default()));
    assert_eq!(entries.unwrap(), ["a 640 0:0 a"]);
}

#[test]
fn what_no_layer_can_hold_is_refused() {
    let folder = BuildContext::new(&["a", "d/.wh.x"]);
    assert_error(folder.copy("COPY d /"), "starts with .wh.");
    assert_error(folder.copy("COPY a /.wh.a"), "starts with .wh.");
    File::create(folder.path("huge"))
        .unwrap()
        .set_len((8 << 30) + 1)
        .unwrap();
    assert_error(folder.copy("COPY huge /"), "at most 8 GiB");
    rustix::fs::mkfifoat(rustix::fs::CWD, folder.path("pipe"), 0o600.into()).unwrap();
    assert_error(folder.copy("COPY pipe /"), "is a device or a pipe");
}

#[test]
fn a_fingerprint_changes_with_what_is_copied_and_nothing_else() {
    let folder = BuildContext::new(&["d/a"]);
    let elsewhere = BuildContext::new(&["d/a", "other"]);
    let mut seen = vec![folder.fingerprint("COPY d /d")];
    File::open(elsewhere.path("d/a"))
        .unwrap()
        .set_modified(UNIX_EPOCH)
        .unwrap();
    assert_eq!(elsewhere.fingerprint("\nCOPY d /d"), seen[0]);

    let mut expect_new = |body: &str| {
        let fingerprint = folder.fingerprint(body);
        assert!(!seen.contains(&fingerprint), "change {}", seen.len());
        seen.push(fingerprint);
    };
    ["COPY d /e", "COPY --chmod=600 d /d", "COPY --chown=1 d /d"]
        .into_iter()
        .for_each(&mut expect_new);
    folder.write("d/a", "d/b");
    expect_new("COPY d /d");
    fs::set_permissions(folder.path("d/a"), Permissions::from_mode(0o755)).unwrap();
    expect_new("COPY d /d");
    fs::rename(folder.path("d/a"), folder.path("d/b")).unwrap();
    expect_new("COPY d /d");
    for target in ["x", "y"] {
        symlink(target, folder.path("d/link")).unwrap();
        expect_new("COPY d /d");
        fs::remove_file(folder.path("d/link")).unwrap();
    }
}
