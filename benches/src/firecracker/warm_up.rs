//! Readies Firecracker's guest for its snapshot, with the modules that Spacelet's runners preload.

use serde_json::{Value, json};
use spacelet_vmm::Language;

use super::process::{Process, helper_call};
use crate::error::{Result, check};
use crate::jobs::{BASH, EVERYDAY, JAVASCRIPT, PYTHON};

const HELPER: &str = include_str!("../../guest/warm_up.py");
const NODE_LISTENER: &str = include_str!("../../guest/listener.js");
const PYTHON_MODULES: &str = include_str!("../../../guest-init/runners/preloaded-python.txt");
const NODE_MODULES: &str = include_str!("../../../guest-init/runners/preloaded-node.txt");
const READ_NODE: &str = "cat /usr/bin/node $(ldd /usr/bin/node | grep -o '/[^ ]*')";
const WARM_UP_CALLS: usize = 3;

/// Leaves a listener for `language` that has served calls, and has what programs read in memory.
pub(super) fn warm_up(process: &Process, language: Language) -> Result<()> {
    let run = |code: &str| {
        let (_, output) = process.call(code)?;
        check("warming up Firecracker's guest", &output, "")
    };
    let call = |function, arguments: Value| run(&helper_call(function, &arguments));
    run(&format!(
        "import sys; sys.modules['warm_up'] = module = type(sys)('warm_up'); exec({}, vars(module))",
        json!(HELPER)
    ))?;
    call("prepare_system", json!([]))?;
    let bash_jobs = EVERYDAY.iter().filter(|job| job.language == Language::Bash);
    let scripts = Vec::from_iter(bash_jobs.map(|job| job.code));
    let serve = |job| process.run(job).map(drop);
    match language {
        Language::JavaScript => {
            call("fill_page_cache", json!([[READ_NODE]]))?;
            call("become_node", json!([NODE_LISTENER, names(NODE_MODULES)]))?;
            (0..WARM_UP_CALLS).try_for_each(|_| serve(&JAVASCRIPT))
        }
        Language::Bash => {
            call("fill_page_cache", json!([scripts]))?;
            for _ in 0..WARM_UP_CALLS {
                call("start_bash", json!([]))?;
                serve(&BASH)?;
            }
            call("start_bash", json!([]))
        }
        _ => {
            // Some Python programs start the same tools.
            call("fill_page_cache", json!([scripts]))?;
            call("preload", json!([names(PYTHON_MODULES)]))?;
            (0..WARM_UP_CALLS).try_for_each(|_| serve(&PYTHON))
        }
    }
}

fn names(list: &str) -> Vec<&str> {
    list.split_whitespace().collect()
}
