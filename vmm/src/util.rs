//! Small helpers that several modules share.

use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use spacelet_error::{During, Error, Result};
use spacelet_image::cache::Progress;

/// Checks the name of a template or a saved sandbox, which becomes a folder's name.
pub(crate) fn check_name(name: &str) -> Result<()> {
    const MAX_LENGTH: usize = 128;
    if name.len() <= MAX_LENGTH
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    {
        return Ok(());
    }
    Err(Error::invalid(
        format!(
            "the name {:?}",
            &name[..name.floor_char_boundary(MAX_LENGTH)]
        ),
        format!(
            "must be 1 to {MAX_LENGTH} letters, digits, '-', '_' or '.', and start with a letter or digit"
        ),
    ))
}

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .during("get random bytes")?;
    Ok(bytes)
}

pub(crate) fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The progress report that a build has begun the step `name`.
pub(crate) fn progress_step(name: impl Into<String>) -> Progress {
    Progress::Step {
        name: name.into(),
        count: None,
    }
}
