//! The programs that are timed, each with its right output.

use std::time::Duration;

use spacelet_vmm::Language;

/// It only ends a run that has hung.
pub(crate) const RUN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) name: &'static str,
    pub(crate) language: Language,
    pub(crate) code: &'static str,
    pub(crate) output: &'static str,
}

/// The name of the case in which the probe guest runs, and so no program.
pub(crate) const PROBE: &str = "probe";

pub(crate) const PYTHON: Job = Job {
    name: "Python",
    language: Language::Python,
    code: "print(1+1)",
    output: "2\n",
};

pub(crate) const JAVASCRIPT: Job = Job {
    name: "JavaScript",
    language: Language::JavaScript,
    code: "console.log(1+1)",
    output: "2\n",
};

pub(crate) const BASH: Job = Job {
    name: "bash",
    language: Language::Bash,
    code: "echo $((1+1))",
    output: "2\n",
};

/// The template `data` is trained on another program, which also groups a frame.
pub(crate) const PANDAS: Job = Job {
    name: "pandas",
    language: Language::Python,
    code: "import pandas as pd\n\
           frame = pd.DataFrame({'city': ['a', 'b', 'a'], 'sold': [3, 4, 5]})\n\
           print(frame.groupby('city').sold.sum().max())",
    output: "8\n",
};

/// Short programs of the kind that models write. No working set is recorded from them.
pub(crate) const EVERYDAY: &[Job] = include!(concat!(env!("OUT_DIR"), "/everyday.rs"));

/// Starts the name of the case of each of [`EVERYDAY`].
pub(crate) const EVERYDAY_PREFIX: &str = "everyday/";
