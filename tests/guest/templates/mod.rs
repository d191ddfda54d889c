//! Templates that the library builds, from nothing but busybox.

mod stages;

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use spacelet_vmm::{
    Command, Error, Program, Progress, Recipe, Sandbox, Store, Template, TemplateBuilder, Templates,
};

use crate::cache::fresh_home;
use crate::support::*;

const DOCKERFILE: &str = r#"FROM scratch
COPY busybox /bin/
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN echo 'app:x:77:88::/srv:/bin/sh' >/etc/passwd && mkdir -p /srv /work /run/app /etc/profile.d /t/old /t/moved /t/emptied && \
    touch /t/old/a /t/moved/b /t/emptied/c /t/removed /t/changed
COPY note /t/
RUN cd /t && rm -r old removed emptied && mv moved renamed && mkdir emptied && touch emptied/d brief && \
    echo 1 >changed && ln changed linked && ln -s ./a//b/ link && chown 5:6 changed && chmod 4750 changed
ARG WORD=unset
RUN chown 77 /run/app && cd /t && rm brief && touch emptied/e && echo $WORD >word
ENV MODE=fast PATH="/bin:/it's"
USER app
WORKDIR /work
"#;

struct Project {
    home: tempfile::TempDir,
    steps: Arc<Mutex<Vec<String>>>,
}

impl Project {
    fn new() -> Self {
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/image-tools");
        let tools = std::process::Command::new(script).output().unwrap().stdout;
        let home = fresh_home();
        fs::create_dir(home.path().join("context")).unwrap();
        let file = |name| home.path().join("context").join(name);
        fs::copy(
            Path::new(text(&tools).trim_end()).join("busybox"),
            file("busybox"),
        )
        .unwrap();
        fs::write(file("Dockerfile"), DOCKERFILE).unwrap();
        fs::write(file("note"), "copied\n").unwrap();
        let steps = Arc::default();
        Self { home, steps }
    }

    fn recipe(&self, word: &str) -> Recipe {
        let recipe = Recipe::load(
            self.home.path().join("context/Dockerfile"),
            &[("WORD", word)],
        );
        let serve =
            "date +%s >/run/app/started; echo $$ >/tmp/index.html; exec httpd -f -p 8000 -h /tmp";
        recipe
            .unwrap()
            .public_network(false)
            .step_memory(128 << 20)
            .step_disk(64 << 20)
            .service(serve, Some(8000))
    }

    fn builder(&self) -> TemplateBuilder {
        let steps = self.steps.clone();
        let record_step = move |progress| match progress {
            Progress::Step { name, .. } if name.starts_with("step ") => {
                steps.lock().unwrap().push(name)
            }
            _ => {}
        };
        let builder = Template::builder("app")
            .home(self.home.path())
            .on_progress(record_step);
        builder.memory(128 << 20).disk(64 << 20).huge_pages(false)
    }

    /// Whether each step since the last call came from the cache.
    fn cached_steps(&self) -> Vec<bool> {
        let mut steps = self.steps.lock().unwrap();
        steps
            .drain(..)
            .map(|step| step.ends_with("(cached)"))
            .collect()
    }
}

fn word(sandbox: &Sandbox) -> String {
    stdout(
        sandbox,
        Program::executable("cat")
            .args(["/t/word"])
            .timeout(TIMEOUT),
    )
}

fn page(sandbox: &Sandbox) -> String {
    let mut stream = sandbox.connect(8000).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let answer = io::read_to_string(stream).unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.into()
}

#[test]
fn a_template_is_built_cached_replaced_removed_and_pruned() {
    let project = Project::new();
    let first = project.builder().build(&project.recipe("one")).unwrap();
    assert_eq!(project.cached_steps(), [false; 7]);
    let running = first.start().unwrap();
    let script = "id -u; pwd; echo $MODE ${WORD-no}; cd /t; echo $(find . | sort); stat -c '%a %u:%g %h' linked; readlink link";
    assert_eq!(
        stdout(&running, bash(script)),
        "77\n/work\nfast no\n\
         . ./changed ./emptied ./emptied/d ./emptied/e ./link ./linked ./note ./renamed ./renamed/b ./word\n\
         4750 5:6 2\n./a//b/\n"
    );
    let script = "PATH=; . /etc/profile.d/*.sh; echo $PATH $((($(date +%s) - $(cat /run/app/started)) / 86400))";
    assert_eq!(stdout(&running, bash(script)), "/bin:/it's 0\n");
    running.files().write("mine", "kept").unwrap();
    let owner = running
        .execute(&Command::shell("stat -c %u /work/mine"))
        .unwrap();
    assert_eq!(text(&owner.stdout), "77\n");
    let missing = running.run(&python("1")).unwrap_err().to_string();
    assert!(missing.contains("cannot find python3"), "{missing}");
    // The same process, as it was started before the snapshot.
    let paused = first.start().unwrap();
    assert_eq!(page(&paused), page(&running));
    let store = Store::open(project.home.path().join("store"))
        .unwrap()
        .home(project.home.path());
    paused.pause(&store, "paused").unwrap();

    let failing = project
        .recipe("one")
        .run("echo oops; wget -q http://example.com")
        .unwrap();
    let error = project.builder().build(&failing).unwrap_err();
    assert!(
        matches!(&error, Error::Step { problem, .. } if problem.contains("status 1") && problem.contains("--allow example.com")),
        "{error}"
    );
    assert_eq!(
        project.cached_steps(),
        [true, true, true, true, true, true, true, false]
    );
    // The shell hides this failure. The step is run again, so it was not cached.
    let piped = project
        .recipe("one")
        .run("wget -qO- http://example.com | sh");
    let piped = piped.unwrap();
    for _ in 0..2 {
        let error = project.builder().build(&piped).unwrap_err().to_string();
        assert!(
            error.contains("was denied a connection") && error.contains("--allow example.com"),
            "{error}"
        );
        assert_eq!(project.cached_steps().last(), Some(&false));
    }
    assert_eq!(
        word(&project.builder().open().unwrap().start().unwrap()),
        "one\n"
    );

    let second = project.builder().build(&project.recipe("two")).unwrap();
    assert_eq!(
        project.cached_steps(),
        [true, true, true, true, true, false, false]
    );
    assert_eq!(word(&second.start().unwrap()), "two\n");

    let templates = Templates::at(project.home.path()).unwrap();
    let snapshots = |unused: Vec<spacelet_vmm::Unused>| {
        unused
            .iter()
            .filter(|entry| entry.what.contains("snapshot"))
            .count()
    };
    assert_eq!(snapshots(templates.prune().unwrap()), 1);
    assert_eq!(templates.unused().unwrap(), []);
    assert_eq!(
        word(&project.builder().open().unwrap().start().unwrap()),
        "two\n"
    );
    templates.remove("app").unwrap();
    assert_eq!(snapshots(templates.prune().unwrap()), 1);
    assert!(matches!(
        project.builder().open(),
        Err(Error::UnknownTemplate { .. })
    ));

    assert_eq!(word(&second.start().unwrap()), "two\n");
    running.pause(&store, "running").unwrap();
    for name in ["paused", "running"] {
        let resumed = store.resume(name).unwrap().start().unwrap();
        assert_eq!(
            (word(&resumed), page(&resumed).is_empty()),
            ("one\n".into(), false)
        );
    }
    let recovered = store.recover("running").unwrap().start().unwrap();
    assert_eq!(
        stdout(&recovered, bash("cat mine; echo $MODE")),
        "keptfast\n"
    );
    crate::processes::wait_until("its service is back", || recovered.connect(8000).is_ok());
}

#[cfg(feature = "slow")]
#[test]
fn a_failed_service_and_a_damaged_disk_are_named_and_a_rebuild_repairs_them() {
    let project = Project::new();
    let broken = project
        .recipe("one")
        .service("echo no such luck; exit 3", Some(8000));
    let error = project.builder().build(&broken).unwrap_err().to_string();
    assert!(error.contains("status 3, after: no such luck"), "{error}");
    assert!(matches!(
        project.builder().open(),
        Err(Error::UnknownTemplate { .. })
    ));

    project.builder().build(&project.recipe("one")).unwrap();
    // A repair may give a disk a new name, so the files are told apart by their sizes.
    let files_by_size = || {
        let files = fs::read_dir(project.home.path().join("templates/app")).unwrap();
        let mut paths = Vec::from_iter(files.map(|file| file.unwrap().path()));
        paths.sort_by_key(|path| path.metadata().unwrap().len());
        paths
    };
    for index in 0..files_by_size().len() {
        let path = &files_by_size()[index];
        let mut bytes = fs::read(path).unwrap();
        bytes[20] ^= 1;
        fs::write(path, bytes).unwrap();
        let error = project.builder().open().unwrap_err();
        assert!(matches!(error, Error::Template { .. }), "{error}");
        let repaired = project.builder().build(&project.recipe("one")).unwrap();
        assert_eq!(word(&repaired.start().unwrap()), "one\n");
    }
    project.cached_steps();
    project
        .builder()
        .build(&project.recipe("one").cached(false))
        .unwrap();
    assert_eq!(project.cached_steps(), [false; 7]);
}

#[test]
fn a_snapshot_whose_training_failed_is_reported_and_not_kept() {
    let project = Project::new();
    let dockerfile = r#"FROM scratch
COPY busybox /bin/
COPY busybox /bin/sh
COPY --chmod=755 python3 /bin/
"#;
    let context = project.home.path().join("context");
    fs::write(context.join("Dockerfile"), dockerfile).unwrap();
    fs::write(
        context.join("python3"),
        "#!/bin/sh\necho broken >&2; exit 3",
    )
    .unwrap();
    let log = Arc::new(Mutex::new(String::new()));
    let sink = log.clone();
    let builder = project.builder().on_progress(move |progress| {
        if let Progress::Warning { message } = progress {
            sink.lock().unwrap().push_str(&message);
        }
    });
    let recipe = Recipe::load(context.join("Dockerfile"), &[]).unwrap();
    let template = builder.build(&recipe).unwrap();

    let log = log.lock().unwrap();
    assert!(
        log.contains("training failed") && log.contains("status 3, after: broken"),
        "{log}"
    );
    let templates = Templates::at(project.home.path()).unwrap();
    let sandbox = template.start().unwrap();
    assert_eq!(
        stdout(&sandbox.fork(1).unwrap()[0], bash("echo usable")),
        "usable\n"
    );
    templates.remove("app").unwrap();
    let unused = templates.unused().unwrap();
    assert!(
        unused.iter().all(|entry| !entry.what.contains("snapshot")),
        "{unused:?}"
    );
}
