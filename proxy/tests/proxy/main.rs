//! The proxy through its public API, against servers that the tests start on loopback.

mod addresses;
mod audit;
mod closing;
mod file;
mod guard;
mod host_proxy;
mod inspection;
mod limits;
mod logging;
mod plain_http;
mod relay;
mod secrets;
mod server_names;
mod support;
mod upstream;
