//! The calls that are under way over HTTP, so that a notification can cancel one.

use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;
use axum::http::HeaderValue;
use rmcp::model::RequestId;
use tokio::sync::Notify;

#[derive(PartialEq)]
pub struct CallId {
    pub key: String,
    pub session: Option<HeaderValue>,
    pub request: RequestId,
}

/// A call that is under way.
pub struct PendingCall {
    id: CallId,
    pub cancellation: Notify,
}

#[derive(Clone, Default)]
pub struct PendingCalls(Arc<Mutex<Vec<Weak<PendingCall>>>>);

impl PendingCalls {
    pub fn add(&self, id: CallId) -> Arc<PendingCall> {
        let call = Arc::new(PendingCall {
            id,
            cancellation: Notify::new(),
        });
        let mut calls = lock(&self.0);
        calls.retain(|other| other.strong_count() > 0);
        calls.push(Arc::downgrade(&call));
        call
    }

    /// Without session ids two calls may match, and then neither is cancelled.
    pub fn cancel(&self, id: &CallId) {
        let calls = lock(&self.0);
        let matches = calls.iter().filter_map(Weak::upgrade);
        if let [call] = &Vec::from_iter(matches.filter(|call| call.id == *id))[..] {
            call.cancellation.notify_one();
        }
    }
}
