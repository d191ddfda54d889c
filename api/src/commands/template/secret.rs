//! The value of `--secret`, as Docker writes it.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::str::FromStr;

use crate::failure::{Failure, Result};

/// More than a recipe takes, so that it refuses a larger file.
const READ_LIMIT: u64 = 1 << 20;

#[derive(Clone, Default)]
pub struct Secret {
    pub id: String,
    file: Option<String>,
    variable: Option<String>,
}

impl FromStr for Secret {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HINT: &str = "write id=ID,src=FILE or id=ID,env=NAME";
        let mut secret = Self::default();
        let mut is_variable = false;
        for option in text.split(',') {
            match option.trim().split_once('=').ok_or(HINT)? {
                ("id", id) => secret.id = id.into(),
                ("src" | "source", path) => secret.file = Some(path.into()),
                ("env", name) => secret.variable = Some(name.into()),
                ("type", kind @ ("file" | "env")) => is_variable = kind == "env",
                _ => return Err(HINT),
            }
        }
        if is_variable {
            secret.variable = secret.variable.or(secret.file.take());
        }
        if secret.id.is_empty() || secret.file.is_some() && secret.variable.is_some() {
            return Err(HINT);
        }
        Ok(secret)
    }
}

impl Secret {
    /// With neither a file nor a variable, the id names a variable.
    pub fn read(&self) -> Result<Vec<u8>> {
        let failure = |problem| Failure::usage(format!("--secret {}: {problem}", self.id));
        let Some(path) = &self.file else {
            let name = self.variable.as_ref().unwrap_or(&self.id);
            let value = std::env::var_os(name)
                .ok_or_else(|| failure(format!("the variable {name} is not set")))?;
            return Ok(value.into_vec());
        };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(READ_LIMIT).read_to_end(&mut bytes))
            .map_err(|error| failure(format!("cannot read {path:?}: {error}")))?;
        Ok(bytes)
    }
}
