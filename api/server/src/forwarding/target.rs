//! What a request is about, as far as that decides which server answers it.

use axum::extract::{Query, Request};
use axum::http::Method;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::core::OWN_REQUEST_HEADER;
use crate::http::extract::header;
use crate::http::guest_ports::parse_host;
use crate::http::signed_url::{FileQuery, Signature};

#[derive(Debug, PartialEq)]
pub enum Target {
    /// Its health and its metrics.
    ThisServer,
    Sandbox {
        id: String,
        needs_key: bool,
    },
    Volume(VolumeName),
    /// Only the volume's server knows of every guest that has it mounted.
    VolumeRemoval(VolumeName),
    /// A file's URL that names no sandbox.
    SignedUrl(Signature),
    ClientFolder(String),
    /// A key's builds, or its templates, whose descriptions tell of builds.
    Builds,
    /// A file for a key's builds.
    Upload {
        key_id: String,
    },
    Webhooks,
    Start(Start),
    /// The body says what it is about.
    Mcp,
    /// Any server can answer from the shared records.
    Records,
}

#[derive(Debug, PartialEq)]
pub enum VolumeName {
    Name(String),
    Id(String),
    IdWithToken(String),
    IdFromServer(String),
}

/// What placement needs of a request for a new VM, in any of the adapters' forms.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Start {
    #[serde(skip)]
    pub is_run: bool,
    #[serde(alias = "templateID")]
    pub template: Option<String>,
    pub memory_bytes: Option<u64>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub mounts: Vec<Mount>,
    /// A batch is placed as a whole.
    defaults: Option<Box<Start>>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub struct Mount {
    pub client_folder: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct McpMessage {
    method: String,
    params: McpParameters,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct McpParameters {
    arguments: McpArguments,
}

#[derive(Default, Deserialize)]
struct McpArguments {
    sandbox: Option<String>,
}

impl Target {
    /// This follows the order in which the adapters get a request.
    pub fn of(request: &Request) -> Self {
        let sandbox = |id: &str, needs_key| Self::Sandbox {
            id: id.into(),
            needs_key,
        };
        let headers = request.headers();
        if let Some((_, id)) = parse_host(headers) {
            return sandbox(id, false);
        }
        let decode = |segment| percent_decode_str(segment).decode_utf8_lossy();
        let segments = Vec::from_iter(request.uri().path().split('/').skip(1).take(5).map(decode));
        let segments = Vec::from_iter(segments.iter().map(|segment| &**segment));
        if headers.contains_key(OWN_REQUEST_HEADER) {
            return match *segments {
                ["cluster", "volumes", id, ..] => Self::Volume(VolumeName::IdFromServer(id.into())),
                // The others find their own way.
                _ => Self::ThisServer,
            };
        }
        let by_path = Self::of_path(&segments, request.method());
        match header(headers, "e2b-sandbox-id") {
            Some(id) if by_path == Self::Records || headers.contains_key("e2b-sandbox-port") => {
                sandbox(id, false)
            }
            None if segments == ["files"] => {
                let query = Query::<FileQuery>::try_from_uri(request.uri()).ok();
                let signature = query.and_then(|query| query.signature(request.method()).ok()?);
                signature.map_or(by_path, Self::SignedUrl)
            }
            _ => by_path,
        }
    }

    fn of_path(segments: &[&str], method: &Method) -> Self {
        let sandbox = |id: &str, needs_key| Self::Sandbox {
            id: id.into(),
            needs_key,
        };
        let start = |is_run| {
            Self::Start(Start {
                is_run,
                ..Start::default()
            })
        };
        let is_delete = method == Method::DELETE;
        let is_post = method == Method::POST;
        match *segments {
            ["healthz" | "readyz" | "metrics" | "openapi.json"] => Self::ThisServer,
            ["v1", "sandboxes", id, "ports", ..] => sandbox(id, false),
            ["v1" | "v2", "sandboxes", id, ..]
            | ["sandboxes", id, ..]
            | ["v1", "admin", "sandboxes", id, ..] => sandbox(id, true),
            ["v1" | "v2", "sandboxes"] | ["sandboxes"] if is_post => start(false),
            ["v1", "run" | "batch"] if is_post => start(true),
            ["mcp"] if is_post => Self::Mcp,
            ["v1", "volumes", name] if is_delete => {
                Self::VolumeRemoval(VolumeName::Name(name.into()))
            }
            ["volumes", id] if is_delete => Self::VolumeRemoval(VolumeName::Id(id.into())),
            ["v1", "volumes", name, ..] => Self::Volume(VolumeName::Name(name.into())),
            ["volumecontent", id, ..] => Self::Volume(VolumeName::IdWithToken(id.into())),
            ["v1", "client-folders", id, ..] => Self::ClientFolder(id.into()),
            ["v1", "builds", ..]
            | ["v1", "templates", _, ..]
            | ["v2" | "v3", "templates", ..]
            | ["templates", ..] => Self::Builds,
            ["template-files", key_id, ..] => Self::Upload {
                key_id: key_id.into(),
            },
            ["v1", "webhooks", ..] => Self::Webhooks,
            _ => Self::Records,
        }
    }

    pub fn needs_key(&self) -> bool {
        !matches!(
            self,
            Self::Sandbox {
                needs_key: false,
                ..
            }
        )
    }

    pub fn is_in_body(&self) -> bool {
        matches!(self, Self::Start(_) | Self::Mcp)
    }

    /// A body that doesn't parse is left for its adapter to refuse.
    pub fn with_body(self, body: &[u8]) -> Self {
        match self {
            Self::Start(Start { is_run, .. }) => {
                let mut start: Start = serde_json::from_slice(body).unwrap_or_default();
                let start = start.defaults.take().map_or(start, |defaults| *defaults);
                Self::Start(Start { is_run, ..start })
            }
            Self::Mcp => {
                let message: McpMessage = serde_json::from_slice(body).unwrap_or_default();
                match message.params.arguments.sandbox {
                    Some(id) => Self::Sandbox {
                        id,
                        needs_key: true,
                    },
                    None if message.method == "tools/call" => Self::Start(Start::default()),
                    None => Self::Records,
                }
            }
            other => other,
        }
    }

    pub fn sandbox_id(&self) -> Option<&str> {
        match self {
            Self::Sandbox { id, .. } => Some(id),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use axum::body::Body;

    use super::*;

    const ID: &str = "0123456789abcdef";

    fn target(method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Target {
        let mut request = Request::builder().method(method).uri(path);
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        Target::of(&request.body(Body::empty()).unwrap()).with_body(body.as_bytes())
    }

    #[test]
    fn every_route_of_v1_that_names_something_held_goes_to_its_holder() {
        let document = include_str!("../../../../docs/openapi.json");
        let document: serde_json::Value = serde_json::from_str(document).unwrap();
        for path in document["paths"].as_object().unwrap().keys() {
            let found = target("GET", &path.replace(['{', '}'], ""), &[], "");
            let is_right = match path.split(['{', '}']).nth(1) {
                Some("sandbox") => found.sandbox_id() == Some("sandbox"),
                Some("volume") => found == Target::Volume(VolumeName::Name("volume".into())),
                Some("folder") => found == Target::ClientFolder("folder".into()),
                Some("build" | "template") => found == Target::Builds,
                Some("webhook") => found == Target::Webhooks,
                Some("key" | "snapshot") => found == Target::Records,
                Some(_) => false,
                None => true,
            };
            assert!(is_right, "{path}: {found:?}");
        }
    }

    #[test]
    fn a_sandbox_is_named_by_host_header_path_or_tool_call() {
        let host = format!("8000-{ID}.example.com");
        let call = format!(
            r#"{{"method": "tools/call", "params": {{"arguments": {{"sandbox": "{ID}"}}}}}}"#
        );
        for found in [
            target("GET", "/healthz", &[("host", &host)], ""),
            target(
                "POST",
                "/process.Process/Start",
                &[("e2b-sandbox-id", ID)],
                "",
            ),
            target(
                "GET",
                "/metrics",
                &[("e2b-sandbox-id", ID), ("e2b-sandbox-port", "80")],
                "",
            ),
            target("POST", &format!("/v2/sandboxes/{ID}/connect"), &[], ""),
            target("GET", "/v1/sandboxes/%30123456789abcdef", &[], ""),
            target("POST", "/mcp", &[], &call),
        ] {
            assert_eq!(found.sandbox_id(), Some(ID), "{found:?}");
        }
    }

    #[test]
    fn a_start_is_read_in_each_adapters_form() {
        for (path, body, is_run) in [
            ("/v1/sandboxes", r#"{"template": "data", "env": {}}"#, false),
            ("/sandboxes", r#"{"templateID": "data"}"#, false),
            (
                "/v1/batch",
                r#"{"defaults": {"template": "data"}, "runs": []}"#,
                true,
            ),
        ] {
            let expected = Start {
                is_run,
                template: Some("data".into()),
                ..Start::default()
            };
            assert_eq!(target("POST", path, &[], body), Target::Start(expected));
        }
    }
}
