//! Brings back the files that a run has made or changed.

use std::io::ErrorKind;
use std::path::{Component, Path};
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use spacelet_vmm::{Error, FileInfo, FileKind, Sandbox};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::problem::check_range;
use crate::report::{OutputFile, OutputFiles};
use crate::{Code, Result};

const DEFAULT_MAX_BYTES: u64 = 8 << 20;
const MAX_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 10_000;
const MAX_SKIPPED_NAMES: usize = 100;
const MAX_PATTERNS: usize = 100;
const MAX_PATTERN_BYTES: usize = 256;
const MAX_PATH_BYTES: usize = 4096;

pub struct Outputs {
    patterns: GlobSet,
    max_bytes: u64,
}

impl Outputs {
    /// `None` if there are no patterns.
    pub fn new(patterns: &[String], max_bytes: Option<u64>) -> Result<Option<Self>> {
        let max_bytes = max_bytes.unwrap_or(DEFAULT_MAX_BYTES);
        check_range("output_limit_bytes", max_bytes, 0..=MAX_BYTES)?;
        check_range("the number of outputs", patterns.len(), 0..=MAX_PATTERNS)?;
        if patterns.is_empty() {
            return Ok(None);
        }
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            add_pattern(&mut set, pattern).map_err(|problem| {
                Code::Invalid.because(format!("the output {pattern:?} {problem}"))
            })?;
        }
        let patterns = set
            .build()
            .map_err(|error| Code::Invalid.because(format!("the outputs: {error}")))?;
        Ok(Some(Self {
            patterns,
            max_bytes,
        }))
    }

    /// Adds the files to `collected`. The sandbox is ended if that takes longer than `timeout`.
    pub fn collect(
        &self,
        sandbox: &Sandbox,
        timeout: Duration,
        collected: &mut OutputFiles,
    ) -> Result<(), Error> {
        let start = Instant::now();
        let kill_handle = sandbox.kill_handle();
        let timer = tokio::spawn(async move {
            sleep(timeout).await;
            spawn_blocking(move || kill_handle.kill());
        });
        let result = self.read_all(sandbox, collected);
        timer.abort();
        if result.is_err() && start.elapsed() >= timeout {
            let problem = format!("did not come back within {timeout:?}");
            return Err(Error::invalid("the outputs", problem));
        }
        result
    }

    fn read_all(&self, sandbox: &Sandbox, collected: &mut OutputFiles) -> Result<(), Error> {
        let mut remaining = self.max_bytes;
        for file in sandbox.changed_files()? {
            let is_below = is_below_working_folder(&file.path)
                && file.path.as_os_str().len() <= MAX_PATH_BYTES;
            if !is_below || !self.patterns.is_match(&file.path) {
                continue;
            }
            let path = file.path.to_string_lossy().into_owned();
            let can_read = file.kind == FileKind::File
                && file.path.to_str().is_some_and(is_relative_on_windows)
                && file.size <= remaining
                && collected.files.len() < MAX_FILES;
            if can_read && let Some(contents) = read(sandbox, &file)? {
                remaining -= contents.len() as u64;
                collected.files.push(OutputFile {
                    path,
                    content_base64: BASE64_STANDARD.encode(contents),
                });
            } else if collected.skipped_files.len() < MAX_SKIPPED_NAMES {
                collected.skipped_files.push(path);
            }
        }
        Ok(())
    }
}

fn is_below_working_folder(path: &Path) -> bool {
    path.components()
        .all(|part| matches!(part, Component::Normal(_)))
}

/// A client there would take a backslash for a separator, and `C:` for a drive.
fn is_relative_on_windows(path: &str) -> bool {
    !path.contains('\\') && !matches!(path.as_bytes(), [b'a'..=b'z' | b'A'..=b'Z', b':', ..])
}

/// The error completes a sentence about the pattern.
fn add_pattern(set: &mut GlobSetBuilder, pattern: &str) -> Result<(), String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        return Err(format!("is longer than {MAX_PATTERN_BYTES} bytes"));
    }
    let relative = match pattern {
        "." | "./" => "**",
        _ => pattern.trim_start_matches("./"),
    };
    if relative.is_empty() || !is_below_working_folder(Path::new(relative)) {
        return Err("must be a relative path in the working directory, with no `..`".into());
    }
    let name = relative.trim_end_matches('/');
    let may_be_folder = name != relative || !name.contains(['*', '?', '[']);
    let contents = may_be_folder.then(|| format!("{name}/**"));
    for text in contents.as_deref().into_iter().chain([relative]) {
        let glob = GlobBuilder::new(text).literal_separator(true).build();
        set.add(glob.map_err(|error| format!("is no valid pattern: {}", error.kind()))?);
    }
    Ok(())
}

/// `None` if the file can't be read, or has grown since it was listed.
fn read(sandbox: &Sandbox, file: &FileInfo) -> Result<Option<Vec<u8>>, Error> {
    let mut reader = match sandbox.files().open(&file.path) {
        Err(Error::Guest {
            kind: ErrorKind::PermissionDenied | ErrorKind::NotFound,
            ..
        }) => return Ok(None),
        opened => opened?,
    };
    let mut contents = Vec::new();
    while let Some(chunk) = reader.chunk()? {
        contents.extend(chunk);
        if contents.len() as u64 > file.size {
            return Ok(None);
        }
    }
    Ok(Some(contents))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outputs(pattern: &str) -> Result<Outputs> {
        Outputs::new(&[pattern.into()], None).map(Option::unwrap)
    }

    #[test]
    fn patterns_match_as_in_a_shell_and_a_folder_stands_for_its_contents() {
        let paths = ["a.png", ".hidden", "out/b.png", "out/deep/c.txt"];
        for (pattern, expected) in [
            ("*.png", &paths[..1]),
            ("./a.png", &paths[..1]),
            ("*", &paths[..2]),
            ("**", &paths[..]),
            (".", &paths[..]),
            ("**/*.png", &["a.png", "out/b.png"]),
            ("**/*.{txt,csv}", &paths[3..]),
            ("out", &paths[2..]),
            ("o*/", &paths[2..]),
            ("out/*", &paths[2..3]),
        ] {
            let set = outputs(pattern).unwrap().patterns;
            let matches = Vec::from_iter(paths.into_iter().filter(|path| set.is_match(path)));
            assert_eq!(matches, expected, "{pattern}");
        }
    }

    #[test]
    fn a_pattern_that_could_never_match_is_refused() {
        for pattern in ["", "/tmp/*", "../a", "a/../b", "[a"] {
            let problem = outputs(pattern).err().unwrap();
            assert!(
                problem.detail.contains(&format!("{pattern:?}")),
                "{problem}"
            );
        }
    }
}
