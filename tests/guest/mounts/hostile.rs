//! A guest that tries to get more from a mount than its folder.

use std::os::unix::fs::symlink;
use std::sync::atomic::AtomicBool;

use rustix::fs::{CWD, RenameFlags, mkfifoat, renameat_with};
use rustix::process::getpid;
use spacelet_vmm::Jail;

use super::*;
use crate::processes::{descendants, status_field, wait_until};

const PORT: u32 = 7000;

/// A folder `inside`, with links to a folder `outside` beside it.
struct Folders(TempDir);

impl Folders {
    fn new() -> Self {
        let folders = Self(TempDir::new().unwrap());
        let path = |name| folders.path(name);
        for folder in ["inside/folder", "inside/swapped", "outside"] {
            fs::create_dir_all(path(folder)).unwrap();
        }
        fs::write(path("outside/secret"), "outside").unwrap();
        fs::write(path("inside/swapped/secret"), "inside").unwrap();
        fs::write(path("inside/set-id"), "program").unwrap();
        fs::set_permissions(path("inside/set-id"), PermissionsExt::from_mode(0o6755)).unwrap();
        symlink("../outside", path("inside/link")).unwrap();
        symlink(path("outside"), path("inside/swap-link")).unwrap();
        symlink(path("outside/secret"), path("inside/link-to-secret")).unwrap();
        mkfifoat(CWD, path("inside/fifo"), 0o644.into()).unwrap();
        folders
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    /// The name, mode, size and time of change of everything in a folder.
    fn describe(&self, name: &str) -> String {
        let output = std::process::Command::new("find")
            .arg(self.path(name))
            .args(["-printf", "%P %M %s %C@\n"])
            .output();
        text(&output.unwrap().stdout).into()
    }

    /// Runs `hostile_fuse.py`, which takes the place of the guest's kernel.
    fn attack(&self, sandbox: &Sandbox, writable: bool, case: &str) -> String {
        let code = include_str!("../../programs/hostile_fuse.py");
        let command = Command::new("python3").args(["-c", code, case]);
        let (_, mut events) = sandbox.spawn(&command).unwrap();
        // Its first output says that it listens.
        events.next().unwrap().unwrap();
        let mount = Mount::new(self.path("inside"), "/unused").unwrap();
        let stream = sandbox.connect_vsock(PORT).unwrap();
        mount
            .writable(writable)
            .serve(stream, &Jail::default())
            .unwrap();
        let output = events.output().unwrap();
        assert_eq!(text(&output.stderr), "");
        text(&output.stdout).trim().into()
    }
}

#[test]
fn a_guest_that_forges_requests_reaches_nothing_outside() {
    let folders = Folders::new();
    let outside = folders.describe("outside");
    let inside = folders.describe("inside");
    let sandbox = sandbox();

    assert_eq!(folders.attack(&sandbox, false, "change"), "all refused");
    assert_eq!(folders.describe("inside"), inside);

    assert_eq!(folders.attack(&sandbox, true, "escape"), "all refused");
    assert_eq!(folders.describe("inside"), inside);

    assert_eq!(folders.attack(&sandbox, true, "set-id"), "done");
    for name in ["set-id", "created", "made", "changed"] {
        let file = fs::metadata(folders.path("inside").join(name)).unwrap();
        assert_eq!(file.mode() & 0o7777, 0o755, "{name}");
    }

    // The host plays a second guest, which keeps swapping a folder with a link.
    let is_over = AtomicBool::new(false);
    let seen = std::thread::scope(|scope| {
        scope.spawn(|| {
            let [one, other] =
                ["inside/swapped", "inside/swap-link"].map(|name| folders.path(name));
            while !is_over.load(Ordering::SeqCst) {
                renameat_with(CWD, &one, CWD, &other, RenameFlags::EXCHANGE).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        let _stop = scopeguard::guard((), |()| is_over.store(true, Ordering::SeqCst));
        folders.attack(&sandbox, true, "race")
    });
    assert_eq!(seen, "[b'inside']");
    assert_eq!(folders.describe("outside"), outside);

    let sandbox = sandbox_with(
        Mount::new(folders.path("inside"), "/work")
            .unwrap()
            .writable(true),
    );
    sandbox.mark_files().unwrap();
    sh(
        &sandbox,
        "echo evil >secret; chmod 0 /work; chmod 755 /work",
    );
    let through_link = sandbox.download_changes(folders.path("inside/link"), Default::default());
    assert!(matches!(through_link, Err(Error::Invalid { .. })));
    assert_eq!(folders.describe("outside"), outside);
}

#[test]
fn root_in_the_guest_gets_nothing_more_and_the_server_is_jailed() {
    let folders = Folders::new();
    let outside = folders.describe("outside");
    fs::write(folders.path("inside/folder/file"), "inside").unwrap();
    let sandbox = sandbox_with(Mount::new(folders.path("inside"), "/work").unwrap());
    let attempts = "sudo mount -i --options-mode ignore -o remount,rw,suid,dev /work; cd /work
        for attempt in 'touch new' 'cat link/secret' 'cat link-to-secret' 'cat ../outside/secret' 'mknod disk b 8 0'; do
            sudo $attempt 2>/dev/null && echo $attempt
        done; echo over";
    assert_eq!(sh(&sandbox, attempts), "over\n");

    // A folder that is moved out is out of reach, even for a process that is in it.
    let reader = "cd /work/folder; echo; read line; cat file ../secret 2>&1";
    let (process, mut events) = sandbox.spawn(&Command::shell(reader).open_input()).unwrap();
    events.next().unwrap().unwrap();
    assert_eq!(folders.describe("outside"), outside);
    fs::rename(
        folders.path("inside/folder"),
        folders.path("outside/folder"),
    )
    .unwrap();
    process.write(b"\n").unwrap();
    let output = events.output().unwrap();
    assert!(!text(&output.stdout).contains("side"), "{output:?}");

    let is_server =
        |pid: &_| status_field(*pid, "Name").is_some_and(|name| name == "spacelet-mount");
    let servers = || descendants(getpid()).into_iter().filter(is_server);
    let is_jailed_here = |pid: &rustix::process::Pid| {
        let mounts = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        let root = format!(
            "{}/inside / ro,nosuid,nodev,noexec",
            folders.0.path().file_name().unwrap().display()
        );
        mounts.lines().count() == 1 && mounts.contains(&root)
    };
    let server = servers().find(is_jailed_here).unwrap();
    assert_eq!(status_field(server, "Seccomp").unwrap(), "2");
    assert_eq!(status_field(server, "CapEff").unwrap(), "0000000000000000");
    drop(sandbox);
    wait_until("the server ends", || servers().all(|pid| pid != server));
}
