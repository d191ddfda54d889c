//! Attends a context: gives its interpreter one cell at a time, and keeps each one's journal.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use spacelet_protocol::Language;
use spacelet_protocol::service::{Answer, Bundle, Cell, CellFate, Entry, Kind, Surroundings};

use super::journal::Journal;
use super::kernel::{Kernel, Report};
use super::line::Line;
use super::registry::{Inbox, Order, Record, Registry};
use super::waiting::{self, has_passed, readable, wait};
use super::{Attendant, Service, misplaced, output};
use crate::account::Account;
use crate::error::{Error, Result};

/// How long a cell may ignore the interrupt at its deadline, before its interpreter is killed.
const GRACE: Duration = Duration::from_secs(10);

pub fn create<'a>(
    service: &'a Service,
    language: Language,
    mut surroundings: Surroundings,
    line: &Line,
) -> Result<Attendant<'a>> {
    service.registry.check_room(Kind::Context)?;
    let account = Account::assume(&surroundings.user)?;
    account.settle(&mut surroundings)?;
    let (inbox, mailbox) = Inbox::new()?;
    let mut context = Context {
        service,
        record: service.registry.add(Kind::Context, 0, mailbox),
        language,
        account,
        surroundings,
        kernel: None,
        running: None,
        queue: VecDeque::new(),
        is_closed: false,
    };
    let started = context.restart();
    (started.and_then(|()| line.send(&context.record.found()))).inspect_err(|_| context.close())?;
    Ok(Box::new(move || {
        while !context.is_closed {
            context.step(&inbox);
        }
    }))
}

/// Sends all answers but the last, which it returns.
pub fn submit(registry: &Registry, id: u64, cell: Cell, line: &Line) -> Result<Answer> {
    let context = registry.find(Kind::Context, id)?;
    registry.check_room(Kind::Cell)?;
    let record = registry.add(Kind::Cell, 0, context.mailbox.clone());
    let queued = record.journal.read(0).and_then(|reader| {
        let order = Order::Submit(record.clone(), cell);
        context.order(order).map(|()| reader)
    });
    let reader = queued.inspect_err(|_| finish(registry, &record, CellFate::Failed))?;
    line.send(&record.found())?;
    reader.relay(line)
}

fn finish(registry: &Registry, cell: &Record, fate: CellFate) {
    cell.conclude(Some(Entry::Finished(fate)));
    registry.retire(cell);
}

struct Context<'a> {
    service: &'a Service,
    record: Arc<Record>,
    language: Language,
    account: Account,
    surroundings: Surroundings,
    kernel: Option<Kernel>,
    running: Option<Running>,
    queue: VecDeque<Queued>,
    is_closed: bool,
}

struct Queued {
    record: Arc<Record>,
    cell: Cell,
    deadline: Option<Instant>,
}

struct Running {
    record: Arc<Record>,
    /// Once it has timed out, when its grace ends.
    deadline: Option<Instant>,
    has_begun: bool,
    has_raised: bool,
    /// Its output is dropped, since a reader has held it up past its deadline and grace.
    is_muted: bool,
    /// Why it was interrupted.
    interruption: Option<CellFate>,
}

impl Context<'_> {
    fn step(&mut self, inbox: &Inbox) {
        self.begin_next();
        let journal = self.journal();
        let has_room = journal.as_deref().is_none_or(Journal::has_room);
        let deadlines = self.queue.iter().map(|it| it.deadline);
        let deadlines = deadlines.chain(self.running.as_ref().map(|it| it.deadline));
        let deadline = deadlines.flatten().min();
        let Some(kernel) = &mut self.kernel else {
            wait([readable(&inbox.bell)], None);
            return inbox.obey(|order| self.carry_out(order));
        };
        let wants_output = has_room && !kernel.parser.is_in_bundle();
        let [stdout, stderr] = output::interests(&kernel.process, wants_output);
        let reports = readable(&kernel.reports).filter(|_| has_room);
        let (bell, ended) = (readable(&inbox.bell), readable(&kernel.process.ended));
        let [rung, ended, reports, stdout, stderr] =
            wait([bell, ended, reports, stdout, stderr], deadline);

        if reports {
            self.hear_reports();
        } else {
            output::relay(&mut kernel.process, [stdout, stderr], journal.as_deref());
        }
        if ended {
            self.hear_reports();
            self.bury(false);
        }
        if rung {
            inbox.obey(|order| self.carry_out(order));
        }
        self.enforce_deadlines(has_room);
    }

    fn journal(&self) -> Option<Arc<Journal>> {
        let running = self.running.as_ref().filter(|it| !it.is_muted);
        running.map(|it| it.record.journal.clone())
    }

    fn begin_next(&mut self) {
        if let (Some(kernel), None) = (&mut self.kernel, &self.running)
            && let Some(next) = self.queue.pop_front()
        {
            let begun = kernel.begin(&next.cell);
            if let Err(error) = &begun {
                let complaint = format!("cannot pass the cell to its interpreter: {error}\n");
                (next.record.journal).push(Entry::Stderr(complaint.into_bytes().into()));
            }
            self.running = Some(Running {
                record: next.record,
                deadline: next.deadline,
                has_begun: false,
                has_raised: false,
                is_muted: false,
                interruption: None,
            });
            if begun.is_err() {
                self.bury(false);
            }
        }
    }

    fn hear_reports(&mut self) {
        let Some(kernel) = &mut self.kernel else {
            return;
        };
        let Some(reports) = kernel.read_reports() else {
            return self.bury(false);
        };
        for report in reports {
            let Some(running) = &mut self.running else {
                return;
            };
            let journal = &*running.record.journal;
            if matches!(report, Report::Bundle(..) | Report::Done) {
                output::drain(&mut kernel.process, (!running.is_muted).then_some(journal));
            }
            match report {
                Report::Bundle(..) | Report::Piece(_) if running.is_muted => {}
                Report::Began => {
                    journal.push(Entry::Began(kernel.number));
                    running.has_begun = true;
                    running.interruption.inspect(|_| kernel.interrupt());
                }
                Report::Bundle(bundle, length) => {
                    running.has_raised |= bundle == Bundle::Error;
                    journal.push(Entry::Bundle(bundle, length));
                }
                Report::Piece(bytes) => journal.push(Entry::Piece(bytes.into())),
                Report::Done => {
                    let fate = running.interruption.unwrap_or(match running.has_raised {
                        true => CellFate::Failed,
                        false => CellFate::Succeeded,
                    });
                    finish(&self.service.registry, &running.record, fate);
                    self.running = None;
                }
            }
        }
    }

    fn carry_out(&mut self, order: Order) -> Result<()> {
        let running = self.running.as_ref().map(|it| it.record.id);
        match order {
            Order::Stop(id) if id == self.record.id => self.close(),
            Order::Stop(id) if Some(id) == running => self.interrupt(CellFate::Interrupted),
            Order::Stop(id) => self.cancel(|it| it.record.id == id, CellFate::Interrupted),
            _ if self.is_closed => return Err(self.record.has_ended()),
            Order::Interrupt => self.interrupt(CellFate::Interrupted),
            Order::Restart => self.restart()?,
            Order::Submit(..) if self.kernel.is_none() => {
                let error = Error::new("run the cell", Errno::PIPE);
                return Err(error.because("the context's interpreter has ended; restart it"));
            }
            Order::Submit(record, cell) => {
                self.queue.push_back(Queued {
                    record,
                    deadline: waiting::deadline(cell.timeout_millis),
                    cell,
                });
                self.begin_next();
            }
            _ => return Err(misplaced()),
        }
        Ok(())
    }

    fn interrupt(&mut self, why: CellFate) {
        if let (Some(kernel), Some(running)) = (&self.kernel, &mut self.running) {
            if running.interruption != Some(CellFate::TimedOut) {
                running.interruption = Some(why);
            }
            if running.has_begun {
                kernel.interrupt();
            }
        }
    }

    fn cancel(&mut self, is_meant: impl Fn(&Queued) -> bool, fate: CellFate) {
        let meant = self.queue.iter().filter(|it| is_meant(it));
        meant.for_each(|it| finish(&self.service.registry, &it.record, fate));
        self.queue.retain(|it| !is_meant(it));
    }

    fn enforce_deadlines(&mut self, has_room: bool) {
        let now = Instant::now();
        self.cancel(
            |it| it.deadline.is_some_and(|at| at <= now),
            CellFate::TimedOut,
        );
        if let Some(running) = self.running.as_mut().filter(|it| has_passed(it.deadline)) {
            running.deadline = Some(now + GRACE);
            if running.interruption != Some(CellFate::TimedOut) {
                self.interrupt(CellFate::TimedOut);
            } else if self.service.guest.launcher.cgroups.freezer.is_frozen() {
                // It can't answer during a save.
            } else if has_room {
                self.bury(true);
            } else {
                running.is_muted = true;
                running.record.journal.push(Entry::Missed);
            }
        }
    }

    /// Kills the interpreter with all that it started, and ends its cells.
    fn bury(&mut self, timed_out: bool) {
        if let Some(mut kernel) = self.kernel.take() {
            kernel.process.tree.kill();
            let fate = CellFate::Died(output::fate(&mut kernel.process, timed_out));
            output::drain(&mut kernel.process, self.journal().as_deref());
            drop(kernel);
            self.update_listing();
            if let Some(running) = self.running.take() {
                finish(&self.service.registry, &running.record, fate);
            }
            self.cancel(|_| true, fate);
        }
    }

    fn restart(&mut self) -> Result<()> {
        self.bury(false);
        let (guest, id) = (&self.service.guest, self.record.id);
        let kernel = Kernel::start(guest, id, self.language, &self.account, &self.surroundings);
        self.kernel = Some(kernel?);
        self.update_listing();
        Ok(())
    }

    fn close(&mut self) {
        self.bury(false);
        self.is_closed = true;
        self.record.conclude(None);
        self.service.registry.retire(&self.record);
    }

    fn update_listing(&self) {
        self.record.list_as(Answer::Context {
            id: self.record.id,
            language: self.language,
            surroundings: self.surroundings.clone(),
            is_alive: self.kernel.is_some(),
        });
    }
}
