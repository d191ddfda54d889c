//! Pulling from a registry.

use std::cell::{OnceCell, RefCell};
use std::io::Read;

use oci_spec::distribution::Reference;
use serde::Deserialize;
use ureq::http::{StatusCode, Uri};

use super::credentials::Credentials;
use super::digest::Digest;
use super::documents::{self, MANIFEST_TYPES, Manifest};
use super::http::{self, Answer, Client};
use super::store::{Blobs, Store};
use super::{Image, Options, token};
use crate::Error;
use crate::problem::{Problem, quoted, refuse};

pub(super) fn parse(text: &str) -> Result<Reference, Error> {
    let form = "it is neither a path nor of the form [HOST/]name[:TAG][@DIGEST]";
    if !text.is_ascii() {
        return Err(refuse(quoted(text), form));
    }
    (text.parse()).map_err(|error| refuse(quoted(text), format!("{form}: {error}")))
}

pub(super) fn import(text: &str, options: &Options, store: Store) -> Result<Image, Error> {
    let reference = parse(text)?;
    store.report("fetching the manifest", None);
    let registry = Registry::new(&reference, options).map_err(|it| store.refuse(it))?;
    let manifest = registry.first_manifest().map_err(|it| store.refuse(it))?;
    store.manifest(&registry, manifest)
}

struct Registry<'a> {
    reference: &'a Reference,
    options: &'a Options,
    client: Client,
    /// `SCHEME://HOST`
    origin: String,
    /// Looked for when the registry first asks, since a helper may prompt the user.
    credentials: OnceCell<Result<Credentials, Problem>>,
    authorization: RefCell<Option<String>>,
}

impl<'a> Registry<'a> {
    fn new(reference: &'a Reference, options: &'a Options) -> Result<Self, Problem> {
        let host = reference.resolve_registry();
        let plain = url(&format!("http://{host}/v2/"))?;
        if host.contains(':') && plain.port_u16().is_none() {
            return Err("its port is out of range".into());
        }
        let is_local = http::is_loopback(&plain);
        let client = Client::new(options, is_local);
        let is_plain = is_local && client.answers_plainly(&plain);
        Ok(Self {
            reference,
            options,
            client,
            origin: format!("{}://{host}", if is_plain { "http" } else { "https" }),
            credentials: OnceCell::new(),
            authorization: RefCell::new(None),
        })
    }

    /// The manifest or index that the reference names.
    fn first_manifest(&self) -> Result<Manifest, Problem> {
        let pinned = self.reference.digest().map(Digest::parse).transpose()?;
        let name = self.reference.digest().or(self.reference.tag());
        let answer = self.get("manifests", name.unwrap_or("latest"), MANIFEST_TYPES)?;
        let stated = answer.response.headers().get("docker-content-digest");
        let stated = stated.and_then(|it| Digest::parse(it.to_str().ok()?).ok());
        let read = || {
            let bytes = documents::read(body(answer))?;
            let manifest: Manifest = documents::parse(&bytes)?;
            // Schema 1 is refused later, by name. Its digest leaves out its signatures.
            if let Some(digest) = pinned
                .or(stated)
                .filter(|_| manifest.schema_version != Some(1))
            {
                digest.check(&Digest::of(&bytes))?;
            }
            Ok(manifest)
        };
        read().map_err(|problem: Problem| format!("the manifest: {problem}"))
    }

    /// Authenticates whenever the registry asks, since a token may expire between two layers.
    fn get(&self, kind: &str, name: &str, accept: &str) -> Result<Answer, Problem> {
        let repository = self.reference.repository();
        let url = url(&format!("{}/v2/{repository}/{kind}/{name}", self.origin))?;
        let ask = || {
            self.client
                .get(&url, accept, self.authorization.borrow().as_deref())
        };
        // Another host that the registry redirects to must not choose where credentials go.
        let is_demand = |answer: &Answer| {
            answer.response.status() == StatusCode::UNAUTHORIZED
                && http::is_same_origin(&answer.url, &url)
        };
        let mut answer = ask()?;
        if is_demand(&answer) {
            let find = || Credentials::find(self.reference, self.options);
            let credentials = self.credentials.get_or_init(find).as_ref()?;
            let demand = answer.response.headers();
            if let Some(value) = token::authorize(&self.client, demand, repository, credentials)? {
                self.authorization.replace(Some(value));
                answer = ask()?;
            }
            if is_demand(&answer) {
                let reason = match credentials {
                    Credentials::Missing(reason) => format!("a login, and {reason}"),
                    _ => "other credentials than those given".into(),
                };
                return Err(format!(
                    "access is denied: it does not exist, or needs {reason}"
                ));
            }
        }
        match answer.response.status() {
            StatusCode::OK => Ok(answer),
            _ => Err(complaint(answer)),
        }
    }
}

impl Blobs for Registry<'_> {
    const VERB: &'static str = "downloading";

    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        self.get("manifests", &digest.to_string(), MANIFEST_TYPES)
            .map(body)
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, Problem> {
        self.get("blobs", &digest.to_string(), "*/*").map(body)
    }
}

fn url(text: &str) -> Result<Uri, Problem> {
    text.parse()
        .map_err(|_| format!("{} is not a valid address", quoted(text)))
}

fn body<'a>(answer: Answer) -> Box<dyn Read + 'a> {
    Box::new(answer.response.into_body().into_reader())
}

/// The status, and the registry's own words if it has any.
fn complaint(answer: Answer) -> Problem {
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
        http::host(&answer.url),
        answer.response.status()
    );
    let errors = documents::read(body(answer)).and_then(|it| documents::parse::<Errors>(&it));
    match errors.ok().and_then(|it| it.errors.into_iter().next()) {
        Some(first) => format!("{status}: {}", quoted(first.message)),
        None => status,
    }
}
