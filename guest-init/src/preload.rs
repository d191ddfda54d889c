//! Reads the interpreters and their libraries into the page cache, one after another.
//!
//! Their code then lies together in the guest's memory, apart from all that is written, so the host
//! can map it in huge pages. And no program waits for the disk to reach a part of it.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use spacelet_protocol::Language;

use crate::program::interpreter;
use crate::scraps;

/// Tens of megabytes of tables, of which a program reads a few pages.
const MOSTLY_UNUSED: &str = "libicudata";

/// Reads at most `room` bytes, leaving out the files that don't fit.
pub fn preload(mut room: u64) {
    let languages = [Language::Python, Language::JavaScript, Language::Bash];
    let files = Vec::from_iter(languages.into_iter().filter_map(files_of).flatten());
    scraps::use_up();
    for path in files {
        let size = path.metadata().map_or(u64::MAX, |file| file.len());
        if let Some(left) = room.checked_sub(size)
            && let Ok(mut file) = File::open(path)
        {
            room = left;
            let _ = io::copy(&mut file, &mut io::sink());
        }
    }
    scraps::use_up();
}

fn files_of(language: Language) -> Option<Vec<PathBuf>> {
    let mut command = interpreter(language).ok()?;
    // With the variable, glibc lists the libraries and runs nothing. The flag is for other libcs.
    command.env("LD_TRACE_LOADED_OBJECTS", "1").arg("--version");
    let listing = command.stderr(Stdio::null()).output().ok()?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let libraries = listing
        .split_whitespace()
        .filter(|word| word.starts_with('/') && !word.contains(MOSTLY_UNUSED));
    let program = PathBuf::from(command.get_program());
    Some(Vec::from_iter(
        [program].into_iter().chain(libraries.map(PathBuf::from)),
    ))
}
