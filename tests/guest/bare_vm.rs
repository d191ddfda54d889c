//! The lower layer, with Linux's own drivers and a small vsock service as PID 1.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Signal};
use sha2::{Digest, Sha256};
use spacelet_image::cache::Recipe;
use spacelet_machine::arch::probe;
use spacelet_machine::memory::memory_file;
use spacelet_vmm::{
    Attachments, BootConfig, Error, Home, Hypervisor, Snapshot, SnapshotProblem, StopReason, Vm,
};

use crate::processes::wait_until;
use crate::subprocess;
use crate::support::{TIMEOUT, text};

const SERVICE: &str = include_str!("../programs/vsock_service.py");
const PORT: u32 = 5;

static HYPERVISOR: LazyLock<Hypervisor> = LazyLock::new(|| Hypervisor::open().unwrap());

/// The service, saved once it listens.
static SAVED: LazyLock<Snapshot> = LazyLock::new(|| {
    let (attachments, ports_dialled) = attachments();
    let vm = Vm::boot(
        &HYPERVISOR,
        &linux("init=/usr/bin/python3 -- /dev/vdb").memory(128 << 20),
        attachments,
    )
    .unwrap();
    assert_eq!(
        ports_dialled.recv_timeout(TIMEOUT),
        Ok(1),
        "{}",
        vm.console_tail()
    );
    save(&vm)
});

fn cached_file(recipe: &Recipe, file: &str) -> File {
    let entry = Home::from_env()
        .unwrap()
        .cache()
        .build(recipe, &|_| {})
        .unwrap();
    File::open(entry.path().join(file)).unwrap()
}

fn root_disk() -> File {
    cached_file(&spacelet_image::BASE, spacelet_image::ROOT_DISK)
}

fn linux(parameters: &str) -> BootConfig {
    BootConfig::new(cached_file(
        &spacelet_guest_kernel::RECIPE,
        spacelet_guest_kernel::IMAGE,
    ))
    .cmdline(format!("quiet root=/dev/vda {parameters}"))
}

fn file_with(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// The host refuses each connection from the guest, but reports its port.
fn attachments() -> (Attachments, Receiver<u32>) {
    let (sender, ports_dialled) = mpsc::channel();
    let attachments = Attachments::new()
        .disk(root_disk())
        .disk(file_with(format!("{SERVICE:\n<8192}").as_bytes()))
        .writable_disk(file_with(&[0; 8192]), file_with(&[]), 8192)
        .on_connect(move |port| sender.send(port).ok().and(None));
    (attachments, ports_dialled)
}

/// The files are removed at once, and the open snapshot keeps working.
fn save(vm: &Vm) -> Snapshot {
    let parent = tempfile::tempdir().unwrap();
    vm.save(parent.path().join("saved")).unwrap();
    Snapshot::open(parent.path().join("saved")).unwrap()
}

fn restore(snapshot: &Snapshot) -> Vm {
    Vm::restore(&HYPERVISOR, snapshot, attachments().0).unwrap()
}

fn open(vm: &Vm, first_bytes: &[u8]) -> UnixStream {
    let mut stream = vm.connect(PORT).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(first_bytes).unwrap();
    stream
}

fn answer(mut stream: UnixStream) -> String {
    stream.shutdown(Shutdown::Write).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

fn ask(vm: &Vm, request: &str) -> String {
    answer(open(vm, request.as_bytes()))
}

fn wait_for_console(vm: &Vm, word: &str) -> String {
    wait_until(word, || {
        assert_eq!(
            vm.wait_timeout(Duration::ZERO),
            None,
            "{}",
            vm.console_tail()
        );
        vm.console_tail().contains(word)
    });
    vm.console_tail()
}

#[test]
fn eight_vcpus_and_8_gib_boot_and_restore() {
    let script = "echo waiting; read; echo $(nproc) $(getconf _PHYS_PAGES) done; read";
    let config = linux(&format!("init=/bin/bash -- -c \"{script}\""))
        .cpus(8)
        .memory(8 << 30);
    let vm = Vm::boot(&HYPERVISOR, &config, Attachments::new().disk(root_disk())).unwrap();
    wait_for_console(&vm, "waiting");
    let snapshot = save(&vm);
    drop(vm);
    let vm = Vm::restore(&HYPERVISOR, &snapshot, Attachments::new().disk(root_disk())).unwrap();
    vm.send_console_input(b"\n");
    let console = wait_for_console(&vm, "done");
    let words = Vec::from_iter(console.split_whitespace());
    assert!(
        matches!(words[..], [.., "8", pages, "done"] if pages.parse::<u64>().unwrap() > 2_000_000),
        "{console}"
    );
}

#[test]
fn snapshots_of_restored_machines_keep_memory_and_disk_separate() {
    let first = restore(&SAVED);
    assert_eq!(ask(&first, "sone"), " ");
    let snapshot = save(&first);
    first.resume().unwrap();
    assert_eq!(ask(&first, "stwo"), "one one");

    let second = restore(&snapshot);
    assert_eq!(ask(&second, "sthree"), "one one");
    assert_eq!(ask(&restore(&save(&second)), "s"), "three three");
    assert_eq!(ask(&first, "s"), "two two");
    assert_eq!(ask(&restore(&SAVED), "s"), " ");
}

#[test]
fn timers_fire_after_a_restore_and_the_monotonic_clock_does_not_jump() {
    let vm = restore(&SAVED);
    let start = std::time::Instant::now();
    let before: f64 = ask(&vm, "c").parse().unwrap();
    let snapshot = save(&vm);
    let until_saved = start.elapsed();
    thread::sleep(Duration::from_secs(3));
    let start = std::time::Instant::now();
    let after: f64 = ask(&restore(&snapshot), "c").parse().unwrap();
    let running = (until_saved + start.elapsed()).as_secs_f64();
    assert!(
        before < after && after - before < running + 1.0,
        "{before} to {after} in {running}"
    );
}

#[test]
fn pausing_again_and_again_loses_no_byte() {
    let vm = restore(&SAVED);
    let data = Vec::from_iter((0..2_000_000u32).map(|index| (index % 251) as u8));
    let mut stream = open(&vm, b"e");
    let mut writer = stream.try_clone().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&data).unwrap());
        for expected in data.chunks(50_000) {
            vm.pause().unwrap();
            vm.resume().unwrap();
            let mut seen = vec![0; expected.len()];
            stream.read_exact(&mut seen).unwrap();
            assert!(seen == expected);
        }
    });
}

#[test]
fn many_streams_are_open_at_once() {
    let vm = restore(&SAVED);
    let streams = Vec::from_iter((0..100).map(|index| open(&vm, format!("e{index}").as_bytes())));
    for (index, stream) in streams.into_iter().enumerate().rev() {
        assert_eq!(answer(stream), index.to_string());
    }
}

#[test]
fn twenty_megabytes_in_small_writes_reach_a_slow_reader() {
    let vm = restore(&SAVED);
    let data = Vec::from_iter((0..20_000_000u32).map(|index| (index % 251) as u8));
    let mut stream = open(&vm, b"D");
    for piece in data.chunks(200) {
        stream.write_all(piece).unwrap();
    }
    assert_eq!(answer(stream), format!("{:x}", Sha256::digest(&data)));
}

#[test]
fn the_guest_can_close_its_half_first() {
    let (attachments, ports_dialled) = attachments();
    let vm = Vm::restore(&HYPERVISOR, &SAVED, attachments).unwrap();
    let mut stream = open(&vm, b"f");
    let mut received = Vec::new();
    stream.read_to_end(&mut received).unwrap();
    assert_eq!(text(&received), "bye");
    stream.write_all(b"still here").unwrap();
    drop(stream);
    assert_eq!(ports_dialled.recv_timeout(TIMEOUT), Ok(10));
}

#[test]
fn a_closed_port_and_a_read_only_disk_refuse() {
    let vm = restore(&SAVED);
    assert_eq!(vm.connect(PORT + 1).unwrap().read(&mut [0]).unwrap(), 0);
    assert_eq!(ask(&vm, "r"), "Operation not permitted");
}

/// A snapshot of a guest that spins, with one writable disk.
fn tiny_snapshot(parent: &Path) -> PathBuf {
    let config = BootConfig::new(memory_file(&probe::elf(&[0xeb, 0xfe])).unwrap()).memory(2 << 20);
    let attachments = Attachments::new().writable_disk(file_with(&[0; 4096]), file_with(&[]), 4096);
    let vm = Vm::boot(&HYPERVISOR, &config, attachments).unwrap();
    let folder = parent.join("saved");
    vm.save(&folder).unwrap();
    assert!(
        vm.save(&folder)
            .unwrap_err()
            .to_string()
            .contains("File exists")
    );
    vm.kill();
    assert!(matches!(
        vm.save(parent.join("dead")),
        Err(Error::Stopped {
            reason: StopReason::Killed,
            ..
        })
    ));
    assert_eq!(fs::read_dir(parent).unwrap().count(), 1);
    folder
}

#[test]
fn a_damaged_or_foreign_snapshot_is_refused_by_name() {
    let damaged = |name: &str| SnapshotProblem::Damaged(name.into());
    type Damage = fn(&File);
    let cases: [(&str, Damage, SnapshotProblem); 8] = [
        (
            "state",
            |file| file.set_len(1000).unwrap(),
            damaged("state"),
        ),
        (
            "state",
            |file| file.write_all_at(b"flip", 3000).unwrap(),
            damaged("state"),
        ),
        (
            "state",
            |file| file.write_all_at(b"QEVM", 0).unwrap(),
            SnapshotProblem::Foreign,
        ),
        (
            "state",
            |file| file.write_all_at(&[9], 8).unwrap(),
            SnapshotProblem::Version(9),
        ),
        (
            "memory",
            |file| file.set_len(1 << 20).unwrap(),
            damaged("memory"),
        ),
        (
            "memory",
            |file| file.write_all_at(&[1], 1 << 19).unwrap(),
            damaged("memory"),
        ),
        (
            "layer-0",
            |file| file.write_all_at(&[1], 0).unwrap(),
            damaged("layer-0"),
        ),
        (
            "checksums",
            |file| file.set_len(17).unwrap(),
            damaged("checksums"),
        ),
    ];
    for (name, damage, expected) in cases {
        let parent = tempfile::tempdir().unwrap();
        let folder = tiny_snapshot(parent.path());
        damage(&File::options().write(true).open(folder.join(name)).unwrap());
        assert!(
            matches!(Snapshot::open(&folder), Err(Error::Snapshot(problem)) if problem == expected),
            "{expected}"
        );
    }
}

#[test]
fn a_process_that_dies_in_a_save_leaves_no_snapshot() {
    const FOLDER: &str = "TEST_FOLDER";
    if let Some(parent) = std::env::var_os(FOLDER) {
        subprocess::set_rlimit(Resource::Core, 0);
        subprocess::set_rlimit(Resource::Fsize, 1 << 20);
        panic!("it survived: {:?}", tiny_snapshot(parent.as_ref()));
    }
    let parent = tempfile::tempdir().unwrap();
    let mut env = std::process::Command::new("env");
    env.arg("--default-signal").env(FOLDER, parent.path());
    let ended = subprocess::this_test_under(env).output().unwrap();
    assert_eq!(
        ended.status.signal(),
        Some(Signal::XFSZ.as_raw()),
        "{ended:?}"
    );
    let names = Vec::from_iter(
        fs::read_dir(&parent)
            .unwrap()
            .map(|entry| entry.unwrap().file_name()),
    );
    assert!(matches!(&names[..], [draft] if draft.as_encoded_bytes().starts_with(b".snapshot-")));
}

#[test]
fn a_restore_needs_the_same_disks() {
    let parent = tempfile::tempdir().unwrap();
    let snapshot = Snapshot::open(tiny_snapshot(parent.path())).unwrap();
    let error_with = |attachments| {
        Vm::restore(&HYPERVISOR, &snapshot, attachments)
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        error_with(Attachments::new()),
        "the number of disks is 0, but the snapshot has 1"
    );
    assert!(
        error_with(Attachments::new().disk(file_with(&[0; 4096])))
            .contains("does not match the snapshot")
    );
}

#[test]
fn a_file_that_is_not_a_kernel_is_refused() {
    for bytes in [&b""[..], b"\x7fELF", &[7; 100_000]] {
        let error = Vm::boot(
            &HYPERVISOR,
            &BootConfig::new(file_with(bytes)),
            Attachments::new(),
        )
        .unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("the kernel is not a whole x86-64 vmlinux or bzImage"),
            "{error}"
        );
    }
}
