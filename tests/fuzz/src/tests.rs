//! Each harness on its seeds, and on seeded mutations of them.

use fastrand::Rng;

use super::*;

fn mutate(rng: &mut Rng, seeds: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = rng.choice(seeds).unwrap().clone();
    for _ in 0..rng.usize(1..5) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + rng.usize(..9));
        let (range, replacement) = match rng.usize(..8) {
            0 => (start..end, Vec::new()),
            1 => (start..bytes.len(), Vec::new()),
            2 => (start..end, vec![0xff; rng.usize(1..10)]),
            3 => {
                let other = rng.choice(seeds).unwrap();
                (start..start, other[rng.usize(..other.len())..].to_vec())
            }
            _ => (start..end.min(start + 1), vec![rng.u8(..)]),
        };
        bytes.splice(range, replacement);
    }
    bytes
}

fn exercise(harness: &Harness, cases: usize) {
    let seeds = (harness.seeds)();
    let mut rng = Rng::with_seed(1);
    let mutants = (0..cases).map(|_| mutate(&mut rng, &seeds));
    let accepted = seeds.iter().cloned().chain(mutants).filter(|bytes| {
        let result = std::panic::catch_unwind(|| harness.run(bytes));
        result.unwrap_or_else(|_| panic!("it failed on b\"{}\"", bytes.escape_ascii()))
    });
    // Otherwise the inputs test little of what comes after the checks, or little of the checks.
    let accepted = accepted.count();
    assert!(
        (cases / 50..cases).contains(&accepted),
        "{accepted} accepted"
    );
}

#[test]
fn mmio_registers() {
    exercise(&MMIO, 1000);
}

#[test]
fn block_queues() {
    exercise(&BLOCK, 1000);
}

#[test]
fn vsock_queues() {
    exercise(&VSOCK, 1000);
}

#[test]
fn requests_on_a_mount() {
    exercise(&MOUNT, 1000);
}

#[test]
fn the_guests_protocol() {
    exercise(&PROTOCOL, 3000);
}

#[test]
fn stored_files() {
    exercise(&STORED, 2000);
}

#[test]
fn each_kind_of_stored_file_has_a_valid_seed() {
    for seed in (STORED.seeds)() {
        assert!(STORED.run(&seed), "kind {}", seed[0]);
    }
}

#[test]
fn dns_queries() {
    exercise(&DNS, 5000);
}

#[test]
fn first_bytes_at_the_proxy() {
    exercise(&PROXY, 2000);
}
