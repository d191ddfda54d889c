//! Runs Python in a fresh sandbox.

use spacelet_vmm::{Language, Program, Template};

fn main() -> spacelet_vmm::Result<()> {
    let sandbox = Template::open("base")?.start()?;
    let output = sandbox.run(&Program::code(Language::Python, "print(6 * 7)"))?;
    print!("{}", String::from_utf8_lossy(&output.stdout));
    Ok(())
}
