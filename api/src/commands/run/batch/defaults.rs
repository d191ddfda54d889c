//! The fields that the command line gives every run of a batch.

use std::ffi::OsStr;
use std::fs;

use serde_json::{Value, json};
use spacelet_server::v1::RunFields;
use spacelet_vmm::Language;

use crate::commands::run::arguments::Arguments;
use crate::failure::{Failure, Result};

pub fn from_arguments(arguments: &Arguments) -> Result<RunFields> {
    let mut words = &arguments.words[..];
    let code = match arguments.script() {
        Some(path) => {
            words = &words[1..];
            let text =
                fs::read_to_string(path).map_err(|error| Failure::unreadable(path, &error))?;
            Some(text.trim_start_matches('\u{feff}').to_owned())
        }
        None => arguments.code.as_deref().map(to_text).transpose()?,
    };
    let args = words.iter().map(|word| to_text(word));
    let env = arguments.env.iter();
    let env = env.map(|(name, value)| Ok((to_text(name)?, Value::from(to_text(value)?))));
    let language = match arguments.language()? {
        Language::JavaScript => "javascript",
        Language::Bash => "bash",
        _ => "python",
    };
    let size = &arguments.template.size;
    let fields = [
        ("code", json!(code)),
        ("language", json!(language)),
        ("args", json!(args.collect::<Result<Vec<_>>>()?)),
        ("env", Value::Object(env.collect::<Result<_>>()?)),
        (
            "timeout_seconds",
            json!(arguments.timeout.map(|time| time.as_secs_f64())),
        ),
        (
            "cpu_timeout_seconds",
            json!(arguments.cpu_timeout.map(|time| time.as_secs_f64())),
        ),
        ("stream_limit_bytes", json!(arguments.stream_limit)),
        ("template", json!(arguments.template.name)),
        ("cpus", json!(size.machine.cpus)),
        ("memory_bytes", json!(size.machine.memory)),
        ("disk_bytes", json!(size.disk)),
        ("policy", json!({"deny": arguments.network.deny})),
        ("rewind", json!(arguments.batch.rewind)),
    ];
    let given = fields.into_iter().filter(|(_, value)| !value.is_null());
    Ok(given.map(|(name, value)| (name.into(), value)).collect())
}

fn to_text(word: &OsStr) -> Result<String> {
    word.to_str()
        .map(String::from)
        .ok_or_else(|| Failure::usage(format!("{word:?} is not UTF-8, which a batch needs")))
}
