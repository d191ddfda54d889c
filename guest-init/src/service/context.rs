//! Supervises a context: gives its interpreter one cell at a time, and writes each cell's journal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use spacelet_protocol::Language;
use spacelet_protocol::service::{
    BundleKind, Cell, CellStatus, Environment, JournalEntry, ObjectKind, Request, Response,
};

use super::call::{EventLoop, assume_account, unexpected_call};
use super::interpreter::Interpreter;
use super::journal::Journal;
use super::output;
use super::registry::{Message, MessageReceiver, Record, Registry, message_channel};
use super::reports::Report;
use crate::clock::{deadline_after, has_passed};
use crate::connection::ServiceConnection;
use crate::error::{Error, Result};
use crate::guest::Guest;
use crate::poll::{readable, wait_any};
use crate::user::account::Account;

/// How long a cell may ignore the interrupt at its deadline, before its interpreter is killed.
const GRACE_PERIOD: Duration = Duration::from_secs(10);
/// How long after a context's start a retired runner is killed. Most first cells have ended by then.
const RETIRED_RUNNER_DELAY: Duration = Duration::from_secs(1);

pub fn create<'a>(
    guest: &'a Guest,
    registry: &'a Registry,
    language: Language,
    mut environment: Environment,
    connection: &mut ServiceConnection,
) -> Result<EventLoop<'a>> {
    registry.check_room(ObjectKind::Context)?;
    let account = assume_account(&environment.user)?;
    account.resolve_environment(&mut environment)?;
    let (sender, receiver) = message_channel()?;
    let mut context = Context {
        guest,
        registry,
        record: registry.add(ObjectKind::Context, 0, sender),
        language,
        account,
        environment,
        interpreter: None,
        running: None,
        queue: VecDeque::new(),
        kill_retired_at: None,
        is_closed: false,
    };
    context
        .restart()
        .and_then(|()| connection.send(&context.record.found()))
        .inspect_err(|_| context.close())?;
    Ok(Box::new(move || {
        while !context.is_closed {
            context.step(&receiver);
        }
    }))
}

/// Sends all answers but the last, which it returns.
pub fn submit(
    registry: &Registry,
    id: u64,
    cell: Cell,
    connection: &mut ServiceConnection,
) -> Result<Response> {
    let context = registry.find(ObjectKind::Context, id)?;
    registry.check_room(ObjectKind::Cell)?;
    let record = registry.add(ObjectKind::Cell, 0, context.sender.clone());
    let queued = record.journal.reader(0).and_then(|reader| {
        context
            .send(Message::Submit(record.clone(), cell))
            .map(|()| reader)
    });
    let reader = queued.inspect_err(|_| finish_cell(registry, &record, CellStatus::Failed))?;
    connection.send(&record.found())?;
    reader.follow(connection)
}

fn finish_cell(registry: &Registry, cell: &Record, outcome: CellStatus) {
    cell.close(Some(JournalEntry::Finished(outcome)));
    registry.mark_ended(cell);
}

struct Context<'a> {
    guest: &'a Guest,
    registry: &'a Registry,
    record: Arc<Record>,
    language: Language,
    account: Account,
    environment: Environment,
    interpreter: Option<Interpreter>,
    running: Option<RunningCell>,
    queue: VecDeque<QueuedCell>,
    kill_retired_at: Option<Instant>,
    is_closed: bool,
}

struct QueuedCell {
    record: Arc<Record>,
    cell: Cell,
    deadline: Option<Instant>,
}

struct RunningCell {
    record: Arc<Record>,
    /// When the cell times out. After that, when its grace period ends.
    deadline: Option<Instant>,
    has_begun: bool,
    has_raised: bool,
    /// Whether its output is dropped, because a slow reader has blocked it beyond the grace period.
    drops_output: bool,
    /// Why the cell was interrupted, if it was.
    interruption: Option<CellStatus>,
}

impl Context<'_> {
    fn step(&mut self, receiver: &MessageReceiver) {
        self.begin_next();
        let journal = self.journal();
        let has_room = journal.as_deref().is_none_or(Journal::has_room);
        let running_deadline = self.running.as_ref().and_then(|cell| cell.deadline);
        let deadline = self
            .queue
            .iter()
            .filter_map(|cell| cell.deadline)
            .chain(running_deadline)
            .chain(self.kill_retired_at)
            .min();
        let Some(interpreter) = &mut self.interpreter else {
            wait_any([readable(&receiver.wakeup)], None);
            return receiver.handle_all(|message| self.handle(message));
        };
        let wants_output = has_room && !interpreter.parser.is_in_bundle();
        let [stdout, stderr] = interpreter.process.output_interests(wants_output);
        let interests = [
            readable(&receiver.wakeup),
            readable(&interpreter.process.pidfd),
            readable(&interpreter.folder.reports).filter(|_| has_room),
            stdout,
            stderr,
        ];
        let [woken, ended, reports, stdout, stderr] = wait_any(interests, deadline);

        if reports {
            self.handle_reports();
        } else {
            interpreter
                .process
                .read_ready_output([stdout, stderr], output::sink(journal.as_deref()));
        }
        if ended {
            self.handle_reports();
            self.kill_interpreter(false);
        }
        if woken {
            receiver.handle_all(|message| self.handle(message));
        }
        self.enforce_deadlines(has_room);
        if has_passed(self.kill_retired_at) {
            self.kill_retired_runner();
        }
    }

    fn kill_retired_runner(&mut self) {
        if self.kill_retired_at.take().is_some() {
            self.guest.runners().kill_retired();
        }
    }

    fn journal(&self) -> Option<Arc<Journal>> {
        self.running
            .as_ref()
            .filter(|cell| !cell.drops_output)
            .map(|cell| cell.record.journal.clone())
    }

    fn begin_next(&mut self) {
        if let (Some(interpreter), None) = (&mut self.interpreter, &self.running)
            && let Some(next) = self.queue.pop_front()
        {
            let begun = interpreter.begin(&next.cell);
            if let Err(error) = &begun {
                let text = format!("cannot pass the cell to its interpreter: {error}\n");
                next.record
                    .journal
                    .push(JournalEntry::Stderr(text.into_bytes().into()));
            }
            self.running = Some(RunningCell {
                record: next.record,
                deadline: next.deadline,
                has_begun: false,
                has_raised: false,
                drops_output: false,
                interruption: None,
            });
            if begun.is_err() {
                self.kill_interpreter(false);
            }
        }
    }

    fn handle_reports(&mut self) {
        let Some(interpreter) = &mut self.interpreter else {
            return;
        };
        let Some(reports) = interpreter.read_reports() else {
            return self.kill_interpreter(false);
        };
        for report in reports {
            let Some(running) = &mut self.running else {
                return;
            };
            let journal = &*running.record.journal;
            if matches!(report, Report::Bundle(..) | Report::Done) {
                output::drain(
                    &mut interpreter.process,
                    Some(journal).filter(|_| !running.drops_output),
                );
            }
            match report {
                Report::Bundle(..) | Report::BundleData(_) if running.drops_output => {}
                Report::Began => {
                    journal.push(JournalEntry::Began(interpreter.cell_number));
                    running.has_begun = true;
                    if running.interruption.is_some() {
                        interpreter.interrupt();
                    }
                }
                Report::Bundle(bundle, length) => {
                    running.has_raised |= bundle == BundleKind::Error;
                    journal.push(JournalEntry::Bundle(bundle, length));
                }
                Report::BundleData(bytes) => journal.push(JournalEntry::BundleData(bytes.into())),
                Report::Done => {
                    let outcome = match running.interruption {
                        Some(reason) => reason,
                        None if running.has_raised => CellStatus::Failed,
                        None => CellStatus::Succeeded,
                    };
                    finish_cell(self.registry, &running.record, outcome);
                    self.running = None;
                }
            }
        }
    }

    fn handle(&mut self, message: Message) -> Result<()> {
        let running = self.running.as_ref().map(|cell| cell.record.id);
        match message {
            Message::Call(Request::Stop(id)) if id == self.record.id => self.close(),
            Message::Call(Request::Stop(id)) if Some(id) == running => {
                self.interrupt(CellStatus::Interrupted)
            }
            Message::Call(Request::Stop(id)) => {
                self.cancel_queued(|cell| cell.record.id == id, CellStatus::Interrupted)
            }
            _ if self.is_closed => return Err(self.record.ended_error()),
            Message::Call(Request::Interrupt(_)) => self.interrupt(CellStatus::Interrupted),
            Message::Call(Request::Restart(_)) => self.restart()?,
            Message::Submit(..) if self.interpreter.is_none() => {
                return Err(Error::new("run the cell", Errno::PIPE)
                    .because("the context's interpreter has ended; restart it"));
            }
            Message::Submit(record, cell) => {
                self.queue.push_back(QueuedCell {
                    record,
                    deadline: deadline_after(cell.timeout_millis),
                    cell,
                });
                self.begin_next();
            }
            _ => return Err(unexpected_call()),
        }
        Ok(())
    }

    fn interrupt(&mut self, reason: CellStatus) {
        if let (Some(interpreter), Some(running)) = (&self.interpreter, &mut self.running) {
            if running.interruption != Some(CellStatus::TimedOut) {
                running.interruption = Some(reason);
            }
            if running.has_begun {
                interpreter.interrupt();
            }
        }
    }

    fn cancel_queued(&mut self, should_cancel: impl Fn(&QueuedCell) -> bool, outcome: CellStatus) {
        for cell in self.queue.iter().filter(|cell| should_cancel(cell)) {
            finish_cell(self.registry, &cell.record, outcome);
        }
        self.queue.retain(|cell| !should_cancel(cell));
    }

    fn enforce_deadlines(&mut self, has_room: bool) {
        let now = Instant::now();
        self.cancel_queued(
            |cell| cell.deadline.is_some_and(|deadline| deadline <= now),
            CellStatus::TimedOut,
        );
        if let Some(running) = self
            .running
            .as_mut()
            .filter(|cell| has_passed(cell.deadline))
        {
            running.deadline = Some(now + GRACE_PERIOD);
            if running.interruption != Some(CellStatus::TimedOut) {
                self.interrupt(CellStatus::TimedOut);
            } else if self.guest.cgroups.freezer.is_frozen() {
                // The interpreter can't respond while it is frozen for a save.
            } else if has_room {
                self.kill_interpreter(true);
            } else {
                running.drops_output = true;
                running.record.journal.push(JournalEntry::Missed);
            }
        }
    }

    /// Kills the interpreter with all that it started, and ends its cells.
    fn kill_interpreter(&mut self, timed_out: bool) {
        if let Some(mut interpreter) = self.interpreter.take() {
            interpreter.process.tree.kill();
            let outcome = CellStatus::Died(output::reap(&mut interpreter.process, timed_out));
            output::drain(&mut interpreter.process, self.journal().as_deref());
            drop(interpreter);
            self.kill_retired_runner();
            self.update_listing();
            if let Some(running) = self.running.take() {
                finish_cell(self.registry, &running.record, outcome);
            }
            self.cancel_queued(|_| true, outcome);
        }
    }

    fn restart(&mut self) -> Result<()> {
        self.kill_interpreter(false);
        self.interpreter = Some(Interpreter::start(
            self.guest,
            self.record.id,
            self.language,
            &self.account,
            &self.environment,
        )?);
        let has_retired = self.guest.runners().has_retired();
        self.kill_retired_at = has_retired.then(|| Instant::now() + RETIRED_RUNNER_DELAY);
        self.update_listing();
        Ok(())
    }

    fn close(&mut self) {
        self.kill_interpreter(false);
        self.is_closed = true;
        self.record.close(None);
        self.registry.mark_ended(&self.record);
    }

    fn update_listing(&self) {
        self.record.set_listing(Response::Context {
            id: self.record.id,
            language: self.language,
            environment: self.environment.clone(),
            is_alive: self.interpreter.is_some(),
        });
    }
}
