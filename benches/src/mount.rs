//! `git status` and a long read on a mounted folder, beside the same on the guest's own disk.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use spacelet_vmm::{Language, Mount, Program, Sandbox};

use crate::bench::{Bench, Setup};
use crate::error::{During, Error, Result, check};
use crate::jobs::RUN_TIMEOUT;
use crate::samples::{Series, System};

const FILES_PER_FOLDER: u32 = 10;
/// Each place's name, and its path in the guest.
const PLACES: [(&str, &str); 2] = [("own disk", "/home/user/own"), ("mount", "/work")];
/// Each step's name and its command. Git reads a file again if it is no older than the index, hence
/// the wait.
const PREPARATION: [(&str, &str); 3] = [
    (
        "copying the large file",
        "mkdir /home/user/own; cp /work/large /home/user/own",
    ),
    (
        "copying the small files",
        "cp -r /work/repository /home/user/own; sleep 1",
    ),
    (
        "making the repositories",
        "cd /home/user/own/repository; git init -q --template=; git add .
        git -c user.name=A -c user.email=a@example.com -c gc.auto=0 commit -qm first
        git repack -adq; cp -r .git /work/repository; git -C /work/repository status --short; sync",
    ),
];
const DROP_CACHES: &str = "sync; echo 3 | sudo tee /proc/sys/vm/drop_caches >/dev/null";

/// Times `git status` in a repository of `files` files, and reading a file of `mib` MiB.
pub fn mount(setup: &Setup, runs: Option<u32>, files: u32, mib: u32) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    bench.progress("making the files");
    let folder = tempfile::tempdir_in(&bench.scratch).during("make a folder to mount")?;
    make_files(folder.path(), files, mib).during("make the files to mount")?;
    let mount = Mount::new(&folder, "/work")?.writable(true);
    let sandbox = bench.open_template()?.sandbox().mount(mount).start()?;
    for (step, command) in PREPARATION {
        bench.progress(step);
        run(&sandbox, command, "/", "")?;
    }

    let status = "git -C repository status --short";
    let read = "dd if=large bs=1M 2>&1 >/dev/null | head -1";
    let records = format!("{mib}+0 records in\n");
    let cases = [
        (
            format!("git status of {files} files, first"),
            status,
            "",
            true,
        ),
        (
            format!("git status of {files} files, again"),
            status,
            "",
            false,
        ),
        (format!("reading {mib} MiB"), read, &records, true),
    ];
    let timed_rounds = bench.count(runs, 10, 2);
    for round in 0..timed_rounds + u32::from(bench.counts_exits()) {
        for (place, path) in PLACES {
            bench.progress(&format!("timing the {place}"));
            for (case, command, expected, is_cold) in &cases {
                if *is_cold {
                    // The programs themselves are loaded again, since they are not what is compared.
                    let load =
                        format!("{DROP_CACHES}; git --version; dd --version; head --version");
                    run(&sandbox, &format!("({load}) >/dev/null"), "/", "")?;
                }
                let label = bench.label(System::Spacelet, case, place);
                let work = || run(&sandbox, command, path, expected);
                bench.time_or_trace(label, round == timed_rounds, work)?;
            }
        }
    }
    Ok(bench.finish())
}

fn make_files(folder: &Path, files: u32, mib: u32) -> io::Result<()> {
    for index in 0..files {
        let parent = index / FILES_PER_FOLDER;
        let parent = folder.join(format!("repository/{}/{parent}", parent / FILES_PER_FOLDER));
        fs::create_dir_all(&parent)?;
        fs::write(parent.join(format!("{index}.txt")), index.to_string())?;
    }
    let mut contents = io::repeat(1).take(u64::from(mib) << 20);
    io::copy(&mut contents, &mut File::create(folder.join("large"))?).map(drop)
}

fn run(sandbox: &Sandbox, command: &str, folder: &str, expected: &str) -> Result<()> {
    let program = Program::code(Language::Bash, format!("set -e; cd {folder}; {command}"));
    let output = sandbox.run(&program.timeout(RUN_TIMEOUT * 10))?;
    check(command, &[output.stdout, output.stderr].concat(), expected)
}
