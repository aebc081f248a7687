//! An open channel on its worker: what joins the protocol, the wire and the rings.

use ringwire_sync::Ordering;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use ringwire_ring::{Fault, Gauge, Ring, Side};

use super::{Receipts, Step};
use crate::bulk::{Desk, Exchange};
use crate::protocol::{Extent, Pulse, Status, Streams, View};
use crate::wire::{Event, Rings, Sides, Wire};
use crate::{Address, Config};

/// How long the last status waits for the peer to hang up. Closing first could discard it.
const GOODBYE: Duration = Duration::from_millis(500);
/// A flooding peer gets no more of one step than this.
const EVENTS_MAX: usize = 64;
/// Nor does a large transfer.
const ITEM_FRAMES_MAX: u64 = 4;

pub(crate) struct Terms {
    pub(crate) config: Config,
    /// How soon the peer gives up on us.
    pub(crate) their_timeout: Option<Duration>,
    pub(crate) receipts: Arc<Receipts>,
    pub(crate) desk: Arc<Desk>,
    pub(crate) peer: Address,
    /// Whether this side's receiver acknowledges.
    pub(crate) acknowledges: bool,
}

pub(super) struct Session {
    outbound: Ring,
    inbound: Ring,
    /// `None` where the peer maps the rings itself.
    streams: Option<Streams>,
    /// Made on first use: a channel of plain messages pays nothing for it.
    exchange: Option<Box<Exchange>>,
    view: View,
    pulse: Pulse,
    peer_progress: u64,
    terms: Terms,
    /// The caller has no handle left.
    released: bool,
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
                let streams = Streams::new(
                    Extent { size: outbound.ring().capacity(), start: outbound.taken() },
                    Extent { size: inbound.ring().capacity(), start: inbound.committed() },
                );
                (outbound.ring(), inbound.ring(), Some(streams))
            }
        };
        let Config { peer_timeout, connect_timeout, .. } = terms.config;
        Self {
            outbound: outbound.clone(),
            inbound: inbound.clone(),
            streams,
            exchange: None,
            view: View::default(),
            pulse: Pulse::new(
                peer_timeout,
                terms.their_timeout,
                connect_timeout,
                ringwire_sync::origin(),
                now,
            ),
            peer_progress: 0,
            terms,
            released: false,
            ending: Ending::NotBegun,
            fault: Fault::WorkerStopped,
        }
    }

    pub(super) fn release(&mut self) {
        self.released = true;
    }

    pub(super) fn redirect(&mut self, outbound: &Ring, waker: &Waker) {
        outbound.set_waker(Side::Consumer, waker);
        outbound.raise(Gauge::Acknowledged, self.outbound.gauge(Gauge::Acknowledged));
        self.outbound = outbound.clone();
    }

    pub(super) fn step(&mut self, wire: &mut dyn Wire, stopping: bool, now: Instant) -> Step {
        match self.try_step(wire, stopping, now) {
            Ok(step) => step,
            Err(fault) => {
                self.fault = fault;
                if let Some(sides) = wire.sides() {
                    // The stream's end may have come just before the fault.
                    self.look(sides);
                    sides.fault = fault;
                }
                Step::Closed
            }
        }
    }

    fn try_step(
        &mut self,
        wire: &mut dyn Wire,
        stopping: bool,
        now: Instant,
    ) -> Result<Step, Fault> {
        let mut step = self.listen(wire)?;
        match wire.sides() {
            Some(sides) => self.look(sides),
            None => self.look_at_shared_rings(),
        }
        if !self.pulse.tick(now) {
            return Err(Fault::PeerSilent);
        }
        // After the look, so that a stream's end is never seen without its transfers.
        if (self.exchange.is_some() || self.terms.desk.has_commands()) && self.trade(wire, now)? {
            step = Step::Worked;
        }
        if stopping || self.released || self.view.ending.is_some() || self.is_done() {
            self.wind_down(stopping, now)?;
        }
        let figures = &self.terms.desk.figures;
        let status = match &mut self.streams {
            Some(streams) => {
                while let Some(frame) =
                    streams.next_frame(&self.view).filter(|it| wire.send_frame(it.clone()))
                {
                    figures.sent.set(frame.end);
                    figures.frames.add(1);
                    figures
                        .largest_frame
                        .set(figures.largest_frame.get().max(frame.end - frame.start));
                    streams.frame_sent(frame);
                    self.pulse.spoke();
                    step = Step::Worked;
                }
                figures.set_stalled(streams.is_blocked(&self.view));
                streams.next_status(&self.view, self.pulse.owes_beat())
            }
            None => self.pulse.owes_beat().then(Status::default),
        };
        if let Some(status) = status.filter(|status| wire.send_status(status)) {
            self.streams.iter_mut().for_each(|streams| streams.status_sent(status));
            figures.control_messages.add(1);
            step = step.max(if self.pulse.owes_beat() { Step::Tended } else { Step::Worked });
            self.pulse.spoke();
        }
        Ok(step)
    }

    /// Takes in what the wire has.
    fn listen(&mut self, wire: &mut dyn Wire) -> Result<Step, Fault> {
        let mut step = Step::Idle;
        for _ in 0..EVENTS_MAX {
            let Some(event) = wire.poll()? else { return Ok(step) };
            self.terms.desk.figures.completions.add(self.streams.is_some().into());
            if !matches!(event, Event::Sent | Event::Noted | Event::Accessed(_)) {
                self.pulse.heard();
            }
            let is_routine = match &event {
                Event::Status(status) => {
                    self.streams.as_ref().is_some_and(|streams| streams.has_heard(status))
                }
                event => matches!(event, Event::Noted | Event::Nudged),
            };
            step = step.max(if is_routine { Step::Tended } else { Step::Worked });
            match event {
                Event::Sent | Event::Noted | Event::Heard | Event::Nudged => {}
                Event::Accessed(operation) => self.exchange().accessed(operation),
                Event::Status(status) => self.hear(status, wire.sides().ok_or(Fault::Corrupt)?)?,
                Event::Landed => self.exchange().landed(),
                Event::Items => {
                    let exchange = self.exchange();
                    exchange.take_commands(wire.device());
                    wire.take_items(exchange)?;
                    self.settle_offers();
                }
            }
        }
        Ok(Step::Worked)
    }

    fn exchange(&mut self) -> &mut Exchange {
        self.exchange.get_or_insert_with(|| Box::new(Exchange::new(self.terms.desk.clone())))
    }

    fn settle_offers(&mut self) {
        let settled = std::mem::take(&mut self.exchange().settled);
        if !settled.is_empty() {
            for position in settled {
                ringwire_sync::lock(&self.terms.receipts.offered).remove(&position);
            }
            self.outbound.notify(Side::Producer);
        }
    }

    /// Moves transfers, reads and writes along, and returns whether there was work.
    fn trade(&mut self, wire: &mut dyn Wire, now: Instant) -> Result<bool, Fault> {
        let had_commands = self.terms.desk.has_commands();
        let read = self.outbound.consumer_has_ended().then(|| match self.streams {
            Some(_) => self.terms.receipts.read.load(Ordering::Relaxed),
            None => self.outbound.taken(),
        });
        let may_speak = !self.is_done();
        let exchange = self.exchange();
        exchange.take_commands(wire.device());
        read.into_iter().for_each(|read| exchange.withdraw_offers_after(read));
        let mut frames = 0;
        while frames < ITEM_FRAMES_MAX
            && may_speak
            && exchange.has_items()
            && wire.send_items(exchange)?
        {
            frames += 1;
        }
        exchange.run(wire.device(), now)?;
        (self.view.offering, self.view.busy) = (exchange.is_offering(), exchange.is_busy());
        self.terms.desk.figures.control_messages.add(frames);
        Ok(had_commands || frames > 0)
    }

    fn hear(&mut self, status: Status, sides: &mut Sides) -> Result<(), Fault> {
        let streams = self.streams.as_mut().ok_or(Fault::Corrupt)?;
        streams.hear(status)?;
        self.outbound.raise(Gauge::Acknowledged, status.acknowledged);
        self.inbound.raise(Gauge::Quorum, status.quorum);
        let receipts = &self.terms.receipts;
        receipts.release.reached.store(status.released, Ordering::Release);
        if let Some(read) = status.receiver_gone {
            // What arrived after the receiver had gone was delivered to no one.
            ringwire_sync::fetch_max(&receipts.delivery.reached, read, Ordering::Release);
            receipts.read.store(read, Ordering::Release);
            sides.outbound.close();
        } else {
            receipts.delivery.reached.store(status.arrived, Ordering::Release);
            receipts.end_delivered.store(status.end_seen && !streams.is_cut(), Ordering::Release);
            self.outbound.notify(Side::Producer);
        }
        // The peer is done only once both streams are over, so no sender or receiver sees this.
        if status.done { Err(Fault::PeerLost) } else { Ok(()) }
    }

    /// Updates the view, and ends the inbound stream if all of it is there.
    fn look(&mut self, Sides { outbound, inbound, .. }: &mut Sides) {
        outbound.refresh();
        let gone = || inbound.ring().check_open().is_err().then(|| inbound.ring().taken());
        self.view = View {
            committed: outbound.arrived(),
            ending: outbound.ending(),
            want_delivered: self.terms.receipts.delivery.wanted.load(Ordering::Acquire),
            want_released: self.terms.receipts.release.wanted.load(Ordering::Acquire),
            arrived: inbound.committed(),
            receiver_gone: self.view.receiver_gone.or_else(gone),
            released: inbound.refresh(),
            // After the endings, which so come with the last word.
            acknowledged: inbound.ring().gauge(Gauge::Acknowledged),
            quorum: outbound.ring().gauge(Gauge::Quorum),
            ..self.view
        };
        self.view.credit = Extent::from_zero(inbound.ring().capacity()).credit(self.view.released);
        if let Some(ending) = self.streams.as_ref().and_then(|it| it.inbound_ending(&self.view)) {
            inbound.finish(ending);
        }
    }

    /// Progress on a shared ring is as good a sign of life as a heartbeat.
    fn look_at_shared_rings(&mut self) {
        let progress = self.outbound.taken().wrapping_add(self.inbound.committed());
        if std::mem::replace(&mut self.peer_progress, progress) != progress {
            self.pulse.heard();
        }
    }

    fn is_done(&self) -> bool {
        self.streams.as_ref().is_some_and(Streams::is_done)
    }

    /// Runs the clocks of the channel's end, and fails when it is time to hang up.
    fn wind_down(&mut self, stopping: bool, now: Instant) -> Result<(), Fault> {
        if let Some(streams) = self.streams.as_mut().filter(|_| stopping) {
            streams.interrupt(&self.view);
            self.view.receiver_gone.get_or_insert(self.inbound.taken());
        }
        let abandoned = self.released || self.terms.receipts.sender_dropped.load(Ordering::Acquire);
        let unsettled = self.streams.as_ref().is_some_and(|streams| !streams.outbound_is_over())
            || self.view.offering
            || (self.released && self.view.busy);
        match self.ending {
            Ending::NotBegun if abandoned && unsettled => {
                self.ending =
                    Ending::Lingering(ringwire_sync::now().checked_add(self.terms.config.linger));
            }
            Ending::Lingering(_) if !unsettled => self.ending = Ending::NotBegun,
            Ending::Lingering(Some(deadline)) if now >= deadline => {
                self.streams.iter_mut().for_each(|streams| streams.give_up(&self.view));
                self.exchange.iter_mut().for_each(|exchange| exchange.withdraw_offers_after(0));
                (self.view.offering, self.ending) = (false, Ending::GaveUp);
            }
            Ending::Leaving(deadline) if now >= deadline => return Err(Fault::WorkerStopped),
            _ => {}
        }
        let gave_up = self.released && self.ending == Ending::GaveUp;
        if self.streams.is_none() {
            return if gave_up || (self.released && !unsettled) {
                Err(Fault::WorkerStopped)
            } else {
                Ok(())
            };
        }
        // A status that is stuck behind a frozen peer must not hold up an exit.
        if (self.is_done() || gave_up || (stopping && !unsettled))
            && !matches!(self.ending, Ending::Leaving(_))
        {
            self.ending = Ending::Leaving(ringwire_sync::now() + GOODBYE);
        }
        Ok(())
    }

    pub(super) fn arm(&self) -> Option<Ring> {
        if self.streams.as_ref()?.awaits_release(&self.view) || self.terms.acknowledges {
            self.inbound.arm(Side::Producer);
        }
        self.outbound.arm(Side::Consumer);
        Some(self.outbound.clone())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let end = match self.ending {
            Ending::Lingering(end) => end,
            Ending::Leaving(end) => Some(end),
            _ => None,
        };
        let revocation = self.exchange.as_ref().and_then(|exchange| exchange.deadline());
        self.pulse.deadline().into_iter().chain(end).chain(revocation).min()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if ringwire_sync::model_has_failed() {
            return;
        }
        let (fault, peer) = (self.fault, &self.terms.peer);
        if self.outbound.is_over() && self.inbound.is_over() {
            tracing::debug!(%peer, "channel closed");
        } else {
            tracing::warn!(%peer, ?fault, "channel failed: {fault}");
        }
        self.terms.desk.figures.set_stalled(false);
        self.exchange().fail(fault);
        // Carried rings are failed by their `Sides`.
        if self.streams.is_none() {
            self.outbound.fail(fault);
            self.inbound.fail(fault);
        }
    }
}
