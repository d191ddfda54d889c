//! Files and folders that the host sends for a program. They are made with the rights of the
//! template's account, and relative paths start at the working folder.

use rustix::io::Errno;
use spacelet_protocol::control::Request;

use crate::connection::ControlConnection;
use crate::error::{Context, Result};
use crate::files::atomic::AtomicFile;
use crate::files::{self, os_str};
use crate::user::profile;

pub fn make_folder(path: &[u8]) -> Result<()> {
    let account = &profile::current().account;
    account
        .credentials
        .impersonate(|| files::make_folder(account.folder.join(os_str(path))))
}

/// Receives a file's data to its end, even after a write has failed. The outer error is the
/// connection's, and the inner error is the file's.
pub fn write_file(
    connection: &mut ControlConnection,
    path: &[u8],
    mode: u32,
    modified: i64,
) -> Result<Result<()>> {
    let account = &profile::current().account;
    let path = account.folder.join(os_str(path));
    account.credentials.impersonate(|| {
        let mut file = AtomicFile::create(&path, false);
        let outcome = loop {
            match connection.receive()? {
                Request::Data(bytes) => file = file.and_then(|file| file.append(&bytes)),
                Request::DataEnd => {
                    break file.and_then(|file| file.commit(mode, Some(modified)).map(drop));
                }
                Request::DataAbort => break file.and(Err(Errno::CANCELED.into())),
                Request::Input(_) | Request::InputEnd | Request::Signal(_) | Request::Kill => {}
                other => {
                    connection.put_back(vec![other]);
                    break Err(Errno::PROTO.into());
                }
            }
        };
        Ok(outcome.context(format_args!("write {:.4096}", path.to_string_lossy())))
    })
}
