//! What a request says of one run.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use spacelet_vmm::Program;
use utoipa::ToSchema;

use super::outputs::Outputs;
use crate::core::{Egress, Key, MountRecord, Server, SizeRequest};
use crate::language::Language;
use crate::problem::check_range;
use crate::v1::extract::Seconds;
use crate::v1::mounts::{self, Mount};
use crate::{Code, Result};

const MAX_STREAM_BYTES: u64 = 16 << 20;
/// Setting each one looks at all those before it.
const MAX_VARIABLES: usize = 4096;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    /// Under 128 KiB.
    code: String,
    #[serde(default)]
    language: Language,
    #[serde(default)]
    args: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    stdin: String,
    /// In place of `stdin`, for bytes that are not text.
    stdin_base64: Option<String>,
    /// Text files to write first, by path.
    #[serde(default)]
    files: BTreeMap<String, String>,
    /// Other files to write first, by path.
    #[serde(default)]
    files_base64: BTreeMap<String, String>,
    /// Up to 100 patterns, such as `*.png` or `out/**`. New and changed files in the working directory come back if they match one.
    #[serde(default)]
    outputs: Vec<String>,
    /// The most that those files may hold together. The default is 8 MiB.
    #[schema(maximum = 67108864)]
    output_limit_bytes: Option<u64>,
    /// The most that is kept of standard output, and of standard error. The default is 16 MiB.
    #[schema(maximum = 16777216)]
    stream_limit_bytes: Option<u64>,
    /// The default is 30.
    timeout_seconds: Option<Seconds>,
    /// A limit on the run's CPU time. By default there is none.
    cpu_timeout_seconds: Option<Seconds>,
    /// A template's name, or a snapshot's id or name. The default is `base`.
    template: Option<String>,
    /// This and the next two replace the template's, within the key's limits. The first use of a size is slow.
    #[schema(minimum = 1, maximum = 8)]
    cpus: Option<u8>,
    memory_bytes: Option<u64>,
    disk_bytes: Option<u64>,
    #[serde(default)]
    policy: Egress,
    /// Up to 16, counting those that come with a snapshot.
    #[serde(default)]
    mounts: Vec<Mount>,
    /// Rewinds the sandbox afterwards, for this key's next run that asks the same. It has no effect with mounts.
    #[serde(default)]
    rewind: bool,
}

/// A request whose fields have been checked and decoded.
pub struct RunPlan {
    /// It lacks `env`, which goes on top of a snapshot's variables.
    pub program: Program,
    pub language: spacelet_vmm::Language,
    pub env: BTreeMap<String, String>,
    pub timeout: Duration,
    pub files: BTreeMap<String, Vec<u8>>,
    pub outputs: Option<Outputs>,
    pub template: Option<String>,
    pub size: SizeRequest,
    pub policy: Egress,
    pub mounts: Vec<MountRecord>,
    pub rewind: bool,
}

impl RunRequest {
    pub fn plan(self, server: &Server, key: &Key) -> Result<RunPlan> {
        let default_timeout = server.run_timeout.min(key.profile.settings.max_timeout.0);
        let timeout = self.timeout_seconds.map_or(default_timeout, |time| time.0);
        key.profile.timeout_ms(Some(timeout))?;
        let stream_limit = self.stream_limit_bytes.unwrap_or(MAX_STREAM_BYTES);
        check_range("stream_limit_bytes", stream_limit, 0..=MAX_STREAM_BYTES)?;
        check_range(
            "the number of variables in env",
            self.env.len(),
            0..=MAX_VARIABLES,
        )?;
        let input = match self.stdin_base64 {
            None => self.stdin.into_bytes(),
            Some(text) if self.stdin.is_empty() => decode("stdin_base64", &text)?,
            Some(_) => {
                return Err(Code::Invalid.because("give `stdin` or `stdin_base64`, not both"));
            }
        };
        let language = self.language.into();
        let mut program = Program::code(language, self.code)
            .args(self.args)
            .input(input)
            .timeout(timeout)
            .output_limit(stream_limit);
        if let Some(Seconds(time)) = self.cpu_timeout_seconds {
            program = program.cpu_timeout(time);
        }
        Ok(RunPlan {
            program,
            language,
            env: self.env,
            timeout,
            files: all_files(self.files, self.files_base64)?,
            outputs: Outputs::new(&self.outputs, self.output_limit_bytes)?,
            template: self.template,
            size: SizeRequest {
                cpus: self.cpus,
                memory: self.memory_bytes,
                disk: self.disk_bytes,
            },
            policy: self.policy,
            mounts: mounts::records(self.mounts)?,
            rewind: self.rewind,
        })
    }
}

fn all_files(
    texts: BTreeMap<String, String>,
    encoded: BTreeMap<String, String>,
) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut files = BTreeMap::from_iter(texts.into_iter().map(|(path, text)| (path, text.into())));
    for (path, text) in encoded {
        if files.contains_key(&path) {
            return Err(
                Code::Invalid.because(format!("{path:?} is in both `files` and `files_base64`"))
            );
        }
        let contents = decode(&format!("the file {path:?}"), &text)?;
        files.insert(path, contents);
    }
    Ok(files)
}

/// Line breaks are skipped, since `base64` writes them.
fn decode(what: &str, text: &str) -> Result<Vec<u8>> {
    BASE64_STANDARD
        .decode(text.replace(['\r', '\n'], ""))
        .map_err(|error| Code::Invalid.because(format!("{what} is not base64: {error}")))
}
