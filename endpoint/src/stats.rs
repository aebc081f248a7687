//! Figures about channels and workers. Keeping them costs a plain store for each fabric operation,
//! and nothing for each message.

use std::time::Duration;

use ringwire_ring::Ring;
use ringwire_sync::now;

/// A figure that one thread keeps and any reads. Nothing is ordered by it.
#[derive(Debug, Default)]
pub(crate) struct Figure(std::sync::atomic::AtomicU64);

impl Figure {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(std::sync::atomic::Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, std::sync::atomic::Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }
}

#[derive(Debug)]
pub(crate) struct ChannelFigures {
    opened: std::time::Instant,
    pub(crate) sent: Figure,
    pub(crate) frames: Figure,
    pub(crate) largest_frame: Figure,
    pub(crate) control_messages: Figure,
    pub(crate) completions: Figure,
    pub(crate) bulk_bytes_sent: Figure,
    pub(crate) bulk_bytes_received: Figure,
    pub(crate) registrations: Figure,
    pub(crate) device_accesses: Figure,
    /// Nanoseconds in stalls that are over.
    stalled: Figure,
    /// When the current one began, in nanoseconds after `opened`, or zero.
    stalled_since: Figure,
}

impl ChannelFigures {
    pub(crate) fn new() -> Self {
        let [sent, frames, largest_frame, control_messages, completions, stalled, stalled_since] =
            Default::default();
        let [bulk_bytes_sent, bulk_bytes_received, registrations, device_accesses] =
            Default::default();
        Self {
            opened: now(),
            sent,
            frames,
            largest_frame,
            control_messages,
            completions,
            bulk_bytes_sent,
            bulk_bytes_received,
            registrations,
            device_accesses,
            stalled,
            stalled_since,
        }
    }

    fn age(&self) -> u64 {
        (now() - self.opened).as_nanos() as u64 + 1
    }

    #[inline]
    pub(crate) fn set_stalled(&self, stalled: bool) {
        match (stalled, self.stalled_since.get()) {
            (true, 0) => self.stalled_since.set(self.age()),
            (false, since @ 1..) => {
                self.stalled_since.set(0);
                self.stalled.add(self.age() - since);
            }
            _ => {}
        }
    }

    pub(crate) fn snapshot(&self, outbound: &Ring, inbound: &Ring) -> ChannelStats {
        let is_shared = outbound.is_shared();
        let (since, sent) = (
            self.stalled_since.get(),
            if is_shared { outbound.committed() } else { self.sent.get() },
        );
        let stalled =
            self.stalled.get() + if since == 0 { 0 } else { self.age().saturating_sub(since) };
        let own_holder = |start| match () {
            () if start < sent => Holder::Wire,
            () if since != 0 => Holder::Credit,
            () => Holder::Worker,
        };
        ChannelStats {
            outbound: RingStats::of(outbound, (!is_shared).then_some(&own_holder)),
            inbound: RingStats::of(inbound, None),
            sent,
            frames: self.frames.get(),
            largest_frame: self.largest_frame.get(),
            control_messages: self.control_messages.get(),
            completions: self.completions.get(),
            bulk_bytes_sent: self.bulk_bytes_sent.get(),
            bulk_bytes_received: self.bulk_bytes_received.get(),
            registrations: self.registrations.get(),
            device_accesses: self.device_accesses.get(),
            stalled_on_credit: Duration::from_nanos(stalled),
        }
    }
}

/// What keeps a ring's `protect_start` where it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Holder {
    /// The message that starts there is [held](ringwire_ring::Message::hold).
    HeldMessage,
    /// The receiver has not read it, or has not dropped it yet.
    UnreadMessage,
    /// The provider has not finished sending it.
    Wire,
    /// The peer's ring has no room for it.
    Credit,
    /// The worker has not been round to send it.
    Worker,
}

/// One ring's positions, which also count its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RingStats {
    /// The position after the last byte that was committed, or has arrived.
    pub committed: u64,
    /// The first position that is still needed.
    pub protect_start: u64,
    /// Why, unless the ring is empty.
    pub holder: Option<Holder>,
}

impl RingStats {
    fn of(ring: &Ring, worker: Option<&dyn Fn(u64) -> Holder>) -> Self {
        let (taken, protect_start, committed) =
            (ring.taken(), ring.protect_start(), ring.committed());
        let reader =
            if protect_start < taken { Holder::HeldMessage } else { Holder::UnreadMessage };
        let holder = (protect_start < committed)
            .then(|| worker.map_or(reader, |holder| holder(protect_start)));
        Self { committed, protect_start, holder }
    }
}

/// A channel at one moment. `local://` has no frames, completions or credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChannelStats {
    /// The ring that this side sends from.
    pub outbound: RingStats,
    /// The ring that it receives in.
    pub inbound: RingStats,
    /// The position up to which the outbound ring has been handed to the wire.
    pub sent: u64,
    /// The operations that carried those bytes, so that the mean batch is `sent / frames`.
    pub frames: u64,
    /// The largest batch, in bytes.
    pub largest_frame: u64,
    /// Statuses and heartbeats sent, and frames of requests and answers for transfers and grants.
    pub control_messages: u64,
    /// Operations that the wire has finished, in either direction.
    pub completions: u64,
    /// Bytes of transfers, reads and writes that the worker has sent.
    pub bulk_bytes_sent: u64,
    /// Those that it has received.
    pub bulk_bytes_received: u64,
    /// Times that it has registered memory: rings, an arena on its first use in the domain, and on
    /// verbs each grant. Brought up to date by transfers, reads and writes.
    pub registrations: u64,
    /// Reads and writes that the device did by itself, in pieces of up to 1 MiB.
    pub device_accesses: u64,
    /// How long, in all, committed bytes have waited for room in the peer's ring.
    pub stalled_on_credit: Duration,
}

/// A worker at one moment, or the sum over a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerStats {
    /// The endpoints that are open on it.
    pub channels: u64,
    /// Times that it has been polled.
    pub polls: u64,
    /// Times that it has served a channel, over all polls.
    pub steps: u64,
    /// Times that it has gone to sleep.
    pub parks: u64,
}

#[cfg(feature = "metrics")]
mod export {
    use metrics::{counter, gauge};

    use super::*;

    impl ChannelStats {
        /// Records the figures as `ringwire_channel_*`, labelled `channel=name`.
        pub fn export(&self, name: &str) {
            let labels = [("channel", name.to_owned())];
            for (metric, value) in [
                ("ringwire_channel_sent_bytes", self.sent),
                ("ringwire_channel_received_bytes", self.inbound.committed),
                ("ringwire_channel_frames", self.frames),
                ("ringwire_channel_control_messages", self.control_messages),
                ("ringwire_channel_completions", self.completions),
                ("ringwire_channel_bulk_sent_bytes", self.bulk_bytes_sent),
                ("ringwire_channel_bulk_received_bytes", self.bulk_bytes_received),
                ("ringwire_channel_registrations", self.registrations),
                ("ringwire_channel_stalled_nanoseconds", self.stalled_on_credit.as_nanos() as u64),
            ] {
                counter!(metric, &labels).absolute(value);
            }
            for (metric, ring) in [
                ("ringwire_channel_outbound_bytes", self.outbound),
                ("ringwire_channel_inbound_bytes", self.inbound),
            ] {
                gauge!(metric, &labels)
                    .set(ring.committed.saturating_sub(ring.protect_start) as f64);
            }
        }
    }

    impl WorkerStats {
        /// Records the figures as `ringwire_worker_*`, labelled `worker=name`.
        pub fn export(&self, name: &str) {
            let labels = [("worker", name.to_owned())];
            gauge!("ringwire_worker_channels", &labels).set(self.channels as f64);
            counter!("ringwire_worker_polls", &labels).absolute(self.polls);
            counter!("ringwire_worker_steps", &labels).absolute(self.steps);
            counter!("ringwire_worker_parks", &labels).absolute(self.parks);
        }
    }
}
