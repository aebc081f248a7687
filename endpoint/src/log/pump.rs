//! A log on its worker.

use std::time::{Duration, Instant};

use ringwire_ring::{Fault, Ring, SharedWriter};
use ringwire_sync::now;

use super::door::Door;
use super::roster::Roster;
use crate::worker::{Resident, Step, Tray};

/// A commit group stays open until the quorum has the last one, or for this long.
const GROUP_TIME: Duration = Duration::from_millis(1);

/// Ends the commit groups of a log with blocks.
struct Padder {
    writer: SharedWriter,
    group_end: u64,
    /// When the open group must end.
    due: Option<Instant>,
}

pub(super) struct Pump {
    pub(super) roster: Roster,
    pub(super) door: Door,
    padder: Option<Padder>,
    tray: Tray<Self>,
    linger: Duration,
    /// How followers' streams will end, and by when.
    closing: Option<(Result<(), Fault>, Option<Instant>)>,
}

impl Pump {
    pub(super) fn new(
        roster: Roster,
        door: Door,
        padding: Option<SharedWriter>,
        tray: Tray<Self>,
        linger: Duration,
    ) -> Self {
        let padder =
            padding.map(|writer| Padder { group_end: writer.reserved(), writer, due: None });
        Self { roster, door, padder, tray, linger, closing: None }
    }

    /// Takes no more records or followers. Returns whether that is news.
    pub(super) fn begin_closing(&mut self, ending: Result<(), Fault>) -> bool {
        if self.closing.is_some() {
            return false;
        }
        self.padder.take().into_iter().for_each(|padder| _ = padder.writer.end_group());
        self.roster.fanout.close();
        self.door.listeners.clear();
        self.closing = Some((ending, now().checked_add(self.linger)));
        true
    }

    fn end_group(&mut self, time: Instant) -> bool {
        let committed = self.roster.fanout.committed();
        let Some(padder) = self.padder.as_mut().filter(|it| committed > it.group_end) else {
            return false;
        };
        if self.roster.quorum < padder.group_end
            && time < *padder.due.get_or_insert_with(|| now() + GROUP_TIME)
        {
            return false;
        }
        // There may be no room while an earlier slot is open, and then it is tried again.
        let end = padder.writer.end_group();
        (padder.group_end, padder.due) =
            end.map_or((padder.group_end, Some(now() + GROUP_TIME)), |end| (end, None));
        end.is_some()
    }
}

impl Resident for Pump {
    fn step(&mut self, time: Instant) -> Step {
        let is_alerted = self.tray.take_alert();
        let mut worked = false;
        if is_alerted {
            worked = self.roster.fanout.refresh();
            while let Some(order) = self.tray.next_order() {
                order(self);
            }
            self.door.attend(&mut self.roster, &self.tray.waker);
        }
        worked |= self.roster.step(time, &self.tray.waker, is_alerted);
        if self.end_group(time) {
            worked = self.roster.step(time, &self.tray.waker, false) | true;
        }
        match self.closing {
            Some((ending, by))
                if self.roster.is_handed_over() || by.is_some_and(|by| by <= time) =>
            {
                self.roster.finish(ending);
                Step::Closed
            }
            _ if worked => Step::Worked,
            _ if is_alerted => Step::Tended,
            _ => Step::Idle,
        }
    }

    fn arm(&mut self) -> Option<Ring> {
        Some(self.roster.arm(self.tray.step_waker()))
    }

    fn deadline(&self) -> Option<Instant> {
        let group = self.padder.as_ref().and_then(|padder| padder.due);
        [self.roster.deadline(), group, self.closing.and_then(|(_, by)| by)]
            .into_iter()
            .flatten()
            .min()
    }

    fn feeds_links(&self) -> bool {
        true
    }

    fn stop(&mut self) -> bool {
        self.begin_closing(Err(Fault::WorkerStopped))
    }
}
