//! Reads a response's body, and asks for the rest if the connection breaks.

use std::io::{self, ErrorKind, Read};

use ureq::http::{Response, StatusCode, header};
use ureq::{Body, BodyReader};

use super::http::{Client, Failure, describe_error};
use super::retry::{Backoff, check_not_cancelled};

/// Requests the same body from an offset on.
type Reopen<'a> = Box<dyn Fn(u64) -> Result<Response<Body>, Failure> + 'a>;

/// The parts may come from different versions of the body, so the caller must check a digest.
pub(super) struct ResumingReader<'a> {
    client: &'a Client<'a>,
    reopen: Reopen<'a>,
    body: BodyReader<'static>,
    backoff: Backoff<'a>,
    /// How many bytes have been returned.
    offset: u64,
    /// How many bytes of `body` come before `offset`, since a server may ignore the range.
    repeated: u64,
}

impl<'a> ResumingReader<'a> {
    pub(super) fn new(client: &'a Client, first: Response<Body>, reopen: Reopen<'a>) -> Self {
        Self {
            client,
            reopen,
            body: first.into_body().into_reader(),
            backoff: client.backoff(),
            offset: 0,
            repeated: 0,
        }
    }

    fn read_body(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let repeated = std::mem::take(&mut self.repeated);
        io::copy(&mut self.body.by_ref().take(repeated), &mut io::sink())?;
        self.body.read(buffer)
    }

    fn resume(&mut self) -> io::Result<()> {
        let response =
            (self.reopen)(self.offset).map_err(|failure| io::Error::other(failure.problem))?;
        self.repeated = range_start(&response)
            .and_then(|start| self.offset.checked_sub(start))
            .ok_or_else(|| io::Error::other("the server sent another range than was asked for"))?;
        self.body = response.into_body().into_reader();
        Ok(())
    }
}

impl Read for ResumingReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            check_not_cancelled(self.client.options).map_err(io::Error::other)?;
            let error = match self.read_body(buffer) {
                Ok(count) => {
                    self.offset += count as u64;
                    self.backoff.reset();
                    return Ok(count);
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => describe_error(error.into()),
            };
            let problem = format!("a download broke off after {} bytes: {error}", self.offset);
            if !self.backoff.wait(&problem, self.client.max_retries, None) {
                return Err(io::Error::other(error));
            }
            self.resume()?;
        }
    }
}

fn range_start(response: &Response<Body>) -> Option<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Some(0);
    }
    let range = response
        .headers()
        .get(header::CONTENT_RANGE)?
        .to_str()
        .ok()?;
    range
        .strip_prefix("bytes ")?
        .split_once('-')?
        .0
        .parse()
        .ok()
}
