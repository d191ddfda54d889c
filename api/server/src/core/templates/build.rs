//! One build: its state and its log.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use jiff::Timestamp;
use spacelet_vmm::Progress;
use tokio::sync::{Semaphore, watch};

use super::offered::OfferedTemplate;
use crate::core::keys::Key;
use crate::{Problem, Result};

const MAX_LOG_LINES: usize = 1000;

pub struct Build {
    /// A UUID, as E2B's clients require.
    pub id: String,
    pub key: Arc<Key>,
    pub tags: Vec<String>,
    pub created_at: Timestamp,
    /// What it makes.
    pub template: OfferedTemplate,
    /// Shared by the key's builds, so that they don't fill the server's queue.
    pub(super) key_slots: Arc<Semaphore>,
    pub(super) is_cancelled: Arc<AtomicBool>,
    pub(super) progress: watch::Sender<BuildProgress>,
}

#[derive(Clone, Default)]
pub enum BuildState {
    /// It has no recipe yet.
    #[default]
    Created,
    Queued,
    Running,
    Succeeded,
    Failed(Problem),
    Cancelled,
}

#[derive(Default)]
pub(super) struct BuildProgress {
    state: BuildState,
    log: VecDeque<LogLine>,
}

#[derive(Clone)]
pub struct LogLine {
    /// How many lines the build has logged, with this one.
    pub position: u64,
    pub time: Timestamp,
    pub text: String,
}

impl BuildState {
    pub fn has_ended(&self) -> bool {
        !matches!(self, Self::Created | Self::Queued | Self::Running)
    }

    /// Why it ended without a template, if it did.
    pub fn problem(&self) -> Option<Problem> {
        match self {
            Self::Failed(problem) => Some(problem.clone()),
            Self::Cancelled => Some(crate::Code::Conflict.because("the build was cancelled")),
            _ => None,
        }
    }
}

impl Build {
    pub fn state(&self) -> BuildState {
        self.progress.borrow().state.clone()
    }

    /// The state, with those of the last 1,000 lines that come after `position`.
    pub fn read(&self, position: u64) -> (BuildState, Vec<LogLine>) {
        let progress = self.progress.borrow();
        let lines = progress.log.iter().filter(|line| line.position > position);
        (progress.state.clone(), lines.cloned().collect())
    }

    /// Waits until there is a line after `position`, or the build has ended.
    pub async fn wait_for_lines(&self, position: u64) {
        let has_lines = |progress: &BuildProgress| {
            progress
                .log
                .back()
                .is_some_and(|line| line.position > position)
        };
        _ = self
            .progress
            .subscribe()
            .wait_for(|progress| progress.state.has_ended() || has_lines(progress))
            .await;
    }

    /// Waits for the end.
    pub async fn result(&self) -> Result<()> {
        self.wait_for_lines(u64::MAX).await;
        self.state().problem().map_or(Ok(()), Err)
    }

    /// A build that runs ends soon afterwards, unless it succeeds first.
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Relaxed);
        self.advance(
            |state| matches!(state, BuildState::Created | BuildState::Queued),
            BuildState::Cancelled,
        );
    }

    /// Enters the state `next` if the current one fits, and says whether it did.
    pub(super) fn advance(&self, fits: impl FnOnce(&BuildState) -> bool, next: BuildState) -> bool {
        self.progress.send_if_modified(|progress| {
            let is_allowed = fits(&progress.state);
            if is_allowed {
                progress.state = next;
            }
            is_allowed
        })
    }

    pub(super) fn end(&self, result: Result<()>) {
        let state = match result {
            Ok(()) => BuildState::Succeeded,
            Err(_) if self.is_cancelled.load(Relaxed) => BuildState::Cancelled,
            Err(problem) => BuildState::Failed(problem),
        };
        self.advance(|state| !state.has_ended(), state);
    }

    pub(super) fn report(&self, progress: Progress) {
        let text = match progress {
            Progress::Step { name, count: None } => {
                tracing::info!(
                    template = self.template.name,
                    build = self.id,
                    step = name,
                    "building a template"
                );
                name
            }
            Progress::Step {
                name,
                count: Some(_),
            } => {
                if self
                    .progress
                    .borrow()
                    .log
                    .back()
                    .is_some_and(|last| last.text == name)
                {
                    return;
                }
                name
            }
            Progress::Output { line } | Progress::Warning { message: line } => line,
            _ => return,
        };
        self.progress.send_modify(|BuildProgress { log, .. }| {
            let position = log.back().map_or(0, |last| last.position) + 1;
            if log.len() == MAX_LOG_LINES {
                log.pop_front();
            }
            log.push_back(LogLine {
                position,
                time: Timestamp::now(),
                text,
            });
        });
    }
}
