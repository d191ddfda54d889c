//! Sets the first key's secret, before a server opens its data.

use std::path::Path;

use super::keys::{FIRST_KEY_ID, KIND, KeyRecord, new_secret};
use super::webhooks;
use crate::config::DEFAULT_PROFILE;
use crate::{Code, Result};

const MIN_SECRET_LENGTH: usize = 16;

/// The first key's new record, with its secret if that was made here.
pub(super) struct Replacement {
    pub record: KeyRecord,
    pub new_secret: Option<String>,
}

/// Stores `given` as the first key's secret. If none is given or stored, returns a new secret.
pub fn ensure_first_key(data_folder: &Path, given: Option<String>) -> Result<Option<String>> {
    let store = spacelet_store::RecordStore::open(data_folder.join(KIND))?;
    let Some(Replacement { record, new_secret }) = replacement(&store.load()?, given)? else {
        return Ok(None);
    };
    // Whoever had the old secret may have added them.
    webhooks::remove_stored(data_folder, FIRST_KEY_ID)?;
    store.put(FIRST_KEY_ID, record)?;
    Ok(new_secret)
}

/// `None` if the `stored` keys need no change.
pub(super) fn replacement(
    stored: &[KeyRecord],
    given: Option<String>,
) -> Result<Option<Replacement>> {
    let (secret, is_new) = match given {
        Some(secret) => (secret, false),
        None if stored.iter().any(|key| key.id == FIRST_KEY_ID) => return Ok(None),
        None => (new_secret()?, true),
    };
    if secret.len() < MIN_SECRET_LENGTH || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Code::Invalid.because(format_args!(
            "SPACELET_API_KEY must be {MIN_SECRET_LENGTH} or more ASCII characters, with no spaces"
        )));
    }
    let record = KeyRecord::new(
        FIRST_KEY_ID.into(),
        FIRST_KEY_ID.into(),
        DEFAULT_PROFILE.into(),
        &secret,
    );
    match stored.iter().find(|key| key.sha256 == record.sha256) {
        None => Ok(Some(Replacement {
            record,
            new_secret: is_new.then_some(secret),
        })),
        Some(key) if key.id == FIRST_KEY_ID => Ok(None),
        Some(_) => Err(Code::Invalid.because("SPACELET_API_KEY holds a key other than the first")),
    }
}
