//! A log on its worker.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use ringwire_ring::{Fault, Ring, SharedWriter};
use ringwire_sync::now;

use super::door::Door;
use super::roster::Roster;
use crate::worker::{Resident, Step};

/// A commit group stays open until the quorum has the last one, or for this long.
const GROUP_TIME: Duration = Duration::from_millis(1);

pub(super) type Order = Box<dyn FnOnce(&mut Pump) + Send>;

/// Tells the pump to poll what it otherwise leaves alone: orders, listeners and handshakes.
struct Alert {
    is_raised: AtomicBool,
    pump: Waker,
}

impl Wake for Alert {
    fn wake(self: Arc<Self>) {
        // Release pairs with the Acquire in `step`.
        self.is_raised.store(true, Ordering::Release);
        self.pump.wake_by_ref();
    }
}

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
    orders: mpsc::Receiver<Order>,
    alert: Arc<Alert>,
    pub(super) waker: Waker,
    linger: Duration,
    /// How followers' streams will end, and by when.
    closing: Option<(Result<(), Fault>, Option<Instant>)>,
}

impl Pump {
    pub(super) fn new(
        roster: Roster,
        door: Door,
        padding: Option<SharedWriter>,
        orders: mpsc::Receiver<Order>,
        linger: Duration,
        pump: &Waker,
    ) -> Self {
        let alert = Arc::new(Alert { is_raised: AtomicBool::new(true), pump: pump.clone() });
        let padder =
            padding.map(|writer| Padder { group_end: writer.reserved(), writer, due: None });
        Self {
            roster,
            door,
            padder,
            orders,
            waker: alert.clone().into(),
            alert,
            linger,
            closing: None,
        }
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
        // The room ends at a block, so this fails only once the log has closed.
        (padder.group_end, padder.due) = (padder.writer.end_group().unwrap_or(u64::MAX), None);
        true
    }
}

impl Resident for Pump {
    fn step(&mut self, time: Instant) -> Step {
        // Acquire pairs with `Alert::wake`.
        let is_alerted = self.alert.is_raised.load(Ordering::Relaxed)
            && self.alert.is_raised.swap(false, Ordering::Acquire);
        let mut worked = false;
        if is_alerted {
            worked = self.roster.fanout.refresh();
            while let Ok(order) = self.orders.try_recv() {
                order(self);
            }
            self.door.attend(&mut self.roster, &self.waker);
        }
        worked |= self.roster.step(time, &self.waker, is_alerted);
        if self.end_group(time) {
            worked = self.roster.step(time, &self.waker, false) | true;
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
        Some(self.roster.arm(&self.alert.pump))
    }

    fn deadline(&self) -> Option<Instant> {
        let group = self.padder.as_ref().and_then(|padder| padder.due);
        [self.roster.deadline(), group, self.closing.and_then(|(_, by)| by)]
            .into_iter()
            .flatten()
            .min()
    }

    fn stop(&mut self) -> bool {
        self.begin_closing(Err(Fault::WorkerStopped))
    }
}
