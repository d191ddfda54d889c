//! The descriptions of the tools, for the model.

use rmcp::model::{Tool, ToolAnnotations, object};
use serde_json::{Value, json};
use spacelet_vmm::Mount;

use super::checkpoints::MAX_CHECKPOINTS;
use super::execution::{DEFAULT_SECONDS, MAX_SECONDS};
use super::listing::MAX_DEPTH;
use crate::core::is_built_in;

/// The default template for MCP, because it can draw charts.
pub const PREFERRED_TEMPLATE: &str = "data";
pub const RUN_CODE: &str = "run_code";
pub const RUN_COMMAND: &str = "run_command";
pub const WRITE_FILE: &str = "write_file";
pub const READ_FILE: &str = "read_file";
pub const EDIT_FILE: &str = "edit_file";
pub const LIST_FILES: &str = "list_files";
pub const CHECKPOINT: &str = "checkpoint";
pub const ROLLBACK: &str = "rollback";
pub const DISCARD: &str = "discard_sandbox";
/// The argument by which a client of the shared server names its sandbox.
pub const SANDBOX: &str = "sandbox";

/// What the descriptions depend on.
pub struct Setting<'a> {
    /// Whether each call names its sandbox.
    pub is_shared: bool,
    /// The name of the library's template that sandboxes start from.
    pub template: String,
    /// The network's rules.
    pub allowed: &'a [String],
    pub mounts: &'a [Mount],
}

impl Setting<'_> {
    /// Where the shell, cells and relative paths start.
    fn folder(&self) -> String {
        match self.mounts.first() {
            Some(mount) => mount.guest_path().display().to_string(),
            None if is_built_in(&self.template) => "/home/user".into(),
            None => "the template's working folder".into(),
        }
    }

    fn describe_mounts(&self) -> String {
        let describe = |mount: &Mount| {
            let path = mount.guest_path().display();
            if mount.is_writable() {
                format!(
                    " {path} is a folder of the user's: what you change there changes their real files at once, and no rollback undoes it."
                )
            } else {
                format!(
                    " {path} is a folder of the user's, and is read-only; they can allow changes by adding :rw to its --mount."
                )
            }
        };
        self.mounts.iter().map(describe).collect()
    }
}

pub fn instructions(setting: &Setting) -> String {
    let sandbox = if setting.is_shared {
        "A call without `sandbox` starts a new one, and its result gives the id. Pass that to every later call, to keep your files and variables."
    } else {
        "All calls share it."
    };
    let network = match setting.allowed {
        [] => "It has no network access, so packages can't be installed.".into(),
        rules => format!("It can reach only: {}.", rules.join(", ")),
    };
    let account = if is_built_in(&setting.template) {
        format!(" You are `user`, in {}, with sudo.", setting.folder())
    } else {
        String::new()
    };
    let files = match setting.mounts {
        [] => " and holds none of their files",
        _ => "",
    };
    let mounts = setting.describe_mounts();
    format!(
        "These tools work in a sandbox, a Linux virtual machine that is apart from the user's \
         computer{files}. {sandbox}{account} {network}{mounts}"
    )
}

pub fn list(setting: &Setting) -> Vec<Tool> {
    let is_shared = setting.is_shared;
    let folder = setting.folder();
    let text = |description: &str| json!({"type": "string", "description": description});
    let path = text(&format!(
        "A relative path starts at {folder}, wherever the shell is."
    ));
    let timeout = json!({
        "type": "integer", "minimum": 1, "maximum": MAX_SECONDS, "default": DEFAULT_SECONDS,
        "description": "It is stopped after this long.",
    });
    let libraries = match setting.template.as_str() {
        PREFERRED_TEMPLATE => {
            " Python has numpy, pandas, scipy and matplotlib, whose charts come back as images."
        }
        _ => "",
    };
    let tool = |name, description: &str, mut properties: Value, mut required: Vec<&str>| {
        if is_shared && [ROLLBACK, DISCARD].contains(&name) {
            properties[SANDBOX] = text("The id that an earlier call gave.");
            required.push(SANDBOX);
        } else if is_shared {
            properties[SANDBOX] = text(
                "The id that an earlier call gave. Without it, a new and empty sandbox starts.",
            );
        }
        let schema = json!({
            "type": "object", "properties": properties, "required": required,
            "additionalProperties": false,
        });
        let hints = ToolAnnotations::new().read_only([READ_FILE, LIST_FILES].contains(&name));
        Tool::new(name, description.to_owned(), object(schema)).with_annotations(hints)
    };
    vec![
        tool(
            RUN_CODE,
            &format!(
                "Run a cell of code in the sandbox, as in a notebook: variables, imports and \
                 functions last from call to call. Returns what it prints, the value of its last \
                 expression, and any error.{libraries}"
            ),
            json!({
                "code": text("It has no standard input."),
                "language": {"type": "string", "enum": ["python", "javascript", "bash"], "default": "python"},
                "timeout_seconds": timeout,
            }),
            vec!["code"],
        ),
        tool(
            RUN_COMMAND,
            &format!(
                "Run a bash command in the sandbox. Returns its output and exit status. The shell \
                 starts in {folder}. Its folder, variables, functions and aliases last from call to \
                 call, even after `exit` or a timeout. What it starts in the background goes on, but \
                 is no job of the next call, so keep `$!`.{}",
                setting.describe_mounts()
            ),
            json!({"command": text("It has no standard input."), "timeout_seconds": timeout}),
            vec!["command"],
        ),
        tool(
            WRITE_FILE,
            "Write a whole file in the sandbox, and make its folders. A file of that name is replaced.",
            json!({
                "path": path,
                "content": text("The text, or for other data its base64."),
                "encoding": {"type": "string", "enum": ["text", "base64"], "default": "text"},
            }),
            vec!["path", "content"],
        ),
        tool(
            READ_FILE,
            "Read a file in the sandbox. Text comes as text, a PNG, JPEG, GIF or WebP as an image, and \
             other data as a resource. A long file comes a part at a time.",
            json!({
                "path": path,
                "offset": {"type": "integer", "minimum": 0, "default": 0, "description": "The byte to start at."},
            }),
            vec!["path"],
        ),
        tool(
            EDIT_FILE,
            "Replace exact text in a file. Nothing changes unless the old text is there exactly once, \
             or replace_all is set. The file keeps its mode, encoding and line endings.",
            json!({
                "path": path,
                "old_text": text("With its spaces and tabs, and enough around it to be unique."),
                "new_text": text("What takes its place."),
                "replace_all": {"type": "boolean", "default": false, "description": "Replace every match."},
            }),
            vec!["path", "old_text", "new_text"],
        ),
        tool(
            LIST_FILES,
            "List a folder in the sandbox, with its files' sizes. What is in .git, .venv, __pycache__ \
             and node_modules is listed only if the path leads there.",
            json!({
                "path": path,
                "depth": {"type": "integer", "minimum": 1, "maximum": MAX_DEPTH, "default": 1, "description": "How many levels to list."},
            }),
            Vec::new(),
        ),
        tool(
            CHECKPOINT,
            &format!(
                "Save the sandbox's files, variables and processes, to roll back to later. Files in \
                 mounted folders are not saved. Returns the checkpoint's id. The latest \
                 {MAX_CHECKPOINTS} are kept."
            ),
            json!({}),
            Vec::new(),
        ),
        tool(
            ROLLBACK,
            "Take the sandbox's files, variables and processes back to a checkpoint, and discard what \
             came after. Files in mounted folders are not rolled back. All checkpoints stay.",
            json!({"checkpoint": text("Its id. The default is the latest.")}),
            Vec::new(),
        ),
        tool(
            DISCARD,
            "Throw the sandbox away for good, with its files, variables, processes and checkpoints, \
             when you are done or want to start afresh. Files in mounted folders stay.",
            json!({}),
            Vec::new(),
        ),
    ]
}
