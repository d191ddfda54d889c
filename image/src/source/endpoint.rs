//! One repository on one server: a registry, or a mirror of it.

use std::cell::{OnceCell, RefCell};

use oci_spec::distribution::Reference;
use serde::Deserialize;
use ureq::http::{HeaderMap, Response, StatusCode, Uri};
use ureq::{Body, ResponseExt};

use super::credentials::Credentials;
use super::digest::Digest;
use super::documents::{self, MANIFEST_TYPES};
use super::http::{self, Client, Failure, PlainHttp, Request};
use super::options::Options;
use super::resuming::ResumingReader;
use super::{auth, retry};
use crate::problem::{Problem, quoted};
use crate::progress::Progress;

/// What a repository holds, by the name that its URLs have for it.
#[derive(Clone, Copy)]
pub(super) enum Resource {
    Manifest,
    Blob,
}

pub(super) struct Endpoint<'a> {
    repository: Reference,
    pub(super) is_mirror: bool,
    client: Client<'a>,
    /// `SCHEME://HOST`. It is found at the first request, which a cached image doesn't need.
    origin: OnceCell<String>,
    /// Looked up when the server first asks for them, since a helper may prompt the user.
    credentials: OnceCell<Result<Credentials, Problem>>,
    authorization: RefCell<Option<String>>,
}

impl<'a> Endpoint<'a> {
    pub(super) fn new(
        repository: Reference,
        is_mirror: bool,
        options: &'a Options,
        progress: &'a dyn Fn(Progress),
    ) -> Result<Self, Problem> {
        let http_url = http_url(&repository)?;
        if repository.resolve_registry().contains(':') && http_url.port_u16().is_none() {
            return Err("its port is out of range".into());
        }
        let plain_http = if http::is_loopback(&http_url) {
            PlainHttp::OnLoopback
        } else {
            PlainHttp::Never
        };
        let dial = options.mirror_dial.as_ref().filter(|_| is_mirror);
        let mut client = Client::new(
            options,
            dial.or(options.dial.as_ref()),
            plain_http,
            progress,
        );
        if is_mirror {
            client.max_retries = retry::FEW_RETRIES;
        }
        Ok(Self {
            repository,
            is_mirror,
            client,
            origin: OnceCell::new(),
            credentials: OnceCell::new(),
            authorization: RefCell::new(None),
        })
    }

    /// The digest that a tag stands for, if the server tells it. Unlike a GET, this counts against no
    /// limit on pulls.
    pub(super) fn look_up(&self, tag: &str) -> Result<Option<Digest>, Failure> {
        match self.request(Resource::Manifest, tag, true, 0) {
            Ok(response) => Ok(stated_digest(response.headers())),
            Err(failure) if failure.is_outage => Err(failure),
            // The answer to a GET has a body, which gives the reason.
            Err(_) => Ok(None),
        }
    }

    /// Also returns the digest that the server states.
    pub(super) fn get(
        &self,
        resource: Resource,
        name: &str,
    ) -> Result<(ResumingReader<'_>, Option<Digest>), Failure> {
        let name = name.to_owned();
        let request = move |offset| self.request(resource, &name, false, offset);
        let response = request(0)?;
        let digest = stated_digest(response.headers());
        Ok((
            ResumingReader::new(&self.client, response, Box::new(request)),
            digest,
        ))
    }

    fn origin(&self) -> &str {
        self.origin.get_or_init(|| {
            let is_http = http_url(&self.repository)
                .is_ok_and(|url| http::is_loopback(&url) && self.client.speaks_plain_http(&url));
            let scheme = if is_http { "http" } else { "https" };
            format!("{scheme}://{}", self.repository.resolve_registry())
        })
    }

    /// Authenticates whenever the server asks, since a token may expire between two layers.
    fn request(
        &self,
        resource: Resource,
        name: &str,
        is_head: bool,
        offset: u64,
    ) -> Result<Response<Body>, Failure> {
        let (kind, accept) = match resource {
            Resource::Manifest => ("manifests", MANIFEST_TYPES),
            Resource::Blob => ("blobs", "*/*"),
        };
        let repository = self.repository.repository();
        let url = parse_url(&format!("{}/v2/{repository}/{kind}/{name}", self.origin()))?;
        let send = || {
            let authorization = self.authorization.borrow();
            let request = Request {
                accept,
                authorization: authorization.as_deref(),
                offset,
                is_head,
            };
            self.client.send(&url, request)
        };
        // Another host that the registry redirects to must not choose where credentials go.
        let is_challenge = |reply: &Response<Body>| {
            reply.status() == StatusCode::UNAUTHORIZED
                && http::is_same_origin(reply.get_uri(), &url)
        };
        let mut reply = send()?;
        if is_challenge(&reply) {
            let credentials = self.credentials()?;
            let headers = reply.headers();
            if let Some(value) = auth::authorize(&self.client, headers, repository, credentials)? {
                self.authorization.replace(Some(value));
                reply = send()?;
            }
            if is_challenge(&reply) {
                let reason = match credentials {
                    Credentials::Missing(reason) => format!("a login, and {reason}"),
                    _ => "other credentials than those given".into(),
                };
                return Err(
                    format!("access is denied: it does not exist, or needs {reason}").into(),
                );
            }
        }
        match reply.status() {
            StatusCode::OK => Ok(reply),
            StatusCode::PARTIAL_CONTENT if offset > 0 => Ok(reply),
            status => Err(Failure {
                is_outage: retry::is_temporary(status),
                problem: describe_refusal(reply),
            }),
        }
    }

    /// The credentials that a caller has given are for the registry, and no mirror gets them.
    fn credentials(&self) -> Result<&Credentials, Problem> {
        let find = if self.is_mirror {
            Credentials::in_docker_config
        } else {
            Credentials::find
        };
        let found = self
            .credentials
            .get_or_init(|| find(&self.repository, self.client.options));
        found.as_ref().map_err(Clone::clone)
    }
}

fn http_url(repository: &Reference) -> Result<Uri, Problem> {
    parse_url(&format!("http://{}/v2/", repository.resolve_registry()))
}

fn stated_digest(headers: &HeaderMap) -> Option<Digest> {
    Digest::parse(headers.get("docker-content-digest")?.to_str().ok()?).ok()
}

fn parse_url(text: &str) -> Result<Uri, Problem> {
    text.parse()
        .map_err(|_| format!("{} is not a valid address", quoted(text)))
}

/// The status, and the registry's own message if it sent one.
fn describe_refusal(reply: Response<Body>) -> Problem {
    #[derive(Deserialize)]
    struct Errors {
        errors: Vec<Message>,
    }
    #[derive(Deserialize)]
    struct Message {
        message: String,
    }

    let status = format!(
        "{} answered {}",
        http::host(reply.get_uri()),
        reply.status()
    );
    match documents::load(reply.into_body().into_reader()) {
        Ok(Errors { errors }) if !errors.is_empty() => {
            format!("{status}: {}", quoted(&errors[0].message))
        }
        _ => status,
    }
}
