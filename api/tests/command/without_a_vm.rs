//! What the command answers before any VM starts.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::thread;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{BINARY, spacelet, text};

/// A folder with a few files, in which commands run with an empty state folder.
struct TestFolder(TempDir);

impl TestFolder {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("home")).unwrap();
        for (name, content) in [
            ("a.py", ""),
            ("a.rb", ""),
            (
                "good.toml",
                "\u{feff}allow = ['*.Example.com']\r\ndeny = ['admin.example.com']",
            ),
            ("bad.toml", "allow = [\n'a.test',\n'b.test:port']"),
            (
                "secret.toml",
                "[[secret]]\nhost = 'a.test'\nenv = 'NO_SUCH_TOKEN'",
            ),
            ("roots.toml", "roots = ['gone.pem']"),
            ("token.txt", "abc"),
            (
                "token.toml",
                "[[secret]]\nhost = 'a.test'\nfile = 'token.txt'",
            ),
            (
                "via.toml",
                "upstream.url = 'http://user:pw@proxy.test:3128'",
            ),
        ] {
            fs::write(folder.path().join(name), content).unwrap();
        }
        Self(folder)
    }

    /// Returns the status, standard output and standard error. The command must leave no state behind.
    fn run(&self, command: &mut Command) -> (Option<i32>, String, String) {
        let home = self.0.path().join("home");
        command.current_dir(&self.0).env("SPACELET_HOME", &home);
        let output = command.output().unwrap();
        assert_eq!(fs::read_dir(home).unwrap().count(), 0, "{command:?}");
        (
            output.status.code(),
            text(&output.stdout),
            text(&output.stderr),
        )
    }

    /// The command must fail with one line that has all of `words`. Returns standard output and that line.
    #[track_caller]
    fn expect_failure(
        &self,
        command: &mut Command,
        status: i32,
        words: &[&str],
    ) -> (String, String) {
        let (seen, stdout, stderr) = self.run(command);
        assert_eq!(
            (seen, stderr.lines().count()),
            (Some(status), 1),
            "{stderr}"
        );
        assert!(words.iter().all(|word| stderr.contains(word)), "{stderr}");
        (
            stdout,
            stderr.strip_prefix("spacelet: ").unwrap().trim_end().into(),
        )
    }
}

fn command_line(line: &str) -> Command {
    spacelet(&Vec::from_iter(line.split(' ')))
}

#[test]
fn a_wrong_run_gets_one_line_with_the_cause_and_the_fix() {
    let folder = TestFolder::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = format!("--publish {} a.py", taken.local_addr().unwrap().port());
    for (line, cause, fix) in [
        ("gone.py", "\"gone.py\": No such file", "check the path"),
        (
            "--file gone.csv a.py",
            "\"gone.csv\": No such file",
            "check the path",
        ),
        ("--template gone a.py", "no template named \"gone\"", "base"),
        ("--memory 512 a.py", "--memory", "a number and a unit"),
        ("--memory 1M a.py", "memory size", "128"),
        ("--disk 1K a.py", "disk size", "16"),
        ("--cpus 0 a.py", "CPU", "8"),
        ("--cpus many a.py", "--cpus", "--help"),
        ("--timeout soon a.py", "--timeout", "such as"),
        ("--alow a.test a.py", "--alow", "--allow"),
        ("a.rb", "language of \"a.rb\"", "--lang"),
        (
            "--output a.py/out a.py",
            "Not a directory",
            "give --output another",
        ),
        (
            "--allow a.test:port a.py",
            "--allow: \"a.test:port\"",
            "port",
        ),
        ("--deny a.*.test a.py", "--deny: \"a.*.test\"", "*"),
        ("--resolve a.test a.py", "--resolve", "such as"),
        (
            "--resolve a.test=b.test a.py",
            "--resolve: \"b.test\"",
            "address",
        ),
        (
            "--policy gone.toml a.py",
            "\"gone.toml\": No such file",
            "check the path",
        ),
        ("--policy bad.toml a.py", "\"bad.toml\", line 3", "port"),
        (
            "--policy secret.toml a.py",
            "\"secret.toml\", line 3",
            "export it",
        ),
        (
            "--policy roots.toml a.py",
            "\"roots.toml\", line 1",
            "gone.pem",
        ),
        (
            "--policy token.toml --file . a.py",
            "\"token.txt\" holds a secret",
            "move it",
        ),
        (
            "--policy via.toml --file . a.py",
            "\"via.toml\" holds a secret",
            "move it",
        ),
        ("--publish 80:0 a.py", "--publish", "such as"),
        (&busy, "already in use", "give --publish another"),
        (
            "--audit gone/log a.py",
            "\"gone/log\"",
            "give --audit another",
        ),
    ] {
        let (stdout, _) =
            folder.expect_failure(&mut command_line(&format!("run {line}")), 2, &[cause, fix]);
        assert_eq!(stdout, "");
        let (stdout, message) =
            folder.expect_failure(&mut command_line(&format!("run --json {line}")), 2, &[]);
        let result: Value = serde_json::from_str(&stdout).unwrap();
        let fields = ["status", "exit_code", "error"].map(|name| &result[name]);
        assert_eq!(json!(fields), json!(["failed", 2, message]));
    }
}

#[test]
fn an_unknown_emulation_setting_is_refused() {
    let mut command = command_line("run a.py");
    command.env("SPACELET_EMULATE", "perhaps");
    TestFolder::new().expect_failure(&mut command, 2, &["\"perhaps\"", "auto, never or always"]);
}

/// `spacelet run` without privileges, in a namespace whose `/dev` holds only what `setup` makes.
fn with_own_devices(setup: &str, setting: &str) -> Command {
    let script = format!(
        "mount -t tmpfs none /dev; {setup}; exec setpriv --bounding-set=-all \"$0\" run a.py"
    );
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-ec", &script, BINARY]);
    command.env("SPACELET_EMULATE", setting);
    command
}

#[test]
fn no_access_to_kvm_is_an_error_and_never_a_fallback() {
    let mut command = with_own_devices("umask 777; touch /dev/kvm", "auto");
    TestFolder::new().expect_failure(&mut command, 125, &["no permission", "usermod -aG kvm"]);
}

#[test]
fn without_kvm_the_emulated_host_can_be_forbidden() {
    let mut command = with_own_devices("true", "never");
    TestFolder::new().expect_failure(&mut command, 125, &["no KVM", "SPACELET_EMULATE is never"]);
}

#[test]
fn exec_fails_if_the_server_has_dropped_output() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let events = [
            json!({"type": "started", "id": 1}),
            json!({"type": "stdout", "text": "part"}),
            json!({"type": "missed"}),
            json!({"type": "ended", "status": "exited", "exit_code": 0, "denied": []}),
        ];
        let body = events.map(|event| format!("{event}\n")).concat();
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        stream.read_line(&mut String::new()).unwrap();
        write!(stream.get_mut(), "HTTP/1.1 200 OK\r\n\r\n{body}").unwrap();
        io::copy(&mut stream, &mut io::sink())
    });
    let mut command = command_line(&format!("sandbox exec --url {url} box true"));
    command.env("SPACELET_API_KEY", "key");
    let (stdout, _) =
        TestFolder::new().expect_failure(&mut command, 125, &["dropped some of the output"]);
    assert_eq!(stdout, "part");
}

#[test]
fn doctor_creates_nothing() {
    let (_, report, stderr) = TestFolder::new().run(&mut command_line("doctor"));
    let kernel = report.lines().find(|line| line.contains("guest kernel"));
    assert!(!kernel.unwrap().contains("built, in"), "{report}");
    assert_eq!(stderr, "");
}

#[test]
fn policy_check_explains_each_verdict() {
    let mut command =
        command_line("policy check good.toml www.example.com:443 admin.example.com:80 a.test:22");
    let expected = "\
        allow www.example.com:443: the rule \"*.Example.com\" allows it\n\
        deny admin.example.com:80: the rule \"admin.example.com\" denies it\n\
        deny a.test:22: no rule allows it; to allow it, add --allow a.test:22\n";
    let outcome = TestFolder::new().run(&mut command);
    assert_eq!(outcome, (Some(0), expected.into(), String::new()));
}

#[test]
fn policy_check_gives_no_verdict_if_the_file_or_a_destination_is_bad() {
    for (line, cause) in [
        ("bad.toml a.test:80", "\"bad.toml\", line 3"),
        ("good.toml a.test:80 *.test:80", "write HOST:PORT"),
        ("good.toml", "HOST:PORT"),
    ] {
        let mut command = command_line(&format!("policy check {line}"));
        assert_eq!(
            TestFolder::new()
                .expect_failure(&mut command, 2, &[cause])
                .0,
            ""
        );
    }
}

#[test]
fn a_wrong_benchmark_is_refused_before_anything_is_measured() {
    let folder = TestFolder::new();
    for (line, cause) in [
        ("restore --runs 0", "--runs"),
        ("restore --only warm", "single"),
        ("restore --at-once 2,999", "256"),
        ("restore --samples a.txt", ".json or .csv"),
        ("restore --plot gone/a.svg", "\"gone/a.svg\": No such file"),
        ("restore --only cold --clock counted", "without --clock"),
        ("boot --kernel home", "\"home\": is a directory"),
        ("boot --firecracker gone", "\"gone\": No such file"),
        ("boot --firecracker /bin/true", "--version"),
        ("density --memory 1M", "128"),
        ("io --size 1K", "1M to 1G"),
    ] {
        folder.expect_failure(&mut command_line(&format!("bench {line}")), 2, &[cause]);
    }
}
