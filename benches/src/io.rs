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
use crate::firecracker::Firecracker;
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

type Connection = BufReader<UnixStream>;

/// Times `runs` transfers of each kind, of `mib` MiB, or a sixteenth of that in small blocks.
pub fn io(setup: &Setup, runs: Option<u32>, mib: Option<u32>) -> Result<Vec<Series>, Error> {
    let bench = Bench::new(setup, false)?;
    let runs = bench.count(runs, 20, 3);
    let mib = bench.count(mib, 128, 16);
    bench.progress("starting the guests");
    let firecracker = bench
        .firecracker
        .as_ref()
        .map(Firecracker::boot_with_disk)
        .transpose()?;
    let sandbox = bench.open_template()?.start()?;
    let service = Program::code(Language::Bash, r#"exec sudo python3 -c "$1""#)
        .args([SERVICE])
        .timeout(RUN_TIMEOUT * 100);
    thread::scope(|scope| {
        let running = scope.spawn(|| sandbox.run(&service));
        let measure = || {
            let spacelet = connect_when_ready(|| connect(&sandbox), || running.is_finished())?;
            let mut connections = vec![(System::Spacelet, spacelet)];
            if let Some(firecracker) = &firecracker {
                let _output = firecracker.submit(SERVICE)?;
                let connection = connect_when_ready(|| firecracker.connect(PORT, ""), || false)?;
                connections.push((System::Firecracker, connection));
            }
            interleave(&bench, &mut connections, runs, mib as usize * MIB)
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

fn connect(sandbox: &Sandbox) -> io::Result<Connection> {
    let stream = sandbox.connect_vsock(PORT).map_err(io::Error::other)?;
    stream.set_read_timeout(Some(RUN_TIMEOUT))?;
    Ok(BufReader::new(stream))
}

/// Connects until the service answers.
fn connect_when_ready(
    connect: impl Fn() -> io::Result<Connection>,
    has_ended: impl Fn() -> bool,
) -> Result<Connection> {
    let deadline = Instant::now() + RUN_TIMEOUT;
    while !has_ended() && Instant::now() < deadline {
        if let Ok(mut connection) = connect()
            && read_line(&mut connection).is_ok_and(|line| line == "ready\n")
        {
            return Ok(connection);
        }
        thread::sleep(Duration::from_millis(200));
    }
    Err(io::ErrorKind::ConnectionRefused).during("reach the service in the guest")
}

/// The first transfer of each kind is not timed, and is verified with a checksum. A checksum takes
/// longer than the transfer itself, so the timed transfers are checked only by their length.
fn interleave(
    bench: &Bench,
    connections: &mut [(System, Connection)],
    runs: u32,
    size: usize,
) -> Result<()> {
    let root_disk = bench.builder().files()?.root_disk;
    let pattern = Vec::from_iter((0..MIB).map(|index| (index % 251) as u8));
    for (case, measure, kind, block) in TRANSFERS {
        bench.progress(&format!("timing {case}, {measure}"));
        let pattern = &pattern[..block];
        let size = if block < MIB { size / 16 } else { size };
        let (size, checksum) = match kind {
            "read" => checksum_of_file(&root_disk, size, block).during("read the root disk")?,
            _ => (size, checksum_of_repeats(pattern, size)),
        };
        let mut buffer = vec![1; block];
        for run in 0..=runs {
            for (system, connection) in &mut *connections {
                let what = format!("{system:?}'s {case}, {measure}");
                let start = Instant::now();
                let answer = transfer(connection, kind, size, pattern, &mut buffer, run == 0)
                    .during(format_args!("time {what}"))?;
                let speed = size as f64 / MIB as f64 / start.elapsed().as_secs_f64();
                let checksum = if run == 0 { checksum } else { 0 };
                check(what, answer.as_bytes(), &format!("{size} {checksum}\n"))?;
                if run > 0 {
                    bench.record_as("MiB/s", bench.label(*system, case, measure), speed);
                }
            }
        }
    }
    Ok(())
}

/// Returns the receiver's report: the number of bytes, and their checksum or else 0.
fn transfer(
    connection: &mut Connection,
    kind: &str,
    size: usize,
    pattern: &[u8],
    buffer: &mut [u8],
    with_checksum: bool,
) -> io::Result<String> {
    let block = pattern.len();
    connection
        .get_mut()
        .write_all(format!("{kind} {size} {block} {with_checksum}\n").as_bytes())?;
    let mut checksum = Hasher::new();
    for _ in 0..size / block {
        match kind {
            "receive" => connection.get_mut().write_all(pattern)?,
            "send" => connection.read_exact(buffer)?,
            _ => break,
        }
        if with_checksum {
            checksum.update(buffer);
        }
    }
    let answer = read_line(connection)?;
    Ok(match kind {
        "send" => format!("{size} {}\n", checksum.finalize()),
        _ => answer,
    })
}

fn read_line(connection: &mut Connection) -> io::Result<String> {
    let mut line = String::new();
    connection.take(100).read_line(&mut line).map(|_| line)
}

fn checksum_of_repeats(pattern: &[u8], size: usize) -> u32 {
    let mut checksum = Hasher::new();
    for _ in 0..size / pattern.len() {
        checksum.update(pattern);
    }
    checksum.finalize()
}

/// The length and the checksum of the file's first `size` bytes, cut to whole blocks.
fn checksum_of_file(path: &Path, size: usize, block: usize) -> io::Result<(usize, u32)> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(size as u64)
        .read_to_end(&mut bytes)?;
    bytes.truncate(bytes.len() / block * block);
    Ok((bytes.len(), crc32fast::hash(&bytes)))
}
