//! Decodes the service's responses with no sandbox.

use spacelet_protocol::service::Response;

use super::bundle::BundleReader;
use super::cell_event::CellEvent;
use super::context::ContextInfo;
use super::file_info::FileInfo;
use super::process::{ProcessEvent, ProcessInfo};
use super::watch::FileEvent;
use super::{cell, process, watch};

/// What each kind of call would decode from the same responses.
#[derive(Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "each field's type describes it")]
pub struct Decoded {
    pub cell: Vec<CellEvent>,
    pub process: Vec<ProcessEvent>,
    pub watch: Vec<FileEvent>,
    pub files: Vec<FileInfo>,
    pub processes: Vec<ProcessInfo>,
    pub contexts: Vec<ContextInfo>,
}

/// Decodes `responses` as if they came on one stream.
pub fn decode_responses(responses: &[Response]) -> Decoded {
    let mut all = Decoded::default();
    let bundles = &mut BundleReader::default();
    for response in responses {
        if let Response::Entry(entry) = response {
            all.cell.extend(cell::decode(entry.clone(), bundles));
            all.process.extend(process::decode(entry.clone(), bundles));
            all.watch.extend(watch::decode(entry.clone(), bundles));
        }
        all.files.extend(FileInfo::from_response(response.clone()));
        all.processes
            .extend(ProcessInfo::from_response(response.clone()));
        all.contexts
            .extend(ContextInfo::from_response(response.clone()));
    }
    all
}
