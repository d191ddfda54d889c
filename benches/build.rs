//! Lists the programs in `guest/everyday`, each with its right output, for `jobs.rs` to include.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const FOLDER: &str = "guest/everyday";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let folder = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join(FOLDER);
    let mut paths = fs::read_dir(folder)?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    paths.sort();
    let mut jobs = String::new();
    for path in paths {
        let language = match path.extension().and_then(|extension| extension.to_str()) {
            Some("py") => "Python",
            Some("js") => "JavaScript",
            Some("sh") => "Bash",
            _ => continue,
        };
        let name = path.file_name().unwrap_or_default();
        let code = fs::read_to_string(&path)?;
        let output = fs::read_to_string(path.with_extension("out"))?;
        writeln!(
            jobs,
            "Job {{ name: {name:?}, language: Language::{language}, code: {code:?}, output: {output:?} }},"
        )?;
    }
    let file = Path::new(&env::var("OUT_DIR")?).join("everyday.rs");
    Ok(fs::write(file, format!("&[{jobs}]"))?)
}
