//! Prepares one sandbox, tries a candidate solution in each of its forks, and keeps the best.

use std::time::Duration;

use spacelet_vmm::{Language, Program, Result, Sandbox, Status, Template};

/// The slow step that all candidates share: here, only a knapsack problem and its judge.
const PREPARE: &str = r#"cat >problem.py <<'END'
items = [(4, 6), (3, 5), (2, 4)]  # weight, value
def judge(order, room=5, total=0):
    for weight, value in order:
        if weight <= room:
            room, total = room - weight, total + value
    print(total)
END"#;

const CANDIDATES: [(&str, &str); 5] = [
    ("first come", "judge(items)"),
    (
        "densest first",
        "judge(sorted(items, key=lambda it: it[0] / it[1]))",
    ),
    ("loops", "while True: pass"),
    (
        "fills the disk",
        "import os; os.posix_fallocate(os.open('log', os.O_CREAT | os.O_RDWR), 0, 1 << 40)",
    ),
    (
        "fills memory",
        "hoard = [b'x' * (n | 1 << 20) for n in range(1000)]",
    ),
];

#[derive(Debug)]
enum Verdict {
    Scored(u32),
    TimedOut,
    OutOfMemory,
    DiskFull,
    Failed,
}

fn attempt(branch: Sandbox, code: &str, limit: Duration) -> Result<Verdict> {
    let code = format!("from problem import *\n{code}");
    let output = branch.run(&Program::code(Language::Python, code).timeout(limit))?;
    let score = String::from_utf8_lossy(&output.stdout).trim().parse();
    Ok(match (output.outcome.status, score) {
        (Status::Exited(0), Ok(score)) => Verdict::Scored(score),
        (Status::TimedOut, _) => Verdict::TimedOut,
        (Status::OutOfMemory, _) => Verdict::OutOfMemory,
        _ if output.outcome.disk_full => Verdict::DiskFull,
        _ => Verdict::Failed,
    })
}

fn main() -> Result<()> {
    let parent = Template::builder("base")
        .memory(128 << 20)
        .disk(160 << 20)
        .open()?
        .start()?;
    parent.run(&Program::code(Language::Bash, PREPARE))?;
    let branches = parent.fork(CANDIDATES.len())?;

    let mut best = None;
    // One at a time suits a small machine. Each branch could as well move to a thread of its own.
    for (branch, (name, code)) in branches.into_iter().zip(CANDIDATES) {
        // A real evaluation has one limit. This spares the example a long wait.
        let limit = Duration::from_secs(if name == "loops" { 5 } else { 600 });
        let verdict = attempt(branch, code, limit)?;
        println!("{name}: {verdict:?}");
        if let Verdict::Scored(score) = verdict {
            best = best.max(Some((score, name)));
        }
    }
    if let Some((score, name)) = best {
        println!("best: {name}, with {score}");
    }
    Ok(())
}
