//! Downloads the file that an `ADD` names.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;

use sha2::{Digest as _, Sha256};
use ureq::http::{StatusCode, Uri};

use super::digest::Digest;
use super::http::{self, Client, Failure, PlainHttp, Request};
use super::options::Options;
use super::resuming::ResumingReader;
use crate::cache::Cache;
use crate::error::{Context, Error};
use crate::problem::{Problem, image_error};
use crate::progress::Progress;

const KIND: &str = "download";
const FILE: &str = "content";
const MAX_BYTES: u64 = 8 << 30;

/// A file with a `checksum`, written `sha256:HEX`, is kept in `cache`. Any other is downloaded each
/// time, into an unnamed file in the folder `scratch`.
pub fn download(
    url: &str,
    checksum: Option<&str>,
    cache: &Cache,
    scratch: &Path,
    options: &Options,
    progress: &dyn Fn(Progress),
) -> Result<File, Error> {
    // The rest of a URL may hold a secret.
    let url: Uri = url
        .parse()
        .map_err(|_| image_error("a URL", "it is malformed"))?;
    let error = |problem| image_error(format!("{}{}", http::host(&url), url.path()), problem);
    let client = Client::new(
        options,
        options.dial.as_ref(),
        PlainHttp::Anywhere,
        progress,
    );
    let Some(checksum) = checksum else {
        let mut file = tempfile::tempfile_in(scratch).context("create a file in", scratch)?;
        fetch(&client, &url, false, &mut file).map_err(error)?;
        return Ok(file);
    };
    let digest = Digest::parse(checksum).map_err(error)?;
    let entry = cache.get_or_build(&options.key(KIND).with(checksum), progress, |folder| {
        let mut file = File::create_new(folder.join(FILE)).context("write in", folder)?;
        fetch(&client, &url, true, &mut file).map_err(error)?;
        let mut hash = Sha256::new();
        io::copy(&mut file, &mut hash).context("read a file in", folder)?;
        digest.check(&hash.into()).map_err(error)
    })?;
    File::open(entry.path().join(FILE)).context("read a file in", entry.path())
}

/// Fills `file` and rewinds it. Only a download that is checked afterwards may be resumed.
fn fetch(client: &Client, url: &Uri, may_resume: bool, file: &mut File) -> Result<(), Problem> {
    let request = |offset| {
        if offset > 0 && !may_resume {
            return Err(Failure::from(
                "the download broke off; with --checksum it would be resumed",
            ));
        }
        let request = Request {
            accept: "*/*",
            offset,
            ..Request::default()
        };
        let response = client.send(url, request)?;
        match response.status() {
            StatusCode::OK => Ok(response),
            StatusCode::PARTIAL_CONTENT if offset > 0 => Ok(response),
            status => Err(format!("the server answered {status}").into()),
        }
    };
    let first = request(0).map_err(|failure| failure.problem)?;
    let mut body = ResumingReader::new(client, first, Box::new(request)).take(MAX_BYTES + 1);
    if io::copy(&mut body, file).map_err(|error| error.to_string())? > MAX_BYTES {
        return Err("it is past the limit of 8 GiB".into());
    }
    file.rewind().map_err(|error| error.to_string())
}
