//! The proxy alone, natively, beside tinyproxy: `cargo bench -p spacelet-benches --bench proxy`.
//!
//! Each is a process of its own that takes `CONNECT` on a loopback port and logs nothing. They
//! take turns at carrying the same client's traffic to the same server.

mod contenders;
mod traffic;

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use contenders::Contender;
use traffic::{Client, TRANSFER_BYTES};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WARM_UP_CONNECTS: usize = 100;
const CONNECTS: usize = 2000;
const TRANSFERS: usize = 7;
const MIB: f64 = (1 << 20) as f64;

fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args().skip(1));
    let result = match &arguments[..] {
        [flag, address, server] if flag == contenders::SERVE_FLAG => {
            contenders::serve(address, server)
        }
        // Only `cargo bench` passes this flag; `cargo test --all-targets` doesn't.
        all if all.iter().any(|argument| argument == "--bench") => compare(),
        _ => Ok(()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn compare() -> Result<()> {
    let server = traffic::start_server()?;
    let contenders = [Contender::tinyproxy(server)?, Contender::spacelet(server)?];
    let clients = contenders.each_ref().map(|contender| Client {
        proxy: contender.address,
        server,
    });
    interleave(&clients, WARM_UP_CONNECTS, Client::connect)?;
    let connects = interleave(&clients, CONNECTS, Client::connect)?;
    let downloads = interleave(&clients, TRANSFERS, Client::download)?;
    let uploads = interleave(&clients, TRANSFERS, Client::upload)?;

    println!("CONNECT proxies on loopback, native time");
    println!("  connect: up to the server's first reply, {CONNECTS} samples");
    let size = TRANSFER_BYTES as f64 / MIB;
    println!("  throughput: the median of {TRANSFERS} transfers of {size:.0} MiB, all checked\n");
    println!(
        "  {:<18} {:>15} {:>15} {:>11} {:>11}",
        "", "connect p50 ms", "connect p99 ms", "down MiB/s", "up MiB/s"
    );
    for (index, contender) in contenders.iter().enumerate() {
        println!(
            "  {:<18} {:>15.3} {:>15.3} {:>11.0} {:>11.0}",
            contender.name,
            seconds_at(50, &connects[index]) * 1000.0,
            seconds_at(99, &connects[index]) * 1000.0,
            size / seconds_at(50, &downloads[index]),
            size / seconds_at(50, &uploads[index]),
        );
    }
    Ok(())
}

/// Each client's sorted times. Who goes first changes every round.
fn interleave(
    clients: &[Client; 2],
    rounds: usize,
    measure: fn(&Client) -> Result<Duration>,
) -> Result<[Vec<Duration>; 2]> {
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..rounds {
        for index in [round % 2, 1 - round % 2] {
            times[index].push(measure(&clients[index])?);
        }
    }
    for samples in &mut times {
        samples.sort_unstable();
    }
    Ok(times)
}

/// A percentile by nearest rank.
fn seconds_at(percent: usize, sorted: &[Duration]) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64()
}
