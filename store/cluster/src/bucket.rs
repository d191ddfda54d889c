//! The object storage.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{HttpClient, HttpConnector};
use object_store::path::Path;
use object_store::{ClientOptions, ObjectStoreExt, RetryConfig};
use rustls::{ClientConfig, RootCertStore};
use url::Url;

use crate::database::within_timeout;
use crate::{Database, Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For one blob.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RETRIES: usize = 3;
/// The object with the cluster's id, and the setting with the same.
const CLUSTER_ID: &str = "cluster";

/// A prefix in a bucket. It is cheap to clone.
#[derive(Clone)]
pub struct Bucket {
    store: AmazonS3,
    prefix: Path,
    endpoint: Url,
}

/// Gives the client our own TLS, and maybe a socket in place of the network.
#[derive(Debug)]
struct Connector(Option<PathBuf>);

impl Bucket {
    /// `url` is `s3://BUCKET/PREFIX`. Of `variables`, those that start with `AWS_` give the endpoint,
    /// the region and the credentials. With `socket`, every connection is made to that instead.
    pub fn new(url: &str, variables: &[(String, String)], socket: Option<PathBuf>) -> Result<Self> {
        let invalid =
            || Error::Invalid("`blobs` must be like s3://BUCKET or s3://BUCKET/PREFIX".into());
        let url = Url::parse(url).map_err(|_| invalid())?;
        let is_plain = url.scheme() == "s3"
            && url.query().or(url.fragment()).is_none()
            && Some(url.authority()) == url.host_str();
        let name = url.host_str().filter(|_| is_plain).ok_or_else(invalid)?;
        let mut builder = AmazonS3Builder::new();
        for (variable, value) in variables {
            if variable.starts_with("AWS_")
                && !value.is_empty()
                && let Ok(key) = variable.to_ascii_lowercase().parse()
            {
                builder = builder.with_config(key, value);
            }
        }
        let setting = |key| builder.get_config_value(&key);
        let endpoint = setting(AmazonS3ConfigKey::S3Endpoint)
            .or(setting(AmazonS3ConfigKey::Endpoint))
            .unwrap_or_else(|| {
                let region = setting(AmazonS3ConfigKey::Region).unwrap_or("us-east-1".into());
                format!("https://s3.{region}.amazonaws.com")
            });
        let endpoint = Url::parse(&endpoint)
            .ok()
            .filter(|endpoint| matches!(endpoint.scheme(), "http" | "https"))
            .ok_or_else(|| {
                Error::Invalid("AWS_ENDPOINT_URL must be like https://HOST:PORT".into())
            })?;
        let retry = RetryConfig {
            max_retries: MAX_RETRIES,
            retry_timeout: RETRY_TIMEOUT,
            ..RetryConfig::default()
        };
        let store = builder
            .with_bucket_name(name)
            .with_retry(retry)
            .with_http_connector(Connector(socket))
            .build()
            .map_err(|error| Error::Invalid(format!("the AWS_ variables are wrong: {error}")))?;
        Ok(Self {
            store,
            prefix: Path::from_url_path(url.path()).map_err(|_| invalid())?,
            endpoint,
        })
    }

    /// The host and the port.
    pub fn endpoint(&self) -> (&str, u16) {
        let host = self.endpoint.host_str().unwrap_or_default();
        (host, self.endpoint.port_or_known_default().unwrap_or(443))
    }

    /// Checks that this is the bucket whose objects `database` lists. A new cluster takes the bucket,
    /// and gets `new_id`.
    pub async fn check_belongs_to(&self, database: &Database, new_id: &str) -> Result<()> {
        let _lock = database.lock(CLUSTER_ID).await?;
        let ours = database.setting(CLUSTER_ID).await?;
        let theirs = self.get(CLUSTER_ID).await?;
        let mismatch = |problem| {
            Err(Error::Invalid(format!(
                "`blobs` and `database` don't belong together: {problem}"
            )))
        };
        match (ours, theirs) {
            (Some(ours), Some(theirs)) if ours.as_bytes() == theirs => Ok(()),
            (_, Some(_)) => {
                mismatch("another database lists the objects there; choose another prefix")
            }
            (Some(_), None) if database.has_blobs().await? => {
                mismatch("the database lists objects of another bucket or prefix")
            }
            (_, None) => {
                let id = database.agree_on(CLUSTER_ID, new_id).await?;
                self.put(CLUSTER_ID, id.into_bytes()).await
            }
        }
    }

    pub(crate) async fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.store.put(&self.path(name), bytes.into()).await?;
        Ok(())
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self.store.get(&self.path(name)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?.into())),
        }
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<()> {
        match self.store.delete(&self.path(name)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            deleted => Ok(deleted?),
        }
    }

    fn path(&self, name: &str) -> Path {
        Path::from_iter(self.prefix.parts().chain(Path::from(name).parts()))
    }
}

impl Database {
    async fn has_blobs(&self) -> Result<bool> {
        let select = sqlx::query_scalar("SELECT EXISTS (SELECT FROM blobs)");
        within_timeout(async { Ok(select.fetch_one(&self.pool).await?) }).await
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = || -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            #[expect(deprecated, reason = "the alternative needs a C library")]
            let provider = Arc::new(rustls::crypto::ring::default_provider());
            let tls = ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            let mut builder = reqwest::Client::builder()
                .tls_backend_preconfigured(tls)
                .connect_timeout(CONNECT_TIMEOUT)
                .timeout(REQUEST_TIMEOUT);
            if let Some(socket) = &self.0 {
                builder = builder.unix_socket(socket.clone());
            }
            Ok(HttpClient::new(builder.build()?))
        };
        client().map_err(|source| object_store::Error::Generic {
            store: "S3",
            source,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_url_names_a_bucket_and_maybe_a_prefix() {
        let variables = [("AWS_ENDPOINT_URL".into(), "http://s3.test:8333".into())];
        let open = |url| Bucket::new(url, &variables, None);
        for (url, path) in [
            ("s3://saves", "blobs/x"),
            ("s3://saves/", "blobs/x"),
            ("s3://saves/a/b/", "a/b/blobs/x"),
        ] {
            let bucket = open(url).unwrap();
            assert_eq!(bucket.path("blobs/x").as_ref(), path);
            assert_eq!(bucket.endpoint(), ("s3.test", 8333));
        }
        for url in [
            "saves",
            "s3://",
            "gs://saves",
            "s3://id:secret@saves",
            "s3://saves?region=x",
        ] {
            let error = open(url).err().unwrap().to_string();
            assert!(error.starts_with("`blobs` must be"), "{url}: {error}");
        }
    }
}
