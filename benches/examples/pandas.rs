//! A first result that uses pandas in the template `data`, beside a fresh `python3` doing the same.
//!
//! Usage: `spacelet with-kvm [--counted] -- target/release/examples/pandas`

use std::time::{Duration, Instant};

use spacelet_vmm::{Command, Language, Program, Result, Sandbox, Template, internal};

const CODE: &str = "import pandas as pd
frame = pd.DataFrame({'city': ['a', 'b', 'a'], 'sold': [3, 4, 5]})
print(frame.groupby('city').sold.sum().max())";

fn main() -> Result<()> {
    let template = Template::open("data")?;
    // Counted time jumps while the snapshot is first read, which would end a run with a deadline.
    let patient = Program::code(Language::Python, CODE).timeout(Duration::MAX);
    template.start()?.run(&patient)?;
    let in_new_sandbox = |work: fn(&Sandbox) -> Result<Vec<u8>>| {
        median(9, || {
            let start = Instant::now();
            let sandbox = template.sandbox().language(Language::Python).start()?;
            let result = (work(&sandbox)?, start.elapsed());
            internal::discard(sandbox);
            Ok(result)
        })
    };
    let program = in_new_sandbox(|it| Ok(it.run(&Program::code(Language::Python, CODE))?.stdout))?;
    let cell = in_new_sandbox(|it| {
        Ok(it
            .create_context(Language::Python)?
            .run(CODE)?
            .stdout
            .into())
    })?;

    // In a sandbox that is running already, and has the files in its page cache.
    let sandbox = template.start()?;
    let fresh = median(1, || {
        let start = Instant::now();
        let output = sandbox.execute(&Command::new("python3").args(["-c", CODE]))?;
        Ok((output.stdout, start.elapsed()))
    })?;

    println!("fresh python3  {fresh:.1?}");
    for (name, time) in [("first program", program), ("first cell", cell)] {
        println!(
            "{name:<14} {time:.1?}, {:.0} times faster",
            fresh.div_duration_f64(time)
        );
    }
    Ok(())
}

/// Checks each output, and leaves out a first sample, which fills the caches.
fn median(count: usize, sample: impl Fn() -> Result<(Vec<u8>, Duration)>) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..=count {
        let (output, time) = sample()?;
        assert_eq!(output, b"8\n");
        times.push(time);
    }
    times[1..].sort();
    Ok(times[1 + count / 2])
}
