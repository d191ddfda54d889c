//! Pulling from a registry.

use std::cell::{OnceCell, RefCell};
use std::io::Read;

use oci_spec::distribution::Reference;
use serde::Deserialize;
use ureq::http::{Response, StatusCode, Uri};
use ureq::{Body, ResponseExt};

use super::credentials::Credentials;
use super::digest::Digest;
use super::documents::{self, MANIFEST_TYPES, Manifest};
use super::http::{self, Client};
use super::image::Image;
use super::importer::{BlobSource, Importer};
use super::options::Options;
use super::{auth, reference};
use crate::error::Error;
use crate::problem::{Problem, quoted};

pub(super) fn import(text: &str, options: &Options, importer: Importer) -> Result<Image, Error> {
    let reference = reference::parse(text)?;
    importer.report("fetching the manifest", None);
    let registry = Registry::new(&reference, options).map_err(|problem| importer.error(problem))?;
    let manifest = registry
        .top_manifest()
        .map_err(|problem| importer.error(problem))?;
    importer.import_manifest(&registry, manifest)
}

struct Registry<'a> {
    reference: &'a Reference,
    options: &'a Options,
    client: Client,
    /// `SCHEME://HOST`
    origin: String,
    /// Looked up when the registry first asks for them, since a helper may prompt the user.
    credentials: OnceCell<Result<Credentials, Problem>>,
    authorization: RefCell<Option<String>>,
}

impl<'a> Registry<'a> {
    fn new(reference: &'a Reference, options: &'a Options) -> Result<Self, Problem> {
        let host = reference.resolve_registry();
        let http_url = parse_url(&format!("http://{host}/v2/"))?;
        if host.contains(':') && http_url.port_u16().is_none() {
            return Err("its port is out of range".into());
        }
        let is_local = http::is_loopback(&http_url);
        let client = Client::new(options, is_local);
        let is_http = is_local && client.speaks_plain_http(&http_url);
        Ok(Self {
            reference,
            options,
            client,
            origin: format!("{}://{host}", if is_http { "http" } else { "https" }),
            credentials: OnceCell::new(),
            authorization: RefCell::new(None),
        })
    }

    /// The manifest or index that the reference names.
    fn top_manifest(&self) -> Result<Manifest, Problem> {
        let pinned = self.reference.digest().map(Digest::parse).transpose()?;
        let name = self.reference.digest().or(self.reference.tag());
        let reply = self.get("manifests", name.unwrap_or("latest"), MANIFEST_TYPES)?;
        let stated = reply
            .headers()
            .get("docker-content-digest")
            .and_then(|value| Digest::parse(value.to_str().ok()?).ok());
        let read = || {
            let bytes = documents::read(reply.into_body().into_reader())?;
            let manifest: Manifest = documents::parse(&bytes)?;
            // Schema 1 is refused later, by name. Its digest leaves out its signatures.
            if manifest.schema_version != Some(1)
                && let Some(digest) = pinned.or(stated)
            {
                digest.check(&Digest::of(&bytes))?;
            }
            Ok(manifest)
        };
        read().map_err(|problem: Problem| format!("the manifest: {problem}"))
    }

    /// Authenticates whenever the registry asks, since a token may expire between two layers.
    fn get(&self, kind: &str, name: &str, accept: &str) -> Result<Response<Body>, Problem> {
        let repository = self.reference.repository();
        let url = parse_url(&format!("{}/v2/{repository}/{kind}/{name}", self.origin))?;
        let send = || {
            self.client
                .get(&url, accept, self.authorization.borrow().as_deref())
        };
        // Another host that the registry redirects to must not choose where credentials go.
        let is_challenge = |reply: &Response<Body>| {
            reply.status() == StatusCode::UNAUTHORIZED
                && http::is_same_origin(reply.get_uri(), &url)
        };
        let mut reply = send()?;
        if is_challenge(&reply) {
            let find = || Credentials::find(self.reference, self.options);
            let credentials = self.credentials.get_or_init(find).as_ref()?;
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
                return Err(format!(
                    "access is denied: it does not exist, or needs {reason}"
                ));
            }
        }
        match reply.status() {
            StatusCode::OK => Ok(reply),
            _ => Err(describe_refusal(reply)),
        }
    }
}

impl BlobSource for Registry<'_> {
    const FETCH_VERB: &'static str = "downloading";

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        let reply = self.get("manifests", &digest.to_string(), MANIFEST_TYPES)?;
        Ok(Box::new(reply.into_body().into_reader()))
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        let reply = self.get("blobs", &digest.to_string(), "*/*")?;
        Ok(Box::new(reply.into_body().into_reader()))
    }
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
