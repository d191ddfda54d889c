//! A migration, for sandboxes that were saved with version 1 of the guest protocol.
//!
//! Their guest-init has no calls for owners or extended attributes, so these functions start a
//! shell or `python3` in the guest instead.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use spacelet_vmm::{Command, Error, Status};

use super::error::{E2bError, Result};
use super::guest::{Guest, ROOT};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Makes the folder `$2` and its missing parents, each for the owner `$1`.
pub const MAKE_FOLDERS: &str = r#"make() {
  [ -d "$1" ] || { make "$(dirname -- "$1")" && mkdir -- "$1" && chown -- "$owner" "$1"; }
}
owner=$1; make "$2""#;
/// Gives the file `$2` to the owner `$1`.
pub const CHOWN: &str = r#"chown -- "$1" "$2""#;

/// Whether a guest refused a call because it has version 1 of the protocol.
pub fn is_needed(error: &Error) -> bool {
    matches!(
        error,
        Error::Guest {
            kind: ErrorKind::Unsupported,
            ..
        }
    )
}

/// Runs one of the scripts above as root, with the request's account as the owner.
pub async fn run_script(guest: &Guest, script: &str, absolute_path: &Path) -> Result<()> {
    let owner = if guest.user.is_empty() {
        let command = Command::shell("echo \"$(id -u):$(id -g)\"").timeout(TIMEOUT);
        String::from_utf8_lossy(&guest.execute(&command).await?.stdout).into()
    } else {
        format!("{}:", guest.user)
    };
    let command = Command::shell(script)
        .args(["bash", owner.trim()])
        .args([absolute_path]);
    run_as_root(guest, command, &format!("make {absolute_path:?}"))
        .await
        .map(drop)
}

/// Sets `new` on each file, and returns all the metadata that each file then has.
pub async fn exchange_metadata(
    guest: &Guest,
    paths: &[&str],
    new: &BTreeMap<String, String>,
) -> Result<Vec<BTreeMap<String, String>>> {
    let command = Command::new("python3")
        .args(["-I", "-S", "-c", include_str!("python/metadata.py")])
        .args([new.len().to_string()])
        .args(new.iter().flat_map(|(name, value)| [name, value]))
        .args(paths);
    let output = run_as_root(guest, command, "use the files' metadata").await?;
    // Each file has a line, in which names and values alternate with tabs between them.
    let parse_line = |line: &str| {
        let mut words = line.split('\t').map(String::from);
        std::iter::from_fn(move || words.next().zip(words.next())).collect()
    };
    Ok(String::from_utf8_lossy(&output)
        .lines()
        .take(paths.len())
        .map(parse_line)
        .collect())
}

/// Returns the command's standard output. `action` completes the error "cannot ...".
async fn run_as_root(guest: &Guest, command: Command, action: &str) -> Result<Vec<u8>> {
    let output = guest.execute(&command.user(ROOT).timeout(TIMEOUT)).await?;
    if output.status == Status::Exited(0) {
        return Ok(output.stdout);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let cause = stderr
        .lines()
        .last()
        .unwrap_or("its process was ended")
        .replace(char::is_control, " ");
    Err(E2bError::invalid(format!("cannot {action}: {cause:.200}")))
}
