//! Faults of the host end in a clear error or in a recovery, and never in a wrong answer.

use std::fs::File;
use std::process::Command;

use rustix::process::{Signal, getpid, kill_process};
use spacelet_vmm::StopReason::HostFailure;
use spacelet_vmm::{Result, Template};

use crate::processes::{descendants, is_gone, wait_until};
use crate::subprocess::{self, limit_descriptors};
use crate::support::*;

fn template_without_huge_pages() -> Result<Template> {
    Template::builder("base").huge_pages(false).open()
}

#[test]
fn a_killed_zygote_takes_its_sandboxes_and_is_started_again() {
    if !subprocess::is_subprocess() {
        template();
        return subprocess::assert_passes(subprocess::this_test());
    }
    let template = template_without_huge_pages().unwrap();
    let parent = template.start().unwrap();
    stdout(&parent, bash("echo kept >file"));
    let copies = parent.to_template().unwrap();
    let mut victim = parent;
    for _ in 0..2 {
        let process_tree = descendants(getpid());
        let [_zygote_parent, zygote, _worker] = process_tree[..] else {
            panic!("expected three helper processes: {process_tree:?}");
        };
        kill_process(zygote, Signal::KILL).unwrap();
        assert_stopped(
            HostFailure,
            victim.run(&bash("true")),
            "its worker process died",
        );
        wait_until("they have gone", || {
            process_tree.iter().all(|&pid| is_gone(pid))
        });
        victim = copies.start().unwrap();
        assert_eq!(stdout(&victim, bash("echo $(<file)")), "kept\n");
    }
    assert_eq!(
        stdout(&template.start().unwrap(), bash("echo fine")),
        "fine\n"
    );
}

#[test]
fn a_full_disk_of_the_host_ends_the_sandbox_that_writes_to_it() {
    if !subprocess::is_subprocess() {
        template();
        let folder = tempfile::tempdir().unwrap();
        let mut unshare = Command::new("unshare");
        let mount = r#"mount -t tmpfs -o size=2m small "$SPACELET_SCRATCH" && exec "$@""#;
        unshare.args(["--map-root-user", "--mount", "sh", "-c", mount, "sh"]);
        unshare.env("SPACELET_SCRATCH", folder.path());
        return subprocess::assert_passes(subprocess::this_test_under(unshare));
    }
    let template = template_without_huge_pages().unwrap();
    let [victim, neighbour] = [(); 2].map(|()| template.start().unwrap());
    // Nothing here would notice a lost write.
    let ended = victim.run(&bash("head -c 4M /dev/zero >big; sync; echo stored"));
    assert_stopped(
        HostFailure,
        ended,
        "the host cannot store the guest's disk: No space left",
    );
    assert_eq!(stdout(&neighbour, bash("echo fine")), "fine\n");
}

#[test]
fn with_few_descriptors_left_each_step_works_or_says_so() {
    if !subprocess::is_subprocess() {
        template();
        return subprocess::assert_passes(subprocess::this_test());
    }
    limit_descriptors(200);
    /// Tries `step` with one more free descriptor each time, until it works.
    #[track_caller]
    fn with_fewest_descriptors<T>(step: impl Fn() -> Result<T>) -> T {
        let mut error = String::new();
        for free in 0..40 {
            let mut open_files =
                Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
            open_files.truncate(open_files.len().checked_sub(free).unwrap());
            error = match step() {
                Ok(value) if free > 0 => return value,
                Ok(_) => panic!("it needs no descriptor"),
                Err(error) => error.to_string().to_lowercase(),
            };
            let names_the_cause = ["too many open files", "too many files open"]
                .iter()
                .any(|cause| error.contains(cause));
            assert!(names_the_cause, "with {free} free: {error}");
        }
        panic!("it never worked: {error}")
    }
    let template = with_fewest_descriptors(template_without_huge_pages);
    let sandbox = with_fewest_descriptors(|| {
        let sandbox = template.start()?;
        assert_eq!(
            sandbox.run(&bash("echo kept | tee file"))?.stdout,
            b"kept\n"
        );
        Ok(sandbox)
    });
    assert_eq!(
        with_fewest_descriptors(|| sandbox.files().read("file")),
        b"kept\n"
    );
    let (_folder, store) = crate::saving::store();
    with_fewest_descriptors(|| sandbox.save(&store, "work"));
    let copy =
        with_fewest_descriptors(|| store.resume("work")?.start()?.run(&bash("echo $(<file)")));
    assert_eq!(copy.stdout, b"kept\n");
    assert_eq!(stdout(&sandbox, bash("echo $(<file)")), "kept\n");
}
