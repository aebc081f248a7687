//! The operations that an endpoint has posted for sending, which complete in any order.

use std::collections::VecDeque;

use crate::bulk::Piece;
use crate::fabric::Endpoint;

/// What an operation carries. A piece is kept until the provider has done with it.
pub(super) enum Cargo {
    /// This many bytes of the outbound ring.
    Frame(usize),
    /// A status or the window, from the one mailbox for those.
    Note,
    /// This many bytes of the one buffer for items.
    Items(usize),
    Filler,
    Chunk(Piece),
    Access(u64, Piece),
}

impl Cargo {
    /// Its kind's place in `Flights::counts`, and how many of that kind may be in flight.
    fn quota(&self) -> (usize, u8) {
        match self {
            Self::Frame(_) => (0, 8),
            Self::Note => (1, 1),
            Self::Items(_) => (2, 1),
            Self::Filler | Self::Chunk(_) => (3, 10),
            Self::Access(..) => (4, 12),
        }
    }
}

#[derive(Default)]
pub(super) struct Flights {
    /// Oldest first, in consecutive slots: ring bytes to release, and the cargo until it completes.
    queue: VecDeque<(usize, Option<Cargo>)>,
    oldest_slot: usize,
    counts: [u8; 5],
}

impl Flights {
    /// The slot in which to post `cargo`, if there is room.
    #[inline]
    pub(super) fn slot_for(&self, cargo: &Cargo) -> Option<usize> {
        let (kind, quota) = cargo.quota();
        let has_room = self.counts[kind] < quota && self.queue.len() < Endpoint::TRANSMITS;
        has_room.then_some((self.oldest_slot + self.queue.len()) % Endpoint::TRANSMITS)
    }

    #[inline]
    pub(super) fn posted(&mut self, cargo: Cargo) {
        self.counts[cargo.quota().0] += 1;
        self.queue.push_back((if let Cargo::Frame(len) = cargo { len } else { 0 }, Some(cargo)));
    }

    /// Returns the slot's cargo, and the ring bytes that the finished prefix has grown by.
    #[inline]
    pub(super) fn completed(&mut self, slot: usize) -> (Option<Cargo>, usize) {
        let index = (slot + Endpoint::TRANSMITS - self.oldest_slot) % Endpoint::TRANSMITS;
        let (cargo, mut finished) = (self.queue[index].1.take(), 0);
        cargo.iter().for_each(|cargo| self.counts[cargo.quota().0] -= 1);
        while let Some(&(len, None)) = self.queue.front() {
            self.queue.pop_front();
            self.oldest_slot = (self.oldest_slot + 1) % Endpoint::TRANSMITS;
            finished += len;
        }
        (cargo, finished)
    }
}
