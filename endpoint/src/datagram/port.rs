//! A datagram endpoint on its worker.

#[cfg(any(test, fuzzing))]
pub(crate) mod checks;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringwire_ring::{Fault, Reader, Ring, Side};
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::DatagramStats;
use crate::Address;
use crate::carrier::{Post, Retry, Route, Sent};
use crate::hopper::Hopper;
use crate::protocol::Magic;
use crate::stats::Figure;
use crate::worker::{Resident, Step, Tray};

static MAGIC: Magic<4> = Magic::new(*b"RWd\x01", 3);
/// Beyond this many senders or destinations, it forgets them all and starts again.
const PEERS_MAX: usize = 4096;
/// A datagram is dropped after this many refusals.
const REFUSALS_MAX: u32 = 8;
const SENDS_PER_STEP: usize = 64;
/// How long it goes on sending once it has been dropped.
const LINGER: Duration = Duration::from_secs(1);
/// The longest IPv6 address with its port.
const SOCKET_TEXT_MAX: usize = 47;

/// It is followed by the sender's site, and then the datagram.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Head {
    magic: [u8; 4],
    len: U16,
    site_len: U16,
    /// Names the sequence from one endpoint to another.
    sequence: U64,
    serial: U64,
}

#[derive(Debug, Default)]
pub(super) struct Figures {
    sent: Figure,
    unsent: Figure,
    received: Figure,
    lost: Figure,
    overflowed: Figure,
    malformed: Figure,
}

impl Figures {
    pub(super) fn snapshot(&self) -> DatagramStats {
        let Self { sent, unsent, received, lost, overflowed, malformed } = self;
        let [sent, unsent, received, lost, overflowed, malformed] =
            [sent, unsent, received, lost, overflowed, malformed].map(Figure::get);
        DatagramStats { sent, unsent, received, lost, overflowed, malformed }
    }
}

struct Destination {
    route: Route,
    sequence: u64,
    serial: u64,
}

struct Senders {
    /// By sequence: the address, and the next serial number.
    known: HashMap<u64, (Address, u64)>,
    has_forgotten: bool,
    hopper: Hopper<Address>,
    own: Address,
}

pub(super) struct Port {
    pub(super) post: Post,
    outbound: Reader,
    destinations: HashMap<Vec<u8>, Destination>,
    senders: Senders,
    retry: Retry,
    refusals: u32,
    pub(super) figures: Arc<Figures>,
    tray: Tray<Self>,
    closing: Option<Instant>,
}

impl Port {
    pub(super) fn new(
        post: Post,
        outbound: Reader,
        hopper: Hopper<Address>,
        tray: Tray<Self>,
    ) -> Self {
        outbound.ring().set_waker(Side::Consumer, tray.step_waker());
        let senders = Senders {
            known: HashMap::new(),
            has_forgotten: false,
            hopper,
            own: post.address.clone(),
        };
        let (destinations, retry, refusals, figures, closing) = Default::default();
        Self { post, outbound, destinations, senders, retry, refusals, figures, tray, closing }
    }

    pub(super) fn size_max(&self) -> usize {
        self.post
            .carrier
            .packet_max()
            .saturating_sub(size_of::<Head>() + self.post.address.site().len().max(SOCKET_TEXT_MAX))
    }

    /// Returns whether it has done with a datagram, or `None` if there is none.
    fn send_next(&mut self, now: Instant) -> Option<bool> {
        let record = self.outbound.try_recv().ok()?;
        let (site, datagram) = record[1..].split_at(record[0].into());
        if !self.destinations.contains_key(site) {
            if self.destinations.len() >= PEERS_MAX {
                self.destinations.clear();
                self.post.sweep();
            }
            let address = self.post.address.at_site(site).expect("the sender has checked it");
            self.destinations.insert(
                site.into(),
                Destination {
                    route: self.post.route(&address),
                    sequence: fastrand::u64(1..),
                    serial: 0,
                },
            );
        }
        let Destination { route, sequence, serial } = self.destinations.get_mut(site)?;
        let (len, site_len) =
            ((datagram.len() as u16).into(), (route.return_site.len() as u16).into());
        let head = [
            Head {
                magic: MAGIC.bytes,
                len,
                site_len,
                sequence: (*sequence).into(),
                serial: (*serial).into(),
            }
            .as_bytes(),
            &route.return_site,
        ]
        .concat();
        let is_sent = self.retry.attempt(now, || {
            let sent = self.post.carrier.send(route, [&head, datagram]);
            self.refusals += u32::from(sent == Sent::Refused);
            sent
        });
        if !is_sent && self.refusals < REFUSALS_MAX {
            // Unreleased, it is received again.
            std::mem::forget(record);
            return Some(false);
        }
        (if is_sent { &self.figures.sent } else { &self.figures.unsent }).add(1);
        (*serial, self.refusals, self.retry) = (*serial + 1, 0, Retry::default());
        Some(true)
    }
}

impl Senders {
    /// Returns `None` if the packet is malformed.
    fn take(&mut self, packet: &[u8], figures: &Figures) -> Option<()> {
        let (head, rest) = Head::ref_from_prefix(MAGIC.admit(packet)?).ok()?;
        let (site, datagram) = rest
            .split_at_checked(head.site_len.get().into())
            .filter(|(_, it)| it.len() == head.len.get().into())?;
        let (sequence, serial) = (head.sequence.get().max(1), head.serial.get());
        if !self.known.contains_key(&sequence) {
            if self.known.len() >= PEERS_MAX {
                (self.known, self.has_forgotten) = (HashMap::new(), true);
            }
            self.known.insert(
                sequence,
                (self.own.at_site(site)?, if self.has_forgotten { serial } else { 0 }),
            );
        }
        let (address, next) = self.known.get_mut(&sequence)?;
        // One that comes late was not lost after all.
        figures.lost.set(
            serial.checked_sub(*next).map_or(figures.lost.get().saturating_sub(1), |gap| {
                figures.lost.get().saturating_add(gap)
            }),
        );
        *next = serial.saturating_add(1).max(*next);
        let is_kept = self.hopper.put(sequence, datagram, || address.clone());
        (if is_kept { &figures.received } else { &figures.overflowed }).add(1);
        Some(())
    }
}

impl Resident for Port {
    fn step(&mut self, now: Instant) -> Step {
        if let Some(order) = self.tray.take_alert().then(|| self.tray.next_order()).flatten() {
            order(self);
        }
        let mut last = None;
        let sent = (0..SENDS_PER_STEP)
            .take_while(|_| (last = self.send_next(now), last == Some(true)).1)
            .count();
        let (senders, figures) = (&mut self.senders, &self.figures);
        let completed = self.post.poll(now, &mut |packet| {
            figures.malformed.add(senders.take(packet, figures).is_none().into())
        });
        if self.closing.is_some_and(|by| by <= now || (last.is_none() && !self.post.is_sending())) {
            self.senders.hopper.producer.finish(Err(Fault::WorkerStopped));
            return Step::Closed;
        }
        if sent > 0 || completed { Step::Worked } else { Step::Idle }
    }

    fn arm(&mut self) -> Option<Ring> {
        self.post.prepare_to_sleep(self.tray.step_waker());
        self.outbound.ring().arm(Side::Consumer);
        Some(self.outbound.ring().clone())
    }

    fn deadline(&self) -> Option<Instant> {
        [self.retry.due, self.post.deadline(), self.closing].into_iter().flatten().min()
    }

    fn stop(&mut self) -> bool {
        let is_news = self.closing.is_none();
        self.closing.get_or_insert_with(|| ringwire_sync::now() + LINGER);
        is_news
    }

    fn is_polled(&self) -> bool {
        true
    }
}
