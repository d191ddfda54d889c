//! The tool that lists a folder.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};

use rmcp::model::ContentBlock;
use serde::Deserialize;
use spacelet_vmm::{Error, FileInfo, FileKind};

use super::tool_output::ToolOutput;
use super::workspace::Workspace;
use crate::Result;
use crate::problem::{check_range, shorten};

pub const MAX_DEPTH: u32 = 20;
const MAX_ENTRIES: usize = 1000;
const MAX_BYTES: usize = 64 << 10;
/// What these hold would crowd out a project's own files.
const UNLISTED_FOLDERS: [&str; 4] = [".git", ".venv", "__pycache__", "node_modules"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct List {
    #[serde(default)]
    path: String,
    depth: Option<u32>,
}

/// The upper levels are read first, so a listing that is cut short lacks only the deepest entries.
pub async fn list(sandbox: &Workspace, list: List, output: &mut ToolOutput) -> Result<()> {
    let depth = check_range("depth", list.depth.unwrap_or(1), 1..=MAX_DEPTH)?;
    let top = sandbox.folder.join(list.path);
    let mut lines = BTreeMap::new();
    let mut bytes = 0;
    let mut count = 0;
    let mut unlisted = VecDeque::from([(PathBuf::new(), 1)]);
    'folders: while let Some((folder, level)) = unlisted.pop_front() {
        let entries = match sandbox.files().list(top.join(&folder)).await {
            Err(error @ Error::Guest { .. }) if level > 1 => {
                let line = format!("{}/ ({})", quoted(&folder), shorten(&error.to_string()));
                bytes += line.len();
                lines.insert(folder, line);
                continue;
            }
            entries => entries?,
        };
        for entry in entries {
            let name = entry.path.file_name().unwrap_or_default();
            let path = folder.join(name);
            let line = describe(&path, &entry);
            bytes += line.len();
            count += 1;
            if count > MAX_ENTRIES || bytes > MAX_BYTES {
                output.note("There are more entries. List a folder further down, or use `find`.");
                break 'folders;
            }
            let is_skipped = UNLISTED_FOLDERS.iter().any(|skipped| name == *skipped);
            if entry.kind == FileKind::Folder && level < depth && !is_skipped {
                unlisted.push_back((path.clone(), level + 1));
            }
            lines.insert(path, line);
        }
    }
    if count == 0 {
        output.note("The folder is empty.");
    } else if !lines.is_empty() {
        let text = Vec::from_iter(lines.into_values()).join("\n");
        output.attach(ContentBlock::text(text));
    }
    Ok(())
}

fn describe(path: &Path, entry: &FileInfo) -> String {
    let path = quoted(path);
    match &entry.kind {
        FileKind::File => format!("{path} ({} bytes)", entry.size),
        FileKind::Folder => format!("{path}/"),
        FileKind::Link(target) => format!("{path} -> {}", quoted(target)),
        _ => format!("{path} (special file)"),
    }
}

/// Quotes a path that would otherwise break its line, or lose bytes.
fn quoted(path: &Path) -> String {
    match path.to_str() {
        Some(text) if !text.contains(char::is_control) => text.into(),
        _ => format!("{path:?}"),
    }
}
