//! The throughput of vsock and of the block device, with the same program in both systems' guests.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use crc32fast::Hasher;
use spacelet_vmm::{Language, Program, Sandbox};

use crate::bench::{Bench, Setup};
use crate::error::{During, Error, Result, check};
use crate::jobs::RUN_TIMEOUT;
use crate::samples::{Series, System};

const SERVICE: &str = include_str!("../guest/transfers.py");
const PORT: u32 = 6;
const MIB: usize = 1 << 20;
const PAGE: usize = 4096;

/// The case, the measure, the kind that the service knows, and the size of each call.
const TRANSFERS: [(&str, &str, &str, usize); 6] = [
    ("vsock", "host to guest", "receive", MIB),
    ("vsock", "guest to host", "send", MIB),
    ("block, 1 MiB", "read", "read", MIB),
    ("block, 1 MiB", "write", "write", MIB),
    ("block, 4 KiB", "read", "read", PAGE),
    ("block, 4 KiB", "write", "write", PAGE),
];

type Link = BufReader<UnixStream>;

/// Times `runs` transfers of each kind, of `mib` MiB, or a sixteenth of that in small blocks.
pub fn io(setup: &Setup, runs: Option<u32>, mib: Option<u32>) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    let (runs, mib) = (bench.count(runs, 20, 3), bench.count(mib, 128, 16));
    (setup.progress)("starting the guests");
    let peer = bench.peer.as_ref().map(|it| it.boot_with_disk());
    let peer = peer.transpose()?;
    let sandbox = bench.builder().open()?.start()?;
    let as_root = Program::code(Language::Bash, r#"exec sudo python3 -c "$1""#);
    let service = as_root.args([SERVICE]).timeout(RUN_TIMEOUT * 100);
    thread::scope(|scope| {
        let running = scope.spawn(|| sandbox.run(&service));
        let measure = || {
            let ours = reach(|| connect(&sandbox), || running.is_finished())?;
            let mut links = vec![(System::Spacelet, ours)];
            if let Some(peer) = &peer {
                let _output = peer.submit(SERVICE)?;
                let link = reach(|| peer.connect(PORT, ""), || false)?;
                links.push((System::Firecracker, link));
            }
            take_turns(&bench, &mut links, runs, mib as usize * MIB)
        };
        let measured = measure();
        // A service that failed has the better explanation, once it has had time to give it.
        if measured.is_err() {
            thread::sleep(Duration::from_secs(2));
        }
        sandbox.kill();
        match running.join() {
            Ok(Ok(output)) if measured.is_err() => {
                check("the guest's service", &output.stderr, "").and(measured)
            }
            _ => measured,
        }
    })?;
    Ok(bench.finish())
}

fn connect(sandbox: &Sandbox) -> io::Result<Link> {
    let stream = sandbox.connect_vsock(PORT).map_err(io::Error::other)?;
    stream.set_read_timeout(Some(RUN_TIMEOUT))?;
    Ok(BufReader::new(stream))
}

/// Connects until the service answers.
fn reach(connect: impl Fn() -> io::Result<Link>, has_ended: impl Fn() -> bool) -> Result<Link> {
    let deadline = Instant::now() + RUN_TIMEOUT;
    while !has_ended() && Instant::now() < deadline {
        if let Ok(mut link) = connect()
            && read_line(&mut link).is_ok_and(|line| line == "ready\n")
        {
            return Ok(link);
        }
        thread::sleep(Duration::from_millis(200));
    }
    Err(io::ErrorKind::ConnectionRefused).during("reach the service in the guest")
}

/// Each kind's first transfer is not timed, and has its every byte checked. Summing would take
/// longer than moving them, so the others are checked by their length.
fn take_turns(bench: &Bench, links: &mut [(System, Link)], runs: u32, size: usize) -> Result<()> {
    let root_disk = bench.builder().files()?.root_disk;
    let pattern = Vec::from_iter((0..MIB).map(|index| (index % 251) as u8));
    for (case, measure, kind, block) in TRANSFERS {
        (bench.setup.progress)(&format!("timing {case}, {measure}"));
        let (pattern, size) = (
            &pattern[..block],
            if block < MIB { size / 16 } else { size },
        );
        let (size, sum) = match kind {
            "read" => sum_of_file(&root_disk, size, block).during("read the root disk")?,
            _ => (size, sum_of_repeats(pattern, size)),
        };
        let mut space = vec![1; block];
        for run in 0..=runs {
            for (system, link) in &mut *links {
                let what = format!("{system:?}'s {case}, {measure}");
                let start = Instant::now();
                let answer = transfer(link, kind, size, pattern, &mut space, run == 0)
                    .during(format_args!("time {what}"))?;
                let speed = size as f64 / MIB as f64 / start.elapsed().as_secs_f64();
                let sum = if run == 0 { sum } else { 0 };
                check(what, answer.as_bytes(), &format!("{size} {sum}\n"))?;
                if run > 0 {
                    bench.record_as("MiB/s", bench.label(*system, case, measure), speed);
                }
            }
        }
    }
    Ok(())
}

/// Returns the receiver's account of it: the bytes, and their sum or else 0.
fn transfer(
    link: &mut Link,
    kind: &str,
    size: usize,
    pattern: &[u8],
    space: &mut [u8],
    summed: bool,
) -> io::Result<String> {
    let block = pattern.len();
    (link.get_mut()).write_all(format!("{kind} {size} {block} {summed}\n").as_bytes())?;
    let mut sum = Hasher::new();
    for _ in 0..size / block {
        match kind {
            "receive" => link.get_mut().write_all(pattern)?,
            "send" => link.read_exact(space)?,
            _ => break,
        }
        if summed {
            sum.update(space);
        }
    }
    let answer = read_line(link)?;
    Ok(match kind {
        "send" => format!("{size} {}\n", sum.finalize()),
        _ => answer,
    })
}

fn read_line(link: &mut Link) -> io::Result<String> {
    let mut line = String::new();
    link.take(100).read_line(&mut line).map(|_| line)
}

fn sum_of_repeats(pattern: &[u8], size: usize) -> u32 {
    let mut sum = Hasher::new();
    (0..size / pattern.len()).for_each(|_| sum.update(pattern));
    sum.finalize()
}

/// How many whole blocks' bytes the file has, up to `size`, and their sum.
fn sum_of_file(path: &Path, size: usize, block: usize) -> io::Result<(usize, u32)> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(size as u64)
        .read_to_end(&mut bytes)?;
    bytes.truncate(bytes.len() / block * block);
    Ok((bytes.len(), crc32fast::hash(&bytes)))
}
