//! Nothing of one run shows in the next after a rewind.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
use std::time::UNIX_EPOCH;

use spacelet_vmm::{Command, Error, Language, Mount, Sandbox};

use crate::network::internet::{Internet, SITE};
use crate::support::*;

const MIB: u64 = 1 << 20;

#[track_caller]
fn assert_invalid<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

/// Whether the sandbox's guest memory holds `text`, according to a saved copy of it.
fn memory_holds(sandbox: &Sandbox, text: &str) -> bool {
    let folder = tempfile::tempdir().unwrap();
    let store = spacelet_vmm::Store::open(folder.path()).unwrap();
    sandbox.save(&store, "copy").unwrap();
    let script = r#"grep -qaF "$1" "$0"/copy/memory*"#;
    let mut grep = std::process::Command::new("sh");
    let status = grep
        .args(["-c", script])
        .arg(folder.path())
        .arg(text)
        .status();
    match status.unwrap().code() {
        Some(0) => true,
        Some(1) => false,
        other => panic!("grep ended with {other:?}"),
    }
}

#[test]
fn files_processes_and_settings_are_gone() {
    let sandbox = template().sandbox().will_rewind(true).start().unwrap();
    let look = "cat /etc/hosts; hostname; ls -A . /tmp /dev/shm; pgrep -c sleep; echo $$";
    let before = stdout(&sandbox, bash(look));
    for _ in 0..2 {
        sandbox.rewind().unwrap();
        let change = "echo changed | sudo tee -a /etc/hosts file /tmp/file /dev/shm/file
            sudo hostname other; head -c 3M /dev/urandom >large; sync";
        stdout(&sandbox, bash(change));
        let sleeper = sandbox
            .spawn(&Command::new("sleep").args(["999"]))
            .unwrap()
            .0;
        assert!(sandbox.unshared_disk().unwrap() >= 3 * MIB);

        sandbox.rewind().unwrap();
        assert_eq!(sandbox.unshared_disk().unwrap(), 0);
        assert_eq!(stdout(&sandbox, bash(look)), before);
        assert!(sandbox.processes().unwrap().is_empty());
        // The new process has the old one's id.
        let successor = sandbox
            .spawn(&Command::new("sleep").args(["999"]))
            .unwrap()
            .0;
        assert_invalid(sleeper.kill(), "has been rewound");
        assert_eq!(successor.status().unwrap(), None);
    }
}

#[test]
fn memory_keeps_nothing_of_a_small_run_or_of_a_large_one() {
    let fill = |mib: u32| {
        let text = format!("('left' + 'over') * ({mib} << 17)");
        python(&format!("open('/dev/shm/file', 'w').write({text})"))
    };
    for mib in [1, 48] {
        let sandbox = sandbox();
        stdout(&sandbox, fill(mib));
        sandbox.rewind().unwrap();
        assert!(sandbox.usage().unwrap().memory < 40 * MIB);
        assert!(!memory_holds(&sandbox, "leftoverleftover"));
    }
    let not_rewound = sandbox();
    stdout(&not_rewound, fill(1));
    assert!(memory_holds(&not_rewound, "leftoverleftover"));
}

#[test]
fn each_run_is_warm_and_has_its_own_randomness_and_the_present_time() {
    let sandbox = sandbox();
    let code = "import os, random, time
print(os.urandom(8).hex(), random.random(), os.getpid(), int(time.time()))";
    let node = "console.log(require('crypto').randomUUID(), Math.random())";
    let mut random_values = BTreeSet::new();
    let mut pids = BTreeSet::new();
    for _ in 0..3 {
        let start = UNIX_EPOCH.elapsed().unwrap().as_secs();
        sandbox.rewind().unwrap();
        let output = stdout(&sandbox, python(code));
        let words = Vec::from_iter(output.split_whitespace());
        random_values.extend(words[..2].iter().map(|word| word.to_string()));
        pids.insert(words[2].to_owned());
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        assert!(
            (start..=now).contains(&words[3].parse().unwrap()),
            "{output}"
        );

        sandbox.rewind().unwrap();
        let output = stdout(&sandbox, javascript(node));
        random_values.extend(output.split_whitespace().map(String::from));
    }
    assert_eq!((random_values.len(), pids.len()), (12, 1));
}

#[test]
fn connections_are_closed_and_denials_dropped() {
    let internet = Internet::new();
    let (sender, connected) = std::sync::mpsc::channel();
    let server = internet.serve(SITE, 7000, move |mut stream| {
        stream.read_exact(&mut [0; 3])?;
        sender.send(()).unwrap();
        match stream.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(0),
            other => other,
        }
    });
    let sandbox = internet.sandbox(SITE.allowed_on("7000"));
    let script =
        "cat </dev/tcp/192.0.2.1/7001; exec 3<>/dev/tcp/192.0.2.1/7000; echo hi >&3; sleep 999";
    let (_process, mut events) = sandbox.spawn(&Command::shell(script)).unwrap();
    connected.recv_timeout(TIMEOUT).unwrap();

    sandbox.rewind().unwrap();
    assert_eq!(server.result().unwrap(), 0);
    assert_eq!(sandbox.take_denials(), []);
    let end =
        std::iter::repeat_with(|| events.receive()).find(|event| !matches!(event, Ok(Some(_))));
    assert_invalid(end.unwrap(), "has been rewound");
    let output = sandbox.run(&bash("cat </dev/tcp/192.0.2.1/7002")).unwrap();
    assert_eq!(output.outcome.denied.len(), 1);
}

#[test]
fn a_copy_goes_back_to_the_state_that_it_was_copied_in() {
    let parent = sandbox();
    let context = parent.create_context(Language::Python).unwrap();
    context
        .run("count = 10; open('file', 'w').write('set up')")
        .unwrap();
    let copy = parent.to_template().unwrap().start().unwrap();
    let files = copy.files();
    for _ in 0..3 {
        let context = copy.context(context.id()).unwrap();
        let cell = "count += 1; print(count, open('file').read()); open('file', 'w').write('used')";
        assert_eq!(context.run(cell).unwrap().stdout, "11 set up\n");
        stdout(&copy, bash("sync"));
        copy.rewind().unwrap();
        assert_eq!(files.read("file").unwrap(), b"set up");
    }
    assert_invalid(parent.rewind(), "a fork or a save");
    assert_eq!(context.run("print(count)").unwrap().stdout, "10\n");
}

#[test]
fn a_sandbox_with_a_mount_is_refused_and_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let mount = Mount::new(folder.path(), "/mnt").unwrap();
    let sandbox = template().sandbox().mount(mount).start().unwrap();
    assert_invalid(sandbox.rewind(), "it has mounts");
    assert_eq!(stdout(&sandbox, python("print(1)")), "1\n");
}
