//! Opens the server as a library on a temporary folder, and sends it requests. No guest starts.

use std::sync::Arc;

use axum::body::Body;
use http_body_util::BodyExt;
use hyper::Request;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use spacelet_server::{Clients, Config, Options, Server, Settings, serve};
use spacelet_vmm::proxy::Stream;
use tokio::sync::{Notify, mpsc};

struct Client(mpsc::UnboundedSender<Box<dyn Stream>>);

impl Client {
    /// Sends a line such as `GET /path` over a new in-memory connection.
    /// Returns the status, and the body as JSON or else as a string.
    async fn call(&self, key: &str, line: &str, body: Value) -> (u16, Value) {
        let (client_end, server_end) = tokio::io::duplex(1 << 16);
        self.0.send(Box::new(server_end)).unwrap();
        let (mut sender, connection) = http1::handshake(TokioIo::new(client_end)).await.unwrap();
        tokio::spawn(connection);
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header("host", "spacelet.test")
            .header("authorization", format!("Bearer {key}"))
            .header("content-type", "application/json")
            .header("accept", "application/json, text/event-stream")
            .body(Body::from(body.to_string()));
        let response = sender.send_request(request.unwrap()).await.unwrap();
        let status = response.status().as_u16();
        let bytes = response.into_body().collect().await.unwrap().to_bytes();
        let text = String::from_utf8_lossy(&bytes);
        (status, text.parse().unwrap_or_else(|_| json!(text)))
    }

    async fn get(&self, key: &str, path: &str) -> (u16, Value) {
        self.call(key, &format!("GET {path}"), json!({})).await
    }
}

/// Runs `test` with a client and the first key, and then stops the server.
async fn with_server(test: impl AsyncFnOnce(Client, &str)) {
    let folder = tempfile::tempdir().unwrap();
    let config = Config {
        data: Some(folder.path().into()),
        // Without templates, the server opens no VM at its start.
        templates: Default::default(),
        offer_built: Some(false),
        ..Config::default()
    };
    let settings = Settings::new(config, Options::default()).unwrap();
    let key = settings.ensure_first_key(None).unwrap().unwrap();
    let server: Arc<Server> = Server::open(settings).unwrap();
    let (connections, clients) = mpsc::unbounded_channel();
    let stop = Notify::new();
    let (served, ()) = tokio::join!(
        serve(&server, Clients::Supplied(clients), stop.notified()),
        async {
            test(Client(connections), &key).await;
            stop.notify_one();
        }
    );
    served.unwrap();
}

#[tokio::test]
async fn each_adapter_answers_in_its_own_format() {
    with_server(async |client, key| {
        assert_eq!(client.get("", "/readyz").await, (200, json!("ready\n")));
        assert_eq!(
            client.get(key, "/v1/sandboxes").await,
            (200, json!({"items": [], "next": null}))
        );
        assert_eq!(client.get(key, "/v2/sandboxes").await, (200, json!([])));
        assert_eq!(
            client.get("wrong", "/v1/sandboxes").await.1["code"],
            "unauthorized"
        );
        assert_eq!(client.get("wrong", "/v2/sandboxes").await.1["code"], 401);
        assert_eq!(
            client.get("", "/v1/sandboxes/unknown/ports/80/").await.1["code"],
            "not_found"
        );

        let unknown = json!({"template": "unknown"});
        assert_eq!(client.call(key, "POST /v1/sandboxes", unknown).await.0, 404);
        let unknown = json!({"templateID": "unknown"});
        assert_eq!(client.call(key, "POST /sandboxes", unknown).await.0, 404);

        let list = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"});
        let (_, tools) = client.call(key, "POST /mcp", list).await;
        assert_eq!(tools["result"]["tools"][0]["name"], "run_code", "{tools}");

        let (_, metrics) = client.get(key, "/metrics").await;
        let metrics = metrics.as_str().unwrap();
        assert!(metrics.contains("\nspacelet_running 0\n"), "{metrics}");
        assert!(
            metrics.contains("\nspacelet_requests_total{status=\"401\"} 2\n"),
            "{metrics}"
        );
    })
    .await;
}

#[tokio::test]
async fn the_first_key_manages_the_others() {
    with_server(async |client, first| {
        let (status, added) = client
            .call(first, "POST /v1/keys", json!({"name": "second"}))
            .await;
        assert_eq!(status, 201);
        let second = added["secret"].as_str().unwrap();
        assert_eq!(client.get(second, "/v1/snapshots").await.0, 200);
        assert_eq!(client.get(second, "/v1/keys").await.0, 403);
        let purge = format!("POST /v1/keys/{}/purge", added["id"].as_str().unwrap());
        assert_eq!(client.call(first, &purge, json!({})).await.0, 204);
        assert_eq!(client.get(second, "/v1/snapshots").await.0, 401);
    })
    .await;
}

#[tokio::test]
async fn the_served_openapi_file_is_the_documented_one() {
    with_server(async |client, _| {
        let documented: Value = include_str!("../../../docs/openapi.json").parse().unwrap();
        assert!(client.get("", "/openapi.json").await == (200, documented));
    })
    .await;
}
