//! What the service's answers become, with no sandbox.

use spacelet_protocol::service::Answer;

use super::assembly::Assembly;
use super::{
    CellEvent, ContextInfo, FileEvent, FileInfo, ProcessEvent, ProcessInfo, cell, context,
    file_info, process, watch,
};

/// What each kind of caller would make of the same answers.
#[derive(Debug, Default, PartialEq)]
#[expect(missing_docs, reason = "the types say it")]
pub struct Readings {
    pub cell: Vec<CellEvent>,
    pub process: Vec<ProcessEvent>,
    pub watch: Vec<FileEvent>,
    pub files: Vec<FileInfo>,
    pub processes: Vec<ProcessInfo>,
    pub contexts: Vec<ContextInfo>,
}

/// Takes `answers` as coming on one stream.
pub fn read_answers(answers: &[Answer]) -> Readings {
    let (mut all, assembly) = (Readings::default(), &mut Assembly::default());
    for answer in answers {
        if let Answer::Entry(entry) = answer {
            all.cell.extend(cell::decode(entry.clone(), assembly));
            all.process.extend(process::decode(entry.clone(), assembly));
            all.watch.extend(watch::decode(entry.clone(), assembly));
        }
        all.files.extend(file_info::describe(answer.clone()));
        all.processes.extend(process::describe(answer.clone()));
        all.contexts.extend(context::describe(answer.clone()));
    }
    all
}
