//! A Dockerfile with several stages and mounts, and the disks that templates share.

use std::fs;
use std::process::Command;

use spacelet_vmm::{Recipe, Templates};

use super::Project;
use crate::examples::stdout_of;
use crate::support::*;

const DOCKERFILE: &[u8] = include_bytes!("../../programs/stages.Dockerfile");

fn recipe(project: &Project) -> Recipe {
    let recipe = Recipe::from_dockerfile(DOCKERFILE, "Dockerfile", &[]).unwrap();
    let recipe = recipe
        .target("final")
        .unwrap()
        .secret("token", "s3cr3t")
        .unwrap();
    recipe
        .context(project.home.path().join("context"))
        .public_network(false)
        .step_memory(128 << 20)
        .step_disk(64 << 20)
}

#[test]
fn stages_and_mounts_leave_only_their_results() {
    let project = Project::new();
    let context = project.home.path().join("context");
    fs::create_dir(context.join("tree")).unwrap();
    fs::write(context.join("tree/leaf"), "leaf\n").unwrap();
    stdout_of(
        Command::new("tar")
            .args(["czf", "pack.tar.gz", "tree"])
            .current_dir(&context),
    );

    let build_and_start = || {
        let template = project.builder().build(&recipe(&project)).unwrap();
        template.start().unwrap()
    };
    let sandbox = build_and_start();
    let script = "cd /t; echo $(find . | sort); cat bound runs length; stat -c '%a %u:%g %h' copied/file owned/file; ls /m /out 2>&1 | wc -l";
    assert_eq!(
        stdout(&sandbox, bash(script)),
        ". ./added ./added/leaf ./bound ./copied ./copied/file ./copied/folder ./copied/link ./copied/second \
         ./kept ./kept/c ./length ./owned ./owned/file ./replaced ./runs ./unpacked ./unpacked/tree \
         ./unpacked/tree/leaf ./volume\nleaf\nmade\nrun\n6\n644 5:6 2\n600 77:88 1\n2\n"
    );
    let templates = Templates::at(project.home.path()).unwrap();
    assert_eq!(
        templates.entrypoint("app", &[]).unwrap(),
        ["echo", "entry", "default"]
    );
    assert_eq!(
        templates.entrypoint("app", &["own".into()]).unwrap(),
        ["echo", "entry", "own"]
    );
    let disk = fs::read(templates.root_disk("app", &|_| {}).unwrap()).unwrap();
    assert!(!disk.windows(6).any(|bytes| bytes == b"s3cr3t"));

    // The bind mount's files are part of its step's key, and the cache outlasts the build.
    fs::write(context.join("tree/leaf"), "new\n").unwrap();
    let sandbox = build_and_start();
    assert_eq!(
        stdout(&sandbox, bash("cat /t/bound /t/runs")),
        "new\nmade\nrun\nrun\n"
    );
}

#[test]
fn a_template_stores_only_its_changes_to_a_source() {
    let project = Project::new();
    let context = project.home.path().join("context");
    let script = "mkdir -p root/bin root/t/gone root/t/emptied && cp busybox root/bin && cd root && \
        for name in sh find sort stat cat; do ln -s busybox bin/$name; done && \
        head -c 8M /dev/urandom >big && touch t/gone/a t/emptied/b t/linked && ln t/linked t/twin && tar cf ../root.tar .";
    stdout_of(
        Command::new("sh")
            .args(["-c", script])
            .current_dir(&context),
    );
    let templates = Templates::at(project.home.path()).unwrap();
    let build = |name: &str, recipe: Recipe| {
        let builder = spacelet_vmm::Template::builder(name).catalog(templates.clone());
        let recipe = recipe
            .public_network(false)
            .step_memory(128 << 20)
            .step_disk(64 << 20);
        builder
            .memory(128 << 20)
            .disk(64 << 20)
            .huge_pages(false)
            .build(&recipe)
            .unwrap()
    };
    let source = Recipe::new(context.join("root.tar").to_str().unwrap());
    build(
        "first",
        source
            .run("cd /t; busybox rm -r gone emptied; busybox mkdir emptied")
            .unwrap(),
    );
    let second = build(
        "second",
        Recipe::new("first")
            .context(&context)
            .copy("note", "/t/emptied/")
            .unwrap(),
    );

    let [first_disks, second_disks] =
        ["first", "second"].map(|name| templates.describe(name).unwrap().disks);
    let (shared, own): (Vec<_>, Vec<_>) = second_disks
        .iter()
        .partition(|(id, _)| first_disks.contains_key(*id));
    assert!(
        *shared[0].1 > 8 << 20 && *own[0].1 < 1 << 20,
        "{second_disks:?}"
    );
    templates.remove("first").unwrap();
    let script = "cd /t; echo $(find . | sort); old=$(stat -c %i linked); echo both >linked; cat twin; [ $old = $(stat -c %i twin) ]";
    assert_eq!(
        stdout(&second.start().unwrap(), bash(script)),
        ". ./emptied ./emptied/note ./linked ./twin\nboth\n"
    );
}
