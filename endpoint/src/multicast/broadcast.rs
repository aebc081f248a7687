//! A publisher on its worker.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::{Duration, Instant};

use ringwire_ring::{Consumer, Gauge, Record, Ring, Side};
use ringwire_sync::now;
use zerocopy::IntoBytes;

use super::PublisherId;
use super::packet::{ASK, BEACON, Beacon, FIRST_FRAME, FRAME, Head, JOIN};
use crate::Address;
use crate::carrier::{Post, Retry, Route};
use crate::worker::{Resident, Step, Tray};

/// Beacons show subscribers what they have missed at the end. They follow the last frame at ever
/// longer intervals.
const BEACONS: Range<Duration> = Duration::from_millis(1)..Duration::from_secs(1);
const MILESTONES_MAX: usize = 16 << 10;
/// Beyond this many unanswered requests of each kind, more are dropped, and come again.
const REQUESTS_MAX: usize = 1024;
/// Of new frames, and of repairs.
const SENDS_PER_STEP: usize = 32;
/// Once dropped, it closes after this much quiet, or in ten times as long.
const QUIET: Duration = Duration::from_millis(200);

pub(super) struct Broadcast {
    post: Post,
    group: Route,
    head: Head,
    /// When its clock was 0.
    born: Instant,
    outbound: Consumer,
    sent: u64,
    /// The start and end of the record that `sent` is in or before.
    record: Range<u64>,
    /// Record boundaries, each with a time by which all before it had been sent.
    milestones: VecDeque<(Instant, u64)>,
    retention: Duration,
    repairs: VecDeque<Range<u64>>,
    answers: VecDeque<Beacon>,
    next_beacon: Instant,
    beacon_interval: Duration,
    /// When the oldest bytes that an appender waits for can go.
    next_release: Option<Instant>,
    retry: Retry,
    tray: Tray<Self>,
    last_request: Instant,
    closing: Option<Instant>,
}

impl Broadcast {
    pub(super) fn new(
        mut post: Post,
        group: &Address,
        outbound: Consumer,
        retention: Duration,
        tray: Tray<Self>,
    ) -> Self {
        let Some(SocketAddr::V4(own)) = post.address.socket_addr() else {
            unreachable!("it was bound to one")
        };
        outbound.ring().set_waker(Side::Consumer, tray.step_waker());
        Self {
            group: post.route(group),
            post,
            head: Head::new(own, fastrand::u64(1..)),
            outbound,
            sent: 0,
            record: 0..0,
            born: now(),
            milestones: [(now(), 0)].into(),
            retention,
            repairs: VecDeque::new(),
            answers: VecDeque::new(),
            next_beacon: now(),
            beacon_interval: BEACONS.start,
            next_release: None,
            retry: Retry::default(),
            tray,
            last_request: now(),
            closing: None,
        }
    }

    pub(super) fn id(&self) -> PublisherId {
        PublisherId { address: self.post.address.clone(), incarnation: self.head.incarnation.get() }
    }

    fn frame_max(&self) -> usize {
        self.post.carrier.packet_max() - size_of::<Head>()
    }

    fn send_frame(&mut self, kind: u8, Range { start, end }: Range<u64>, time: Instant) -> bool {
        let (head, taken) = (self.head.with(kind, start), self.outbound.taken());
        let bytes = &self.outbound.available()[(start - taken) as usize..(end - taken) as usize];
        self.retry.attempt(time, || self.post.carrier.send(&self.group, [head.as_bytes(), bytes]))
    }

    /// Frames end with records where they can, so that one lost packet costs no others.
    fn send_new(&mut self, time: Instant) -> bool {
        let (frame_max, kind) =
            (self.frame_max(), if self.sent == self.record.start { FIRST_FRAME } else { FRAME });
        if kind == FIRST_FRAME {
            let (bytes, mut len) =
                (&self.outbound.available()[(self.sent - self.outbound.taken()) as usize..], 0);
            while let Some(record) = Record::first(&bytes[len..])
                .ok()
                .filter(|it| len == 0 || len + it.span() <= frame_max)
            {
                len += record.span();
            }
            self.record.end = self.sent + len as u64;
        }
        let end = self.record.end.min(self.sent + frame_max as u64);
        if end == self.sent || !self.send_frame(kind, self.sent..end, time) {
            return false;
        }
        self.sent = end;
        if end == self.record.end {
            self.record.start = end;
        }
        true
    }

    fn send_repair(&mut self, time: Instant) -> bool {
        let Some(Range { start, end }) = self.repairs.pop_front() else { return false };
        let (start, end) = (start.max(self.outbound.taken()), end.min(self.sent));
        let stop = end.min(start.saturating_add(self.frame_max() as u64));
        let is_done = start >= end || self.send_frame(FRAME, start..stop, time);
        if !is_done || stop < end {
            self.repairs.push_front(if is_done { stop } else { start }..end);
        }
        is_done
    }

    fn send_beacon(&mut self, beacon: Beacon, time: Instant) -> bool {
        let (head, beacon) = (
            self.head.with(BEACON, self.record.start),
            Beacon { oldest: self.outbound.taken().into(), ..beacon },
        );
        self.retry.attempt(time, || {
            self.post.carrier.send(&self.group, [head.as_bytes(), beacon.as_bytes()])
        })
    }

    fn pass_milestone(&mut self, is_due: bool) {
        let &(time, position) = self.milestones.back().expect("there is always one");
        let (now, step) = (now(), self.outbound.ring().capacity() as u64 / 64);
        if self.record.start > position
            && (is_due || now - time >= BEACONS.start || self.record.start - position >= step)
        {
            self.milestones.drain(..usize::from(self.milestones.len() == MILESTONES_MAX));
            self.milestones.push_back((now, self.record.start));
        }
    }

    /// Keeps an eighth of the ring free, as far as retention allows, and the rest for repairs.
    fn release(&mut self, time: Instant) {
        let (ring, taken) = (self.outbound.ring(), self.outbound.taken());
        let wanted = self
            .outbound
            .arrived()
            .saturating_sub(ring.capacity() as u64 / 8 * 7)
            .max(ring.gauge(Gauge::Needed));
        self.next_release = None;
        let next = self.milestones.partition_point(|&(_, position)| position <= taken);
        for &(sent_by, position) in self.milestones.range(next..) {
            if self.outbound.taken() >= wanted {
                break;
            } else if time.saturating_duration_since(sent_by) < self.retention {
                self.next_release = sent_by.checked_add(self.retention);
                break;
            }
            self.outbound.release((position - self.outbound.taken()) as usize);
        }
    }

    /// Returns whether anything happened.
    fn hear_requests(&mut self, time: Instant) -> bool {
        let Self {
            post,
            head: own,
            born,
            repairs,
            answers,
            milestones,
            outbound,
            last_request,
            ..
        } = self;
        post.poll(time, &mut |packet| {
            let Some((head, body)) =
                Head::decode(packet).filter(|(head, _)| head.incarnation == own.incarnation)
            else {
                return;
            };
            let mut numbers = body.as_chunks().0.iter().copied().map(u64::from_le_bytes);
            *last_request = time;
            if head.kind == JOIN && answers.len() < REQUESTS_MAX {
                let then = born.checked_add(Duration::from_micros(head.clock.get()));
                let later = milestones.partition_point(|&(time, _)| Some(time) <= then);
                let start = milestones[later.saturating_sub(1)].1;
                answers.push_back(Beacon {
                    joiner: head.position,
                    start: start.into(),
                    ..Beacon::default()
                });
            }
            while let (ASK, Some(start), Some(end), true) =
                (head.kind, numbers.next(), numbers.next(), repairs.len() < REQUESTS_MAX)
            {
                answers
                    .extend((start < outbound.taken() && answers.is_empty()).then(Beacon::default));
                // Repairs go to the whole group, so one serves all who have missed the same.
                repairs.extend(Some(start..end).filter(|it| !repairs.contains(it)));
            }
        })
    }
}

impl Resident for Broadcast {
    fn step(&mut self, time: Instant) -> Step {
        if let Some(order) = self.tray.take_alert().then(|| self.tray.next_order()).flatten() {
            order(self);
        }
        self.outbound.refresh();
        self.head.clock.set(time.saturating_duration_since(self.born).as_micros() as u64);
        let mut sends = 0;
        while self.answers.front().copied().is_some_and(|beacon| self.send_beacon(beacon, time)) {
            self.answers.pop_front();
        }
        sends += (0..SENDS_PER_STEP).take_while(|_| self.send_repair(time)).count();
        if let new @ 1.. = (0..SENDS_PER_STEP).take_while(|_| self.send_new(time)).count() {
            self.outbound.ring().raise(Gauge::Acknowledged, self.sent);
            self.pass_milestone(false);
            (sends, self.beacon_interval, self.next_beacon) =
                (sends + new, BEACONS.start, now() + BEACONS.start);
        } else if time >= self.next_beacon {
            self.pass_milestone(true);
            self.send_beacon(Beacon::default(), time);
            // Before it closes, subscribers get every chance to hear of the end.
            self.beacon_interval = (2 * self.beacon_interval).min(if self.closing.is_some() {
                QUIET / 10
            } else {
                BEACONS.end
            });
            self.next_beacon = now() + self.beacon_interval;
        }
        let is_unsent = self.sent < self.outbound.arrived()
            || !self.repairs.is_empty()
            || !self.answers.is_empty();
        self.retry.due.take_if(|_| !is_unsent);
        self.release(time);
        let has_heard = self.hear_requests(time);
        match self.closing {
            Some(since)
                if time >= since + 10 * QUIET
                    || (!is_unsent && time >= since.max(self.last_request) + QUIET) =>
            {
                Step::Closed
            }
            _ if sends > 0 || (has_heard && time == self.last_request) => Step::Worked,
            _ if has_heard => Step::Tended,
            _ => Step::Idle,
        }
    }

    fn arm(&mut self) -> Option<Ring> {
        self.post.prepare_to_sleep(self.tray.step_waker());
        self.outbound.ring().arm(Side::Consumer);
        Some(self.outbound.ring().clone())
    }

    fn deadline(&self) -> Option<Instant> {
        [Some(self.next_beacon), self.next_release, self.retry.due, self.post.deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn stop(&mut self) -> bool {
        let is_news = self.closing.is_none();
        if is_news {
            self.outbound.close();
            (self.closing, self.next_beacon) = (Some(now()), now());
        }
        is_news
    }

    fn is_polled(&self) -> bool {
        true
    }
}
