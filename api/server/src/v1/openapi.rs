//! The parts of the OpenAPI file that all operations share.

use serde_json::{Value, json};
use utoipa::OpenApi;

use super::events::Line;
use crate::core::SandboxState;
use crate::http::errors::{PROBLEM_MEDIA_TYPE, ProblemDocument};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Spacelet",
        description = "Runs untrusted code in microVMs. Later releases may add fields to answers, and values to their enums.",
        license(name = "Apache-2.0", identifier = "Apache-2.0"),
    ),
    components(schemas(ProblemDocument, Line, SandboxState))
)]
pub struct BaseDocument;

/// Adds the security scheme, the error responses, and each path's parameters.
pub fn complete(document: &utoipa::openapi::OpenApi) -> Value {
    let mut document = json!(document);
    document["info"]["version"] = json!("1");
    document["security"] = json!([{"key": []}]);
    document["components"]["securitySchemes"] =
        json!({"key": {"type": "http", "scheme": "bearer"}});
    document["components"]["responses"] = json!({"Problem": {
        "description": "The request failed.",
        "headers": {
            "Retry-After": {
                "description": "Seconds, with 429 and 503.",
                "schema": {"type": "integer"},
            },
        },
        "content": {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }});
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for operation in item
            .as_object_mut()
            .into_iter()
            .flat_map(|operations| operations.values_mut())
        {
            for class in ["4XX", "5XX"] {
                operation["responses"][class] = json!({"$ref": "#/components/responses/Problem"});
            }
        }
        let names = path
            .split('/')
            .filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
        let parameters = Vec::from_iter(names.map(parameter));
        if !parameters.is_empty() {
            item["parameters"] = parameters.into();
        }
    }
    document
}

fn parameter(name: &str) -> Value {
    let schema = match name {
        "process" | "watch" | "context" | "cell" | "stream" => {
            json!({"type": "integer", "minimum": 0})
        }
        _ => json!({"type": "string"}),
    };
    let description = match name {
        "template" | "volume" => format!("The {name}'s name."),
        _ => format!("The {name}'s id."),
    };
    json!({"name": name, "in": "path", "required": true, "description": description, "schema": schema})
}
