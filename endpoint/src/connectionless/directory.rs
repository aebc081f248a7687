//! The peers that an endpoint knows, which its users and its station share.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, OnceLock, Weak};

use super::endpoint::Home;
use super::{Cause, Peer, Undelivered};
use crate::{Address, lock_std as lock};

/// Beyond this many failures that no one has been told of, the oldest is dropped.
const FAILURES_MAX: usize = 4096;

#[derive(Debug, Default)]
pub(crate) struct Directory {
    pub(super) home: OnceLock<Weak<Home>>,
    /// The latest peer at each address, by its site.
    peers: Mutex<BTreeMap<String, Peer>>,
    failures: Mutex<VecDeque<Undelivered>>,
}

impl Directory {
    pub(super) fn find(&self, site: &str) -> Option<Peer> {
        lock(&self.peers).get(site).cloned()
    }

    /// The peer at `address` that has this `incarnation`, or any if that is 0. It fails if that
    /// would make more than `peers_max`.
    pub(crate) fn meet(
        &self,
        address: &Address,
        incarnation: u64,
        peers_max: usize,
    ) -> Option<Peer> {
        let mut peers = lock(&self.peers);
        let mut predecessor = 0;
        match peers.get(address.site()) {
            Some(peer) if incarnation == 0 || peer.is_or_becomes(incarnation) => {
                return Some(peer.clone());
            }
            // Its packets can come after those of the one that has replaced it.
            Some(peer) if peer.predecessor() == incarnation => return None,
            Some(earlier) => {
                earlier.note_restart();
                predecessor = earlier.incarnation();
            }
            None if peers.len() >= peers_max => {
                peers.retain(|_, peer| peer.handles() > 1);
                (peers.len() < peers_max).then_some(())?;
            }
            None => {}
        }
        let peer = Peer::new(address.clone(), predecessor, self.home.get()?.clone());
        peer.is_or_becomes(incarnation);
        peers.insert(address.site().into(), peer.clone());
        Some(peer)
    }

    /// If sending to `peer` has failed and yet it is heard, the peer through which to answer it now.
    #[inline]
    pub(crate) fn successor(&self, peer: &Peer) -> Option<Peer> {
        let is_due = peer.has_failed() && !peer.has_restarted();
        is_due.then(|| self.meet(peer.address(), peer.incarnation(), usize::MAX))?
    }

    pub(super) fn all(&self) -> Vec<Peer> {
        lock(&self.peers).values().cloned().collect()
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.peers).is_empty()
    }

    pub(crate) fn forget_unused(&self) {
        lock(&self.peers).retain(|_, peer| peer.handles() > 1);
    }

    /// Forgets `peer` if the caller has the only other handle, and it then still `is_idle`.
    pub(crate) fn forget_if_unused(&self, peer: &Peer, is_idle: impl FnOnce() -> bool) -> bool {
        let mut peers = lock(&self.peers);
        let is_listed = peers.get(peer.address().site()) == Some(peer);
        let is_unused = peer.handles() == 1 + usize::from(is_listed);
        // Pairs with the Release by which an `Arc` is dropped, to see that handle's last commit.
        std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
        let forgets = is_unused && is_idle();
        if forgets && is_listed {
            peers.remove(peer.address().site());
        }
        forgets
    }

    pub(crate) fn fail(&self, peer: &Peer, cause: Cause, delivered: u64, unknown: u64) {
        let failure = Undelivered { peer: peer.address().clone(), cause, delivered, unknown };
        // Both stay locked, so that whoever is woken finds the failure and not the peer.
        let (mut peers, mut failures) = (lock(&self.peers), lock(&self.failures));
        if peers.get(peer.address().site()) == Some(peer) {
            peers.remove(peer.address().site());
        }
        if peer.fail(failure.clone()) {
            tracing::warn!("{failure}");
            let excess = (failures.len() + 1).saturating_sub(FAILURES_MAX);
            failures.drain(..excess);
            failures.push_back(failure);
        }
    }

    /// The oldest failure that is `wanted`, which is then forgotten.
    pub(super) fn take_failure(
        &self,
        wanted: impl Fn(&Undelivered) -> bool,
    ) -> Option<Undelivered> {
        let mut failures = lock(&self.failures);
        failures.iter().position(wanted).and_then(|index| failures.remove(index))
    }
}
