//! The latest changes in sandboxes' lives, for those who follow them.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::{Stream, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum LifecycleChange {
    Created,
    Paused,
    Resumed,
    RolledBack,
    Lost,
    Removed,
}

/// A change in the life of a sandbox.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LifecycleEvent {
    /// Where to follow from, in order to get just the events after this one.
    pub position: u64,
    #[schema(value_type = String, format = DateTime)]
    pub time: Timestamp,
    pub change: LifecycleChange,
    /// The sandbox's id.
    pub sandbox: String,
    /// The id of the key that owns it.
    pub key: String,
    /// The template or the snapshot, as its request named it.
    pub template: String,
    /// Why it is lost.
    pub reason: Option<String>,
}

/// One line of a stream of lifecycle events, or the body of a webhook's request.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum LifecycleLine {
    /// The first line of a stream that was given no position, so that it can be continued.
    Started {
        position: u64,
    },
    Sandbox(LifecycleEvent),
    /// Events up to this position may be missing, since too many came or the server restarted.
    Missed {
        position: u64,
    },
}

impl LifecycleLine {
    pub fn position(&self) -> u64 {
        match self {
            Self::Sandbox(event) => event.position,
            Self::Started { position } | Self::Missed { position } => *position,
        }
    }
}

pub struct LifecycleLog {
    capacity: usize,
    contents: watch::Sender<Contents>,
}

struct Contents {
    events: VecDeque<Arc<LifecycleEvent>>,
    /// The log has all the events after this position.
    start: u64,
    is_closed: bool,
}

/// Positions follow the clock, so they go on rising after a restart and don't count other keys' events.
fn current_position() -> u64 {
    Timestamp::now().as_microsecond().try_into().unwrap_or(0)
}

impl LifecycleLog {
    pub fn new(capacity: usize) -> Self {
        Self::starting_at(capacity, current_position())
    }

    /// A log that will get all the events after `start`.
    pub fn starting_at(capacity: usize, start: u64) -> Self {
        let contents = Contents {
            events: VecDeque::new(),
            start,
            is_closed: false,
        };
        Self {
            capacity,
            contents: watch::Sender::new(contents),
        }
    }

    /// Gives `event` its position, and adds it to this log and to `key_log`.
    pub(super) fn add(&self, mut event: LifecycleEvent, key_log: &Self) {
        self.contents.send_modify(|contents| {
            let end = contents.end().max(key_log.end());
            event.position = current_position().max(end + 1);
            let event = Arc::new(event);
            let add_to_key = |own: &mut Contents| own.push(event.clone(), key_log.capacity);
            key_log.contents.send_modify(add_to_key);
            contents.push(event, self.capacity);
        });
    }

    /// Adds an event to which a cluster has given its position.
    pub(super) fn append(&self, event: Arc<LifecycleEvent>) {
        self.contents
            .send_modify(|contents| contents.push(event, self.capacity));
    }

    /// Says that events up to `position` may be missing.
    pub(super) fn skip_to(&self, position: u64) {
        self.contents.send_modify(|contents| {
            contents.events.clear();
            contents.start = position;
        });
    }

    /// The position after which only new events come.
    pub fn end(&self) -> u64 {
        self.contents.borrow().end()
    }

    /// Ends each reader's stream once it has had every event.
    pub(super) fn close(&self) {
        self.contents
            .send_modify(|contents| contents.is_closed = true);
    }

    /// Yields what comes after `position`. It holds no events for a slow reader.
    pub fn follow(&self, position: u64) -> impl Stream<Item = LifecycleLine> + use<> {
        // A position in the future is from before a restart, after which the clock was set back.
        let is_in_future = position > self.end().max(current_position());
        let position = if is_in_future { 0 } else { position };
        stream::unfold(
            (self.contents.subscribe(), position),
            async |(mut contents, position)| {
                let line = {
                    let contents = contents
                        .wait_for(|contents| contents.end() > position || contents.is_closed)
                        .await
                        .ok()?;
                    (contents.end() > position).then(|| contents.line_after(position))?
                };
                let position = line.position();
                Some((line, (contents, position)))
            },
        )
    }
}

impl Contents {
    fn end(&self) -> u64 {
        self.events
            .back()
            .map_or(self.start, |event| event.position)
    }

    fn push(&mut self, event: Arc<LifecycleEvent>, capacity: usize) {
        if self.events.len() == capacity
            && let Some(oldest) = self.events.pop_front()
        {
            self.start = oldest.position;
        }
        self.events.push_back(event);
    }

    fn line_after(&self, position: u64) -> LifecycleLine {
        let index = self
            .events
            .partition_point(|event| event.position <= position);
        match self.events.get(index) {
            Some(event) if position >= self.start => LifecycleLine::Sandbox((**event).clone()),
            _ => LifecycleLine::Missed {
                position: self.start,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, StreamExt};

    use super::*;

    /// The sandboxes of the lines that are ready, with `?` for a gap.
    fn read(log: &LifecycleLog, position: u64) -> String {
        let mut lines = Box::pin(log.follow(position));
        std::iter::from_fn(|| lines.next().now_or_never().flatten())
            .map(|line| match line {
                LifecycleLine::Sandbox(event) => event.sandbox,
                _ => "?".into(),
            })
            .collect()
    }

    #[test]
    fn a_reader_gets_each_event_once_and_learns_of_each_gap() {
        let [all, quiet, busy] = [4, 2, 2].map(LifecycleLog::new);
        let starts = [&all, &quiet, &busy].map(LifecycleLog::end);
        let mut ends = Vec::new();
        for (sandbox, log) in [("a", &quiet), ("b", &busy), ("c", &busy), ("d", &busy)] {
            let event = LifecycleEvent {
                position: 0,
                time: Timestamp::now(),
                change: LifecycleChange::Created,
                sandbox: sandbox.into(),
                key: String::new(),
                template: String::new(),
                reason: None,
            };
            all.add(event, log);
            ends.push(all.end());
        }
        assert_eq!(read(&all, starts[0]), "abcd");
        assert_eq!(read(&all, starts[0] - 1), "?abcd");
        assert_eq!(read(&all, u64::MAX), "?abcd");
        assert_eq!(read(&quiet, starts[1]), "a");
        assert_eq!(read(&busy, starts[2]), "?cd");
        assert_eq!(read(&busy, ends[1]), "cd");
        assert_eq!(read(&busy, ends[3]), "");
    }
}
