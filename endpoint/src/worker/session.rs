//! An open channel on its worker: what joins the protocol, the wire and the rings.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::task::Waker;
use std::time::{Duration, Instant};

use ringwire_ring::{Fault, Ring, Side};

use super::link::Step;
use crate::Config;
use crate::protocol::{Pulse, Status, Streams, View};
use crate::wire::{Event, Rings, Sides, Wire};

/// How long the last status waits for the peer to hang up. Closing first could discard it.
const GOODBYE: Duration = Duration::from_millis(500);
/// A flooding peer gets no more of one step than this.
const EVENTS_MAX: usize = 64;

/// What a sender and its worker tell each other beside the ring. Each side stores with Release and
/// then notifies the other through the outbound ring; the other loads with Acquire.
#[derive(Debug, Default)]
pub(crate) struct Receipts {
    pub(crate) want_delivered: AtomicU64,
    pub(crate) want_released: AtomicU64,
    pub(crate) sender_dropped: AtomicBool,

    pub(crate) delivered: AtomicU64,
    pub(crate) released: AtomicU64,
    pub(crate) end_delivered: AtomicBool,
}

pub(crate) struct Terms {
    pub(crate) config: Config,
    /// How soon the peer gives up on us.
    pub(crate) their_timeout: Option<Duration>,
    pub(crate) receipts: Arc<Receipts>,
}

pub(super) struct Session {
    outbound: Ring,
    inbound: Ring,
    /// `None` where the peer maps the rings itself.
    streams: Option<Streams>,
    view: View,
    pulse: Pulse,
    peer_progress: u64,
    terms: Terms,
    ending: Ending,
    /// Why the session's end fails whatever has not ended.
    fault: Fault,
}

/// The clocks that bound a channel's end. A linger too long to count has no deadline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    NotBegun,
    Lingering(Option<Instant>),
    GaveUp,
    Leaving(Instant),
}

impl Session {
    pub(super) fn new(rings: &Rings, terms: Terms, waker: &Waker, now: Instant) -> Self {
        let (outbound, inbound, streams) = match rings {
            Rings::Shared { outbound, inbound } => (outbound, inbound, None),
            Rings::Carried(Sides { outbound, inbound, .. }) => {
                outbound.ring().set_waker(Side::Consumer, waker);
                inbound.ring().set_waker(Side::Producer, waker);
                (outbound.ring(), inbound.ring(), Some(Streams::new(inbound.ring().capacity())))
            }
        };
        Self {
            outbound: outbound.clone(),
            inbound: inbound.clone(),
            streams,
            view: View::default(),
            pulse: Pulse::new(terms.config.peer_timeout, terms.their_timeout, now),
            peer_progress: 0,
            terms,
            ending: Ending::NotBegun,
            fault: Fault::WorkerStopped,
        }
    }

    /// `now` may be stale, which only delays timers; deadlines are set from the clock.
    pub(super) fn step(&mut self, wire: &mut dyn Wire, stopping: bool, now: Instant) -> Step {
        self.try_step(wire, stopping, now).unwrap_or_else(|fault| {
            self.fault = fault;
            if let Some(sides) = wire.sides() {
                // The stream's end may have come just before the fault.
                self.look(sides);
                sides.fault = fault;
            }
            Step::Closed
        })
    }

    fn try_step(
        &mut self,
        wire: &mut dyn Wire,
        stopping: bool,
        now: Instant,
    ) -> Result<Step, Fault> {
        let mut worked = self.listen(wire)?;
        if self.streams.is_none() {
            // Progress on a shared ring is as good a sign of life as a heartbeat.
            let progress = self.outbound.taken().wrapping_add(self.inbound.committed());
            if std::mem::replace(&mut self.peer_progress, progress) != progress {
                self.pulse.heard();
            }
        }
        if !self.pulse.tick(now) {
            return Err(Fault::PeerSilent);
        }
        let Some(sides) = wire.sides() else {
            if self.pulse.owes_beat() && wire.send_status(&Status::default()) {
                self.pulse.spoke();
            }
            return Ok(if worked { Step::Worked } else { Step::Idle });
        };
        self.look(sides);
        self.wind_down(stopping, now)?;
        let streams = self.streams.as_mut().expect("a wire with sides has streams");
        while let Some(frame) =
            streams.next_frame(&self.view).filter(|it| wire.send_frame(it.clone()))
        {
            streams.frame_sent(frame);
            self.pulse.spoke();
            worked = true;
        }
        let status = streams.next_status(&self.view, self.pulse.owes_beat());
        if let Some(status) = status.filter(|status| wire.send_status(status)) {
            streams.status_sent(status);
            self.pulse.spoke();
            worked = true;
        }
        Ok(if worked { Step::Worked } else { Step::Idle })
    }

    /// Takes in what the wire has, and returns whether that was anything.
    fn listen(&mut self, wire: &mut dyn Wire) -> Result<bool, Fault> {
        for count in 0..EVENTS_MAX {
            match wire.poll()? {
                None => return Ok(count > 0),
                Some(Event::Sent) => continue,
                Some(Event::Heard) => {}
                Some(Event::Status(status)) => {
                    self.hear(status, wire.sides().ok_or(Fault::Corrupt)?)?
                }
            }
            self.pulse.heard();
        }
        Ok(true)
    }

    fn hear(&mut self, status: Status, sides: &mut Sides) -> Result<(), Fault> {
        self.streams.as_mut().ok_or(Fault::Corrupt)?.hear(status)?;
        let receipts = &self.terms.receipts;
        receipts.released.store(status.released, Ordering::Release);
        if status.receiver_gone {
            // What arrived after the receiver had gone was delivered to no one.
            receipts.delivered.fetch_max(status.released, Ordering::Release);
            sides.outbound.close();
        } else {
            receipts.delivered.store(status.arrived, Ordering::Release);
            receipts.end_delivered.store(status.end_seen, Ordering::Release);
            self.outbound.notify(Side::Producer);
        }
        // The peer is done only once both streams are over, so this fault reaches no one.
        if status.done { Err(Fault::PeerLost) } else { Ok(()) }
    }

    /// Updates the view, and ends the inbound stream if all of it is there.
    fn look(&mut self, Sides { outbound, inbound, .. }: &mut Sides) {
        outbound.refresh();
        let receiver_gone = inbound.check_open().is_err() || self.view.receiver_gone;
        let released = inbound.refresh();
        self.view = View {
            committed: outbound.arrived(),
            ending: outbound.ending(),
            want_delivered: self.terms.receipts.want_delivered.load(Ordering::Acquire),
            want_released: self.terms.receipts.want_released.load(Ordering::Acquire),
            arrived: inbound.committed(),
            released: if receiver_gone { inbound.ring().taken() } else { released },
            receiver_gone,
        };
        if let Some(ending) = self.streams.as_ref().and_then(|it| it.inbound_ending(&self.view)) {
            inbound.finish(ending);
        }
    }

    /// Runs the clocks of the channel's end, and fails when it is time to hang up.
    fn wind_down(&mut self, stopping: bool, now: Instant) -> Result<(), Fault> {
        let Some(streams) =
            self.streams.as_mut().filter(|_| stopping || self.view.ending.is_some())
        else {
            return self.leave_if(self.streams.as_ref().is_some_and(Streams::is_done), now);
        };
        if stopping {
            streams.interrupt(&self.view);
            self.view.released = self.inbound.taken().min(self.view.arrived);
            self.view.receiver_gone = true;
        }
        let abandoned = stopping || self.terms.receipts.sender_dropped.load(Ordering::Acquire);
        match self.ending {
            Ending::NotBegun if abandoned && !streams.outbound_is_over() => {
                self.ending =
                    Ending::Lingering(Instant::now().checked_add(self.terms.config.linger));
            }
            Ending::Lingering(_) if streams.outbound_is_over() => self.ending = Ending::NotBegun,
            Ending::Lingering(Some(deadline)) if now >= deadline => {
                streams.give_up(&self.view);
                self.ending = Ending::GaveUp;
            }
            _ => {}
        }
        // A status that is stuck behind a frozen peer must not hold up an exit.
        let settled = self.ending == Ending::GaveUp || (stopping && streams.outbound_is_over());
        let leave = streams.is_done() || (settled && self.view.receiver_gone);
        self.leave_if(leave, now)
    }

    fn leave_if(&mut self, leave: bool, now: Instant) -> Result<(), Fault> {
        match self.ending {
            Ending::Leaving(deadline) if now >= deadline => return Err(Fault::WorkerStopped),
            Ending::Leaving(_) => {}
            _ if leave => self.ending = Ending::Leaving(Instant::now() + GOODBYE),
            _ => {}
        }
        Ok(())
    }

    pub(super) fn arm(&self) -> Option<Ring> {
        if self.streams.as_ref()?.awaits_release(&self.view) {
            self.inbound.arm(Side::Producer);
        }
        self.outbound.arm(Side::Consumer);
        Some(self.outbound.clone())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match self.ending {
            Ending::Lingering(Some(end)) | Ending::Leaving(end) => {
                Some(self.pulse.deadline().map_or(end, |pulse| pulse.min(end)))
            }
            _ => self.pulse.deadline(),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Carried rings are failed by their `Sides`.
        if self.streams.is_none() {
            self.outbound.fail(self.fault);
            self.inbound.fail(self.fault);
        }
    }
}
