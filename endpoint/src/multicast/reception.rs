//! A subscriber on its worker.

#[cfg(any(test, fuzzing))]
pub(crate) mod checks;

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use ringwire_ring::{Fault, Ring};
use ringwire_sync::now;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::PublisherId;
use super::packet::{ASK, BEACON, Beacon, FIRST_FRAME, FRAME, Head, JOIN};
use crate::Address;
use crate::carrier::Post;
use crate::hopper::{Hopper, Piece};
use crate::protocol::Sorter;
use crate::worker::reply::Responder;
use crate::worker::{Resident, Step, Tray};

/// Beyond this many publishers, a new one takes the place of the one that has been silent longest,
/// if that is for `SILENCE`.
const PUBLISHERS_MAX: usize = 256;
const SILENCE: Duration = Duration::from_secs(10);
/// How long it waits for an answer before it asks again: at first, and at most.
const ASKING: std::ops::Range<Duration> = Duration::from_millis(2)..Duration::from_millis(50);
/// The most that one request asks for.
const ASK_BYTES: u64 = 256 << 10;
const ASK_RANGES: usize = 64;
const BOUNDARIES_MAX: usize = 4096;

/// The messages that follow are this publisher's, after a gap of this many bytes.
#[derive(Debug)]
pub(super) struct Label {
    pub(super) publisher: PublisherId,
    pub(super) gap: u64,
}

struct Stream {
    id: PublisherId,
    /// Its clock says when this subscriber joined, erring early.
    head: Head,
    /// Until it is known where the stream was when this subscriber joined, the first position heard.
    first_heard: Option<u64>,
    sorter: Sorter,
    piece: Piece,
    /// How far the publisher is known to have sent, and the first record that it still has.
    end: u64,
    oldest: u64,
    /// Records that are known to start after what has arrived.
    boundaries: BTreeSet<u64>,
    heard_at: Instant,
    /// While bytes are missing.
    repair: Option<Repair>,
}

struct Repair {
    /// When bytes last arrived in order, and how far.
    progress: (Instant, u64),
    /// It asks again at this time, or once this position has arrived.
    next: (Instant, u64),
    delay: Duration,
}

pub(super) struct Reception {
    post: Post,
    listening: Listening,
    patience: Duration,
    tray: Tray<Self>,
    is_stopped: bool,
    /// Declared last, so that it is dropped after the endpoint has closed.
    leaving: Option<Responder<()>>,
}

struct Listening {
    streams: HashMap<u64, Stream>,
    hopper: Hopper<Label>,
    group: Address,
    /// Names this subscriber in its questions.
    number: u64,
    joined: Instant,
    /// Whether any stream may need to ask or to skip.
    is_repairing: bool,
}

/// Pours bytes that are in order, and returns whether they were taken.
#[inline]
fn pour(hopper: &mut Hopper<Label>, piece: &mut Piece, id: &PublisherId, bytes: &[u8]) -> bool {
    hopper.has_room(piece.len() + bytes.len() as u64)
        && hopper
            .pour(id.incarnation, piece, bytes, |_| Label { publisher: id.clone(), gap: 0 })
            .is_ok()
}

impl Stream {
    fn is_missing(&self) -> bool {
        self.first_heard.is_some() || self.sorter.arrived < self.end
    }

    /// Goes on from the record at `position`.
    fn resume_at(&mut self, position: u64, hopper: &mut Hopper<Label>) {
        (self.sorter.arrived, self.piece, self.first_heard, self.repair) =
            (position, Piece::default(), None, None);
        self.sorter.resume(|bytes| pour(hopper, &mut self.piece, &self.id, bytes));
    }

    /// Gives up on everything before the record at `position`. There must be room for a label.
    fn skip_to(&mut self, position: u64, hopper: &mut Hopper<Label>) {
        let gap = position.saturating_sub(
            self.first_heard.unwrap_or(self.sorter.arrived.saturating_sub(self.piece.len())),
        );
        if gap > 0 {
            hopper.label(Label { publisher: self.id.clone(), gap });
        }
        self.resume_at(position, hopper);
    }

    /// Skips what cannot be had, and returns a request for the rest if one is due.
    fn tend(
        &mut self,
        hopper: &mut Hopper<Label>,
        number: u64,
        patience: Duration,
        time: Instant,
    ) -> Option<(Head, Vec<U64>)> {
        let arrived = self.sorter.arrived;
        let fresh = || Repair { progress: (now(), arrived), next: (time, 0), delay: ASKING.start };
        let repair = self.repair.get_or_insert_with(fresh);
        // While the inbox is full, it is not the publisher that is slow.
        let has_room = hopper.has_room(self.piece.len() + ASK_BYTES / 2);
        if arrived > repair.progress.1 || !has_room {
            (repair.progress, repair.delay) = ((now(), arrived), ASKING.start);
        }
        if !has_room {
            repair.next = (time + ASKING.start, u64::MAX);
            return None;
        }
        self.boundaries =
            self.boundaries.split_off(&(arrived + u64::from(self.first_heard.is_none())));
        let is_hopeless = now() - repair.progress.0 >= patience;
        if self.first_heard.is_none() && arrived < self.oldest {
            // What has been kept is still worth having.
            let kept = self.boundaries.first().copied().filter(|&it| it < self.oldest);
            self.skip_to(kept.unwrap_or(self.oldest), hopper);
        } else if let Some(&next) = self.boundaries.first().filter(|_| is_hopeless) {
            self.skip_to(next, hopper);
            self.repair = Some(Repair {
                progress: (time.checked_sub(patience).unwrap_or(time), self.sorter.arrived),
                ..fresh()
            });
        } else if time >= repair.next.0 || arrived >= repair.next.1 {
            let holes = self
                .sorter
                .missing(self.end.min(arrived.saturating_add(4 * ASK_BYTES)))
                .take(ASK_RANGES);
            let mut left = ASK_BYTES;
            let clip = |hole: std::ops::Range<u64>| {
                let len = (hole.end - hole.start).min(left);
                left -= len;
                (len > 0).then_some([hole.start, hole.start + len].map(U64::new))
            };
            let request = match self.first_heard {
                Some(_) => (self.head.with(JOIN, number), Vec::new()),
                None => (self.head.with(ASK, 0), holes.map_while(clip).flatten().collect()),
            };
            let until = request.1.last().map_or(u64::MAX, |it| it.get());
            repair.next = (now() + if is_hopeless { SILENCE } else { repair.delay }, until);
            repair.delay = (2 * repair.delay).min(ASKING.end);
            return Some(request).filter(|_| !patience.is_zero());
        }
        None
    }
}

impl Listening {
    #[inline]
    fn take(&mut self, packet: &[u8], time: Instant) -> Option<()> {
        let (head, body) = Head::decode(packet)
            .filter(|(head, _)| head.position <= Ring::START_MAX && head.kind <= BEACON)?;
        let (incarnation, position) = (head.incarnation.get(), head.position.get());
        if !self.streams.contains_key(&incarnation) {
            self.meet(head, time)?;
        }
        let (stream, hopper) = (self.streams.get_mut(&incarnation)?, &mut self.hopper);
        stream.heard_at = time;
        match head.kind {
            FRAME | FIRST_FRAME if stream.first_heard.is_some() => {
                _ = stream.sorter.keep(position, body, u64::MAX)
            }
            FRAME | FIRST_FRAME => {
                _ = stream.sorter.place(position, body, u64::MAX, |bytes| {
                    pour(hopper, &mut stream.piece, &stream.id, bytes)
                })
            }
            _ => {
                let Beacon { oldest, joiner, start } = Beacon::read_from_bytes(body)
                    .ok()
                    .filter(|it| it.oldest.max(it.start) <= position)?;
                stream.oldest = stream.oldest.max(oldest.get());
                if joiner == self.number && stream.first_heard.is_some() {
                    // The publisher's memory may not go back as far as what has been heard.
                    let heard = stream.boundaries.first().copied().unwrap_or(u64::MAX);
                    stream.resume_at(start.get().min(heard), hopper);
                }
            }
        }
        stream.end =
            stream.end.max(position + if head.kind == BEACON { 0 } else { body.len() as u64 });
        if head.kind != FRAME && (position > stream.sorter.arrived || stream.first_heard.is_some())
        {
            // The furthest is always kept, since a gap may have to end there.
            if stream.boundaries.len() < BOUNDARIES_MAX {
                stream.boundaries.insert(position);
            } else if let Some(last) = stream.boundaries.pop_last() {
                stream.boundaries.insert(position.max(last));
            }
        }
        self.is_repairing |= stream.is_missing();
        Some(())
    }

    fn meet(&mut self, head: &Head, time: Instant) -> Option<()> {
        if self.streams.len() >= PUBLISHERS_MAX {
            let (&silent, _) = self
                .streams
                .iter()
                .min_by_key(|(_, it)| it.heard_at)
                .filter(|(_, it)| it.heard_at + SILENCE <= time)?;
            self.streams.remove(&silent);
            // Should that one speak again, it must not start from messages that were received.
            self.joined = self.joined.max(time - SILENCE / 2);
        }
        let id = PublisherId {
            address: self.group.at(head.publisher().into()),
            incarnation: head.incarnation.get(),
        };
        let since_joining = (now() - self.joined).as_micros() as u64;
        let mut head = *head;
        head.clock.set(head.clock.get().saturating_sub(since_joining));
        let (piece, end, oldest, boundaries, repair) = Default::default();
        let (first_heard, sorter) = (Some(head.position.get()), Sorter::new(0));
        self.streams.insert(
            id.incarnation,
            Stream {
                id,
                head,
                first_heard,
                sorter,
                piece,
                end,
                oldest,
                boundaries,
                heard_at: time,
                repair,
            },
        );
        Some(())
    }
}

impl Reception {
    pub(super) fn new(
        post: Post,
        hopper: Hopper<Label>,
        patience: Duration,
        tray: Tray<Self>,
    ) -> Self {
        let (streams, group, number) = (HashMap::new(), post.address.clone(), fastrand::u64(1..));
        let listening =
            Listening { streams, hopper, group, number, joined: now(), is_repairing: false };
        Self { post, listening, patience, tray, is_stopped: false, leaving: None }
    }

    pub(super) fn leave(&mut self, responder: Responder<()>) {
        (self.is_stopped, self.leaving) = (true, Some(responder));
    }

    /// Returns whether any stream has moved.
    fn repair(&mut self, time: Instant) -> bool {
        let Listening { streams, hopper, number, is_repairing, .. } = &mut self.listening;
        let mut has_moved = false;
        *is_repairing = false;
        for stream in streams.values_mut() {
            let before = (stream.sorter.arrived, stream.first_heard);
            if let Some((head, numbers)) = stream
                .is_missing()
                .then(|| stream.tend(hopper, *number, self.patience, time))
                .flatten()
            {
                // One that is not sent is as one that is lost.
                let route = self.post.route(&stream.id.address);
                self.post.carrier.send(&route, [head.as_bytes(), numbers.as_bytes()]);
            }
            let is_missing = stream.is_missing();
            stream.repair.take_if(|_| !is_missing);
            *is_repairing |= is_missing;
            has_moved |= before != (stream.sorter.arrived, stream.first_heard);
        }
        if self.post.route_count() > 2 * PUBLISHERS_MAX {
            self.post.sweep();
        }
        has_moved
    }
}

impl Resident for Reception {
    fn step(&mut self, time: Instant) -> Step {
        if self.tray.take_alert() {
            while let Some(order) = self.tray.next_order() {
                order(self);
            }
        }
        if self.is_stopped {
            self.listening.hopper.producer.finish(Err(Fault::WorkerStopped));
            return Step::Closed;
        }
        let worked = self.post.poll(time, &mut |packet| _ = self.listening.take(packet, time));
        if worked | (self.listening.is_repairing && self.repair(time)) {
            Step::Worked
        } else {
            Step::Idle
        }
    }

    fn arm(&mut self) -> Option<Ring> {
        self.post.prepare_to_sleep(self.tray.step_waker());
        None
    }

    fn deadline(&self) -> Option<Instant> {
        let streams = self.listening.streams.values().take_while(|_| self.listening.is_repairing);
        streams
            .filter_map(|stream| Some(stream.repair.as_ref()?.next.0))
            .chain(self.post.deadline())
            .min()
    }

    fn stop(&mut self) -> bool {
        !std::mem::replace(&mut self.is_stopped, true)
    }

    fn is_polled(&self) -> bool {
        true
    }
}
