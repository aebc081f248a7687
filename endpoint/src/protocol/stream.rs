//! A stream each way: what may be sent, what the peer must be told, and when both are over.

use std::ops::Range;

use ringwire_ring::Fault;

use super::{Status, frame_max};

/// A ring's size, and the position at which its stream starts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub(crate) size: usize,
    pub(crate) start: u64,
}

impl Extent {
    pub(crate) const fn from_zero(size: usize) -> Self {
        Self { size, start: 0 }
    }

    /// How far a peer may send into this ring.
    pub(crate) fn credit(self, released: u64) -> u64 {
        released + (self.size - frame_max(self.size)) as u64
    }
}

/// This side's rings and users, at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct View {
    pub(crate) committed: u64,
    /// How the outbound stream ends at `committed`, once it does.
    pub(crate) ending: Option<Result<(), Fault>>,
    /// Positions that the sender waits for.
    pub(crate) want_delivered: u64,
    pub(crate) want_released: u64,
    pub(crate) quorum: u64,

    pub(crate) arrived: u64,
    /// The inbound `protect_start`.
    pub(crate) released: u64,
    pub(crate) credit: u64,
    pub(crate) refusals: u64,
    pub(crate) acknowledged: u64,
    /// How far the receiver had read when it was dropped.
    pub(crate) receiver_gone: Option<u64>,

    /// Whether transfers are still to be fetched by the peer.
    pub(crate) offering: bool,
    /// Whether any transfer, read or write is unfinished.
    pub(crate) busy: bool,
}

#[derive(Debug)]
pub(crate) struct Streams {
    /// Credit goes back unasked in steps of this size.
    credit_step: u64,
    frame_max: u64,
    sent: u64,
    /// The furthest that `sent` has been.
    furthest: u64,
    /// Set when this side ends the outbound stream in its sender's stead.
    cut: Option<(u64, Fault)>,
    told: Status,
    heard: Status,
}

impl Streams {
    /// Between two rings, which start with all the credit that they can give.
    pub(crate) fn new(outbound: Extent, inbound: Extent) -> Self {
        let mut streams = Self::on_request(
            outbound.start,
            inbound.start,
            frame_max(outbound.size),
            inbound.size / 8,
        );
        (streams.heard.credit, streams.told.credit) =
            (outbound.credit(outbound.start), inbound.credit(inbound.start));
        streams
    }

    /// With no credit to begin with.
    pub(crate) fn on_request(
        outbound_start: u64,
        inbound_start: u64,
        frame_max: usize,
        credit_step: usize,
    ) -> Self {
        let at =
            |start| Status { arrived: start, released: start, credit: start, ..Status::default() };
        Self {
            credit_step: credit_step as u64,
            frame_max: frame_max as u64,
            sent: outbound_start,
            furthest: outbound_start,
            cut: None,
            told: at(inbound_start),
            heard: at(outbound_start),
        }
    }

    /// The peer's latest status.
    pub(crate) fn heard(&self) -> &Status {
        &self.heard
    }

    /// No byte from here on has left this side.
    pub(crate) fn furthest(&self) -> u64 {
        self.furthest
    }

    /// Sends again whatever has not arrived. The wire must keep bytes until they have.
    pub(crate) fn rewind(&mut self) {
        self.sent = self.heard.arrived;
    }

    /// Whether `status` says nothing new, as a heartbeat on an idle channel does.
    pub(crate) fn has_heard(&self, status: &Status) -> bool {
        self.heard == *status
    }

    pub(crate) fn hear(&mut self, status: Status) -> Result<(), Fault> {
        let Status { arrived, released, .. } = self.heard;
        let possible = (arrived..=self.furthest).contains(&status.arrived)
            && (released..=status.arrived).contains(&status.released)
            && status.acknowledged <= status.arrived
            && status.receiver_gone.is_none_or(|read| read <= status.arrived)
            && (!status.end_seen || self.told.end.is_some());
        possible
            .then(|| (self.heard, self.sent) = (status, self.sent.max(status.arrived)))
            .ok_or(Fault::Corrupt)
    }

    /// The range to send next. Call `frame_sent` if the wire takes it.
    pub(crate) fn next_frame(&self, view: &View) -> Option<Range<u64>> {
        let end = self.sendable(view).min(self.heard.credit).min(self.sent + self.frame_max);
        (end > self.sent && self.heard.receiver_gone.is_none() && !self.told.done)
            .then_some(self.sent..end)
    }

    pub(crate) fn frame_sent(&mut self, frame: Range<u64>) {
        (self.sent, self.furthest) = (frame.end, self.furthest.max(frame.end));
    }

    /// Ends a stream that its sender left open, after what has been committed.
    pub(crate) fn interrupt(&mut self, view: &View) {
        if self.end(view).is_none() {
            self.cut = Some((view.committed, Fault::WorkerStopped));
        }
    }

    /// Gives up on whatever has not been sent.
    pub(crate) fn give_up(&mut self, view: &View) {
        if self.sent < self.sendable(view) {
            self.cut = Some((self.sent, Fault::LingerExpired));
        }
    }

    /// How the inbound stream ended, once all of it has arrived.
    pub(crate) fn inbound_ending(&self, view: &View) -> Option<Result<(), Fault>> {
        let (end, ending) = self.heard.end.filter(|&(end, _)| end <= view.arrived)?;
        Some(if end == view.arrived { ending } else { Err(Fault::Corrupt) })
    }

    /// Whether the peer needs to hear no more of the outbound stream.
    pub(crate) fn outbound_is_over(&self) -> bool {
        self.heard.end_seen || self.heard.receiver_gone.is_some()
    }

    /// Whether the stream was ended short of what its sender may have committed.
    pub(crate) fn is_cut(&self) -> bool {
        self.cut.is_some()
    }

    /// Whether committed bytes wait for credit.
    pub(crate) fn is_blocked(&self, view: &View) -> bool {
        self.sent >= self.heard.credit && self.sent < self.sendable(view)
    }

    pub(crate) fn is_done(&self) -> bool {
        self.told.done
    }

    /// Whether a release by the receiver could make a status due.
    pub(crate) fn awaits_release(&self, view: &View) -> bool {
        self.heard.want_released > self.told.released
            || view.arrived.saturating_sub(self.told.released) >= self.credit_step
    }

    /// The status to send, if one is due or `heartbeat`. Call `status_sent` if the wire takes it.
    pub(crate) fn next_status(&self, view: &View, heartbeat: bool) -> Option<Status> {
        let (told, heard) = (&self.told, &self.heard);
        let blocked = self.is_blocked(view);
        let end_seen = self.inbound_ending(view).is_some();
        let inbound_is_over = end_seen || view.receiver_gone.is_some();
        let end = self.end(view);
        let status = Status {
            arrived: view.arrived,
            released: view.released,
            credit: view.credit,
            refusals: view.refusals,
            acknowledged: view.acknowledged,
            quorum: view.quorum,
            end_seen,
            receiver_gone: view.receiver_gone,
            want_arrived: view.want_delivered,
            // A blocked sender wants any release, even if its user waits for a later one.
            want_released: if blocked { heard.released + 1 } else { view.want_released },
            end,
            busy: view.busy,
            done: self.outbound_is_over() && inbound_is_over && !view.busy && !heard.busy,
        };
        let asks = |want, asked, known| want != asked && want > known;
        let answers = |want, told, now| told < want && want <= now;
        let due = heartbeat
            || (status.end, status.end_seen, status.receiver_gone, status.done)
                != (told.end, told.end_seen, told.receiver_gone, told.done)
            || (status.acknowledged, status.quorum) != (told.acknowledged, told.quorum)
            // While the stream is open, being busy is no news.
            || (status.busy != told.busy && (told.busy || end.is_some()))
            || status.credit.abs_diff(told.credit) >= self.credit_step
 || status.refusals != told.refusals
            || asks(status.want_arrived, told.want_arrived, heard.arrived)
            || asks(status.want_released, told.want_released, heard.released)
            || answers(heard.want_arrived, told.arrived, status.arrived)
            || answers(heard.want_released, told.released, status.released);
        (due && !told.done).then_some(status)
    }

    pub(crate) fn status_sent(&mut self, status: Status) {
        self.told = status;
    }

    fn end(&self, view: &View) -> Option<(u64, Result<(), Fault>)> {
        let cut = self.cut.map(|(position, fault)| (position, Err(fault)));
        cut.or(view.ending.map(|ending| (view.committed, ending)))
    }

    fn sendable(&self, view: &View) -> u64 {
        self.cut.map_or(view.committed, |(position, _)| position)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RING: u64 = 64 << 10;

    fn streams() -> Streams {
        Streams::new(Extent::from_zero(RING as usize), Extent::from_zero(RING as usize))
    }

    fn send_all(streams: &mut Streams, view: &View) -> u64 {
        while let Some(frame) = streams.next_frame(view) {
            assert!(frame.end - frame.start <= RING / 4);
            streams.frame_sent(frame);
        }
        streams.sent
    }

    fn tell(from: &mut Streams, view: &View, to: &mut Streams) -> bool {
        let Some(status) = from.next_status(view, false) else { return false };
        from.status_sent(status);
        to.hear(Status::decode(&status.encode()).unwrap()).unwrap();
        true
    }

    #[test]
    fn credit_returns_by_eighths_and_at_once_to_a_blocked_sender() {
        let (mut sender, mut receiver) = (streams(), streams());
        let sending = View { committed: RING, credit: RING * 3 / 4, ..View::default() };
        let arrived = send_all(&mut sender, &sending);
        assert_eq!(arrived, RING * 3 / 4);
        let released = |released| View {
            arrived,
            released,
            credit: released + RING * 3 / 4,
            ..View::default()
        };
        assert!(!tell(&mut receiver, &released(8), &mut sender));
        assert!(tell(&mut sender, &sending, &mut receiver));
        assert!(tell(&mut receiver, &released(8), &mut sender));
        assert_eq!(send_all(&mut sender, &sending), arrived + 8);
        assert!(!tell(&mut receiver, &released(RING / 8), &mut sender));
        assert!(tell(&mut receiver, &released(RING / 8 + 8), &mut sender));
    }

    #[test]
    fn impossible_positions_are_refused() {
        let mut streams = streams();
        send_all(&mut streams, &View { committed: 80, ..View::default() });
        let status = |arrived, released| Status { arrived, released, ..Status::default() };
        streams.hear(status(40, 16)).unwrap();
        let unasked = Status { end_seen: true, ..status(80, 80) };
        for wrong in [status(88, 16), status(32, 16), status(40, 8), status(40, u64::MAX), unasked]
        {
            assert_eq!(streams.hear(wrong), Err(Fault::Corrupt));
        }
        streams.hear(Status { end: Some((8, Ok(()))), ..status(40, 16) }).unwrap();
        let past_the_end = View { arrived: 16, ..View::default() };
        assert_eq!(streams.inbound_ending(&past_the_end), Some(Err(Fault::Corrupt)));
    }
}
