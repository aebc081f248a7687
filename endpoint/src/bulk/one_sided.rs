//! Using a device's own reads and writes, where closing a registration really revokes it.
//!
//! An access with a bad key would break the connection, or reach whatever has the key now. So the
//! owner tells the peer which grants are exposed, and recalls each before closing it. For any other
//! token the peer asks the owner, which has the last word.

use std::collections::{HashMap, HashSet, VecDeque};

use ringwire_mr::RemoteWindow;
use ringwire_ring::Fault;

use super::item::{Item, Kind};
use super::{AccessError, Piece};

/// Further grants are served by the worker instead.
pub(super) const EXPOSED_MAX: usize = 4096;
const ACCESS_MAX: u64 = 1 << 20;

/// A wire's means of registering and reaching memory.
pub(crate) trait Device {
    /// Registers the piece's region if that is needed, and says whether the piece can be used.
    fn prepare(&mut self, piece: &Piece) -> bool;
    fn registrations(&self) -> u64;

    /// Whether the methods below may be called.
    fn is_one_sided(&self) -> bool;
    /// Registers the piece alone for the peer, and keeps it until `withdraw`.
    fn expose(&mut self, grant: u64, piece: &Piece, writable: bool) -> Option<RemoteWindow>;
    fn withdraw(&mut self, grant: u64);
    /// Starts a write or else a read. If it returns `false`, the link is woken to try again.
    fn access(&mut self, operation: u64, piece: Piece, remote: RemoteWindow, write: bool) -> bool;
}

/// A grant that the peer has exposed.
struct Window {
    start: RemoteWindow,
    len: u64,
    writable: bool,
    users: usize,
    recalled: bool,
}

struct Access {
    grant: u64,
    /// What has not been posted, and where that goes.
    rest: Piece,
    next: RemoteWindow,
    write: bool,
    in_flight: usize,
}

#[derive(Default)]
pub(super) struct OneSided {
    // This side's grants.
    exposed: HashSet<u64>,
    recalling: HashSet<u64>,
    to_withdraw: Vec<u64>,
    // The peer's.
    windows: HashMap<u64, Window>,
    accesses: HashMap<u64, Access>,
    unposted: VecDeque<u64>,
}

impl OneSided {
    pub(super) fn expose(
        &mut self,
        device: &mut dyn Device,
        grant: u64,
        piece: &Piece,
        writable: bool,
    ) -> Option<Item> {
        if !device.is_one_sided()
            || piece.len() == 0
            || self.exposed.len() + self.recalling.len() >= EXPOSED_MAX
        {
            return None;
        }
        let RemoteWindow { key, address } = device.expose(grant, piece, writable)?;
        self.exposed.insert(grant);
        let (code, len) = (writable.into(), piece.len() as u64);
        Some(Item { kind: Kind::Expose, code, operation: key, target: grant, offset: address, len })
    }

    pub(super) fn recall(&mut self, grant: u64) -> Option<Item> {
        self.recalling.insert(self.exposed.take(&grant)?);
        Some(Item::about(Kind::Recall, grant))
    }

    /// Takes an `Expose`, `Recall` or `Recalled`, and returns the answer if there is one yet.
    pub(super) fn hear(&mut self, item: Item) -> Result<Option<Item>, Fault> {
        match item.kind {
            Kind::Expose
                if self.windows.len() < EXPOSED_MAX && !self.windows.contains_key(&item.target) =>
            {
                let start = RemoteWindow { key: item.operation, address: item.offset };
                let window = Window {
                    start,
                    len: item.len,
                    writable: item.code == 1,
                    users: 0,
                    recalled: false,
                };
                self.windows.insert(item.target, window);
            }
            Kind::Recall => {
                self.windows.get_mut(&item.target).ok_or(Fault::Corrupt)?.recalled = true;
                return Ok(self.answer_recall(item.target));
            }
            Kind::Recalled => {
                self.to_withdraw.push(self.recalling.take(&item.target).ok_or(Fault::Corrupt)?)
            }
            _ => return Err(Fault::Corrupt),
        }
        Ok(None)
    }

    fn answer_recall(&mut self, grant: u64) -> Option<Item> {
        self.windows.get(&grant).filter(|window| window.recalled && window.users == 0)?;
        self.windows.remove(&grant);
        Some(Item::about(Kind::Recalled, grant))
    }

    /// Takes the operation on, or hands its piece back if the grant is not exposed.
    pub(super) fn begin(
        &mut self,
        operation: u64,
        grant: u64,
        offset: u64,
        piece: Piece,
        write: bool,
    ) -> Option<Piece> {
        let Some(window) =
            self.windows.get_mut(&grant).filter(|it| !it.recalled && piece.len() > 0)
        else {
            return Some(piece);
        };
        if window.writable != write {
            piece.set_outcome(Err(AccessError::Right));
        } else if offset.checked_add(piece.len() as u64).is_none_or(|end| end > window.len) {
            piece.set_outcome(Err(AccessError::Range));
        } else {
            window.users += 1;
            let next =
                RemoteWindow { address: window.start.address.wrapping_add(offset), ..window.start };
            self.accesses
                .insert(operation, Access { grant, rest: piece, next, write, in_flight: 0 });
            self.unposted.push_back(operation);
        }
        None
    }

    /// Does what has come due on the device, and returns how many accesses it started.
    pub(super) fn run(&mut self, device: &mut dyn Device) -> u64 {
        self.to_withdraw.drain(..).for_each(|grant| device.withdraw(grant));
        let mut started = 0;
        while let Some(&operation) = self.unposted.front() {
            let access = self.accesses.get_mut(&operation).expect("it has bytes left");
            let len = ACCESS_MAX.min(access.rest.len() as u64);
            let piece = access.rest.part(0, len).expect("no more than there is");
            if !device.access(operation, piece, access.next, access.write) {
                break;
            }
            access.rest.take(len);
            access.next.address = access.next.address.wrapping_add(len);
            (access.in_flight, started) = (access.in_flight + 1, started + 1);
            if access.rest.len() == 0 {
                self.unposted.pop_front();
            }
        }
        started
    }

    /// One piece has finished. Returns the answer to a recall that waited for it.
    pub(super) fn accessed(&mut self, operation: u64) -> Option<Item> {
        let access = self.accesses.get_mut(&operation)?;
        access.in_flight -= 1;
        if access.in_flight > 0 || access.rest.len() > 0 {
            return None;
        }
        let Access { grant, rest, .. } = self.accesses.remove(&operation)?;
        rest.set_outcome(Ok(()));
        self.windows.get_mut(&grant)?.users -= 1;
        self.answer_recall(grant)
    }

    pub(super) fn unfinished(&self) -> impl Iterator<Item = &Piece> {
        self.accesses.values().map(|access| &access.rest)
    }
}
