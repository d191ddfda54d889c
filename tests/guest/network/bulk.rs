//! Many connections at once, and much data behind a slow reader.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Command;
use std::sync::{Barrier, mpsc};
use std::time::Duration;
use std::{env, thread};

use rustix::process::{Pid, getpid};
use sha2::{Digest, Sha256};

use super::internet::{Internet, SITE};
use crate::processes::{descendants, status_field};
use crate::support::*;

const MB: usize = 1_000_000;
/// How much the supervisor may grow. It holds only a connection's buffers.
const MAX_SUPERVISOR_GROWTH: usize = 4 * MB;
/// The worker's memory includes the guest's, and so its sockets' buffers.
const MAX_WORKER_GROWTH: usize = 32 * MB;

#[test]
fn two_hundred_connections_are_open_at_once() {
    let internet = Internet::new();
    let all_open = Barrier::new(200);
    let server = internet.serve(SITE, 7000, move |mut stream| {
        let mut number = [0; 2];
        stream.read_exact(&mut number)?;
        all_open.wait();
        stream
            .write_all(&number)
            .map(|()| u16::from_be_bytes(number))
    });
    let code = "
import socket
address = socket.gethostbyname('site.test'), 7000
streams = [socket.socket() for _ in range(200)]
for number, stream in enumerate(streams):
    stream.connect(address)
    stream.sendall(number.to_bytes(2))
print([int.from_bytes(stream.recv(2, socket.MSG_WAITALL)) for stream in streams])";
    let expected = Vec::from_iter(0..200);
    let sandbox = internet.sandbox(SITE.allowed_on("7000"));
    assert_eq!(stdout(&sandbox, python(code)), format!("{expected:?}\n"));
    let mut received = Vec::from_iter((0..200).map(|_| server.result().unwrap()));
    received.sort_unstable();
    assert_eq!(received, expected);
}

#[test]
fn sixteen_megabytes_pass_each_way_in_flat_memory() {
    passes_each_way_in_flat_memory(16);
}

pub fn passes_each_way_in_flat_memory(megabytes: usize) {
    in_a_process_of_its_own(|| {
        let internet = Internet::new();
        let (sender, streams) = mpsc::channel();
        for port in [7000, 7001] {
            let sender = sender.clone();
            internet.serve(SITE, port, move |stream| Ok(sender.send((port, stream))));
        }
        let sandbox = internet.sandbox(SITE.allowed_on("7000-7001"));
        let program = python(include_str!("../../programs/bulk.py")).args([megabytes.to_string()]);
        let host = thread::spawn(move || {
            let mut streams = [(); 2].map(|()| streams.recv().unwrap());
            streams.sort_by_key(|(port, _)| *port);
            let [(_, control), (_, data)] = streams;
            exchange(&control, &data, megabytes).unwrap()
        });
        let guest_checksums = stdout(&sandbox, program);
        let (checksums, memory) = host.join().unwrap();
        assert_eq!(guest_checksums, checksums);
        let growth = memory.growth();
        println!("the supervisor and the worker grew by {growth:?} bytes");
        assert!(growth[0] < MAX_SUPERVISOR_GROWTH && growth[1] < MAX_WORKER_GROWTH);
    });
}

/// The host's half of `bulk.py`. Returns the checksums of what went down and up.
fn exchange(
    mut control: &TcpStream,
    mut data: &TcpStream,
    megabytes: usize,
) -> io::Result<(String, Memory)> {
    let mut messages = BufReader::new(control).lines();
    let mut block = vec![1; MB];
    messages
        .next()
        .expect("the guest's message that it is ready")?;
    let mut memory = Memory::new();

    let mut down = Sha256::new();
    let mut guest_reads = false;
    data.set_write_timeout(Some(Duration::from_secs(1)))?;
    for number in 0..megabytes {
        for (word, index) in block.chunks_exact_mut(8).zip((number * MB) as u64..) {
            word.copy_from_slice(&index.to_le_bytes());
        }
        down.update(&block);
        let mut rest = &block[..];
        while !rest.is_empty() {
            match data.write(rest) {
                Ok(length) => rest = &rest[length..],
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) if guest_reads => {}
                Err(_) => {
                    control.write_all(b"read\n")?;
                    guest_reads = true;
                }
            }
            memory.sample();
        }
    }
    control.shutdown(Shutdown::Write)?;
    data.shutdown(Shutdown::Write)?;

    messages.next().expect("the guest's message to read")?;
    let mut up = Sha256::new();
    for _ in 0..megabytes {
        memory.sample();
        data.read_exact(&mut block)?;
        up.update(&block);
    }
    assert_eq!(data.read(&mut block)?, 0);
    Ok((
        format!("{:x}\n{:x}\n", down.finalize(), up.finalize()),
        memory,
    ))
}

/// The memory of this process, which is the supervisor, and of the zygote and worker under it.
struct Memory {
    groups: [Vec<Pid>; 2],
    samples: Vec<[usize; 2]>,
}

impl Memory {
    fn new() -> Self {
        let mut memory = Self {
            groups: [vec![getpid()], descendants(getpid())],
            samples: Vec::new(),
        };
        assert!(!memory.groups[1].is_empty());
        memory.sample();
        memory
    }

    fn sample(&mut self) {
        let bytes = |&pid: &Pid| {
            let size = status_field(pid, "RssAnon").unwrap();
            size.trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
        };
        let sizes = self
            .groups
            .each_ref()
            .map(|group| group.iter().map(bytes).sum());
        self.samples.push(sizes);
    }

    fn growth(&self) -> [usize; 2] {
        [0, 1].map(|group| {
            let peak = self.samples.iter().map(|sizes| sizes[group]).max();
            peak.unwrap() - self.samples[0][group]
        })
    }
}

/// Runs the calling test again, alone, so that other tests' memory doesn't count.
fn in_a_process_of_its_own(test: impl FnOnce()) {
    const SUBPROCESS_VARIABLE: &str = "SPACELET_TEST_ALONE";
    if env::var_os(SUBPROCESS_VARIABLE).is_some() {
        return test();
    }
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", "--nocapture", thread::current().name().unwrap()])
        .env(SUBPROCESS_VARIABLE, "1")
        .output()
        .unwrap();
    print!("{}{}", text(&output.stdout), text(&output.stderr));
    assert!(text(&output.stdout).contains("ok. 1 passed"));
}
