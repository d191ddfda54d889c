//! The descriptions of the tools, for the model.

use rmcp::model::{Tool, ToolAnnotations, object};
use serde_json::{Value, json};

use super::execution::{DEFAULT_SECONDS, MAX_SECONDS};
use crate::core::is_built_in;

/// The default template for MCP, because it can draw charts.
pub const PREFERRED_TEMPLATE: &str = "data";
pub const RUN_CODE: &str = "run_code";
pub const RUN_COMMAND: &str = "run_command";
pub const WRITE_FILE: &str = "write_file";
pub const READ_FILE: &str = "read_file";
pub const DISCARD: &str = "discard_sandbox";
/// The argument by which a client of the shared server names its sandbox.
pub const SANDBOX: &str = "sandbox";

pub fn instructions(is_shared: bool, allowed: &[String], template: &str) -> String {
    let sandbox = if is_shared {
        "A call without `sandbox` starts a new one, and its result gives the id. Pass that to every later call, to keep your files and variables."
    } else {
        "All calls share it."
    };
    let network = match allowed {
        [] => "It has no network access, so packages can't be installed.".into(),
        rules => format!("It can reach only: {}.", rules.join(", ")),
    };
    let account = if is_built_in(template) {
        " You are `user`, in /home/user, with sudo."
    } else {
        ""
    };
    format!(
        "These tools work in a sandbox, a Linux virtual machine that is apart from the user's \
         computer and holds none of their files. {sandbox}{account} {network}"
    )
}

pub fn list(is_shared: bool, template: &str) -> Vec<Tool> {
    let text = |description| json!({"type": "string", "description": description});
    let path = text("A relative path starts at the working folder.");
    let timeout = json!({
        "type": "integer", "minimum": 1, "maximum": MAX_SECONDS, "default": DEFAULT_SECONDS,
        "description": "It is stopped after this long.",
    });
    let libraries = match template {
        PREFERRED_TEMPLATE => {
            " Python has numpy, pandas, scipy and matplotlib, whose charts come back as images."
        }
        _ => "",
    };
    let tool = |name, description: &str, mut properties: Value, mut required: Vec<&str>| {
        if is_shared && name == DISCARD {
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
        let hints = ToolAnnotations::new().read_only(name == READ_FILE);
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
            "Run a shell command in the sandbox, in a new shell in the working folder. Returns its output and \
             exit status. What it starts in the background goes on after it ends.",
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
            DISCARD,
            "Throw the sandbox away for good, with its files, variables and processes, when you are \
             done or want to start afresh.",
            json!({}),
            Vec::new(),
        ),
    ]
}
