//! The protocol of transfers, reads and writes: a state machine with no I/O and no clock.
//!
//! Whoever is to receive many bytes asks for them, so they always have a place to land. A small
//! write carries its bytes instead, and is checked and applied in one step.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Weak;
use std::sync::Arc;
use std::time::Instant;

use ringwire_ring::Fault;
use ringwire_sync::now;

use super::desk::Aim;
use super::item::{Item, Kind};
use super::one_sided::{EXPOSED_MAX, OneSided};
use super::{AccessError, Command, Desk, Device, Loan, Piece};

/// How many of this side's operations the peer has at once. The rest wait here.
const WINDOW: usize = 256;
/// The most that a peer within its window can have us owe it, pulls included.
const OWED_MAX: usize = 2 * WINDOW + EXPOSED_MAX;
/// Up to here, copying bytes among the items is cheaper than an operation of their own.
const INLINE_MAX: usize = 16 << 10;

/// An operation that the peer has been asked for, or is about to be.
struct Asked {
    /// What is still to come, or all that is being written.
    piece: Piece,
    purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Own(Aim),
    /// Getting the bytes of this write of the peer's.
    Pull(u64),
}

/// Bytes that the peer has asked for.
struct Serving {
    operation: u64,
    grant: Option<u64>,
    pieces: VecDeque<Piece>,
}

struct Granted {
    piece: Piece,
    writable: bool,
}

/// A transfer's parts, or why they are gone.
type Offered = Result<Vec<Piece>, AccessError>;

pub(crate) struct Exchange {
    desk: Arc<Desk>,
    commands: Vec<Command>,
    next_operation: u64,

    waiting: VecDeque<(Aim, u64, Piece)>,
    asked: BTreeMap<u64, Asked>,
    /// How many of `asked` are this side's own.
    own: usize,
    /// The operation whose announced bytes have yet to land.
    landing: Option<u64>,
    /// How many handles and fetches each of the peer's transfers has.
    fetching: BTreeMap<u64, usize>,

    grants: BTreeMap<u64, Granted>,
    revoking: VecDeque<(Instant, Weak<Loan>)>,
    offers: BTreeMap<u64, Offered>,
    /// Offers that the peer has done with, since this was last taken.
    pub(crate) settled: Vec<u64>,

    notices: VecDeque<Item>,
    /// Kept apart, to bound what a peer can make us queue.
    answers: VecDeque<Item>,
    serving: VecDeque<Serving>,
    one_sided: OneSided,
}

/// A frame that is being filled.
struct Frame<'a> {
    bytes: &'a mut [u8],
    len: usize,
}

impl Frame<'_> {
    /// The most data that can follow one more item, if that fits.
    fn room(&self) -> Option<usize> {
        (self.bytes.len() - self.len).checked_sub(Item::SIZE)
    }

    fn push(&mut self, item: Item, data: Option<&Piece>) {
        let (head, rest) = self.bytes[self.len..].split_at_mut(Item::SIZE);
        head.copy_from_slice(&item.encode());
        data.into_iter().for_each(|data| data.copy_to(&mut rest[..data.len()]));
        self.len += Item::SIZE + data.map_or(0, Piece::len);
    }
}

impl Exchange {
    pub(crate) fn new(desk: Arc<Desk>) -> Self {
        Self {
            desk,
            commands: Vec::new(),
            next_operation: 0,
            waiting: VecDeque::new(),
            asked: BTreeMap::new(),
            own: 0,
            landing: None,
            fetching: BTreeMap::new(),
            grants: BTreeMap::new(),
            revoking: VecDeque::new(),
            offers: BTreeMap::new(),
            settled: Vec::new(),
            notices: VecDeque::new(),
            answers: VecDeque::new(),
            serving: VecDeque::new(),
            one_sided: OneSided::default(),
        }
    }

    /// Takes on what has been handed in. Call it before reading items, which may depend on that.
    pub(crate) fn take_commands(&mut self, mut device: Option<&mut (dyn Device + '_)>) {
        let mut commands = std::mem::take(&mut self.commands);
        if self.desk.has_commands() {
            self.desk.collect(&mut commands);
        }
        commands.drain(..).for_each(|command| self.obey(command, device.as_deref_mut()));
        self.commands = commands;
    }

    fn obey(&mut self, command: Command, mut device: Option<&mut (dyn Device + '_)>) {
        let mut prepare = |loan: Loan| {
            let piece = loan.into_piece();
            if device.as_mut().is_none_or(|device| device.prepare(&piece)) {
                return Some(piece);
            }
            piece.set_outcome(Err(AccessError::Registration));
            None
        };
        match command {
            Command::Access { aim, offset, loan } => {
                let Some(piece) = prepare(loan) else { return };
                let operation = self.new_operation();
                let piece = match aim {
                    Aim::Transfer(position) => Some(piece).inspect(|_| self.use_transfer(position)),
                    _ if !device.is_some_and(|device| device.is_one_sided()) => Some(piece),
                    Aim::ReadGrant(grant) => {
                        self.one_sided.begin(operation, grant, offset, piece, false)
                    }
                    Aim::WriteGrant(grant) => {
                        self.one_sided.begin(operation, grant, offset, piece, true)
                    }
                };
                self.waiting.extend(piece.map(|piece| (aim, offset, piece)));
            }
            Command::Grant { id, writable, loan } => {
                let Some(piece) = prepare(loan) else { return };
                self.notices
                    .extend(device.and_then(|it| self.one_sided.expose(it, id, &piece, writable)));
                self.grants.insert(id, Granted { piece, writable });
            }
            Command::Revoke { id, timeout } => {
                let Some(Granted { piece, .. }) = self.grants.remove(&id) else { return };
                self.notices.extend(self.one_sided.recall(id));
                self.revoking
                    .extend(now().checked_add(timeout).map(|deadline| (deadline, piece.watch())));
                // A read that is cut short changes nothing, so the owner need not wait for it.
                self.serving.retain(|serving| {
                    let is_revoked = serving.grant == Some(id);
                    self.answers.extend(
                        is_revoked
                            .then(|| Item::outcome(serving.operation, Err(AccessError::Stale))),
                    );
                    !is_revoked
                });
            }
            Command::Offer { position, loans } => {
                let parts: Option<_> = loans.into_iter().map(prepare).collect();
                self.offers.insert(position, parts.ok_or(Fault::Resources.into()));
            }
            Command::OpenTransfer(position) => self.use_transfer(position),
            Command::CloseTransfer(position) => self.leave_transfer(position),
        }
    }

    fn new_operation(&mut self) -> u64 {
        self.next_operation += 1;
        self.next_operation
    }

    fn use_transfer(&mut self, position: u64) {
        *self.fetching.entry(position).or_default() += 1;
    }

    fn leave_transfer(&mut self, position: u64) {
        let users = self.fetching.get_mut(&position).expect("it was opened");
        *users -= 1;
        if *users == 0 {
            self.fetching.remove(&position);
            self.notices.push_back(Item::about(Kind::Release, position));
        }
    }

    /// Runs the device and the clock. Fails if only closing the connection can revoke a grant.
    pub(crate) fn run(
        &mut self,
        device: Option<&mut (dyn Device + '_)>,
        now: Instant,
    ) -> Result<(), Fault> {
        if let Some(device) = device {
            self.desk.figures.device_accesses.add(self.one_sided.run(device));
            self.desk.figures.registrations.set(device.registrations());
        }
        while self.revoking.front().is_some_and(|(_, loan)| loan.strong_count() == 0) {
            self.revoking.pop_front();
        }
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            Err(Fault::Revoked)
        } else {
            Ok(())
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.revoking.front().map(|&(deadline, _)| deadline)
    }

    pub(crate) fn has_items(&self) -> bool {
        !(self.notices.is_empty() && self.answers.is_empty() && self.serving.is_empty())
            || (self.own < WINDOW && !self.waiting.is_empty())
    }

    pub(crate) fn is_offering(&self) -> bool {
        !self.offers.is_empty()
    }

    /// Whether closing the connection would cut anything short. An idle grant does not count.
    pub(crate) fn is_busy(&self) -> bool {
        self.has_items()
            || self.is_offering()
            || !(self.asked.is_empty() && self.fetching.is_empty())
            || self.one_sided.unfinished().next().is_some()
    }

    /// Drops the transfers after `position`, which the peer will never ask for or be served.
    pub(crate) fn withdraw_offers_after(&mut self, position: u64) {
        self.offers.split_off(&position.saturating_add(1));
    }

    /// Fills a frame. Returns its length, and the chunk to send after it if it announces one, which
    /// it does only if `chunk_max` is not zero.
    pub(crate) fn write_items(
        &mut self,
        bytes: &mut [u8],
        chunk_max: usize,
    ) -> (usize, Option<Piece>) {
        let mut frame = Frame { bytes, len: 0 };
        while let Some(item) =
            frame.room().and_then(|_| self.answers.pop_front().or_else(|| self.notices.pop_front()))
        {
            frame.push(item, None);
        }
        self.write_requests(&mut frame);
        let chunk = self.write_data(&mut frame, chunk_max);
        (frame.len, chunk)
    }

    fn write_requests(&mut self, frame: &mut Frame<'_>) {
        let inline_max = INLINE_MAX.min(frame.bytes.len() - Item::SIZE);
        while let Some((aim, offset, piece)) = self.waiting.front().filter(|_| self.own < WINDOW) {
            let (kind, target) = match *aim {
                Aim::ReadGrant(grant) => (Kind::Read, grant),
                Aim::Transfer(position) => (Kind::Fetch, position),
                Aim::WriteGrant(grant) if piece.len() <= inline_max => (Kind::Write, grant),
                Aim::WriteGrant(grant) => (Kind::Propose, grant),
            };
            let data = (kind == Kind::Write).then_some(piece);
            if frame.room() < Some(data.map_or(0, Piece::len)) {
                break;
            }
            self.desk.figures.bulk_bytes_sent.add(data.map_or(0, Piece::len) as u64);
            self.next_operation += 1;
            let (operation, len) = (self.next_operation, piece.len() as u64);
            frame.push(Item { kind, code: 0, operation, target, offset: *offset, len }, data);
            let (aim, _, piece) = self.waiting.pop_front().expect("it was just looked at");
            self.asked.insert(operation, Asked { piece, purpose: Purpose::Own(aim) });
            self.own += 1;
        }
    }

    fn write_data(&mut self, frame: &mut Frame<'_>, chunk_max: usize) -> Option<Piece> {
        while let (Some(Serving { operation, pieces, .. }), Some(room)) =
            (self.serving.front_mut(), frame.room())
        {
            let piece = pieces.front_mut().expect("an empty answer is no `Serving`");
            let announce = chunk_max > 0 && piece.len() > INLINE_MAX;
            let len = piece.len().min(if announce { chunk_max } else { room }) as u64;
            let part = piece.take(len).filter(|_| len > 0)?;
            let kind = if announce { Kind::Announce } else { Kind::Data };
            frame.push(
                Item { operation: *operation, len, ..Item::about(kind, 0) },
                (!announce).then_some(&part),
            );
            if piece.len() == 0 && pieces.pop_front().is_some() && pieces.is_empty() {
                self.serving.pop_front();
            } else if announce || frame.room().is_none() {
                // Taking turns keeps a small operation from waiting for a huge one.
                self.serving.rotate_left(1);
            }
            self.desk.figures.bulk_bytes_sent.add(len);
            if announce {
                return Some(part);
            }
        }
        None
    }

    /// Like `read_items`, for a wire that has no chunks.
    pub(crate) fn read_inline_items(&mut self, bytes: &[u8]) -> Result<(), Fault> {
        self.read_items(bytes)?.map_or(Ok(()), |_| Err(Fault::Corrupt))
    }

    /// Acts on a frame. Returns where the chunk that it announces must land; then call `landed`.
    pub(crate) fn read_items(&mut self, mut bytes: &[u8]) -> Result<Option<Piece>, Fault> {
        while !bytes.is_empty() {
            let owed = self.answers.len() + self.serving.len() + self.asked.len() - self.own;
            // An item before the landing could finish an operation whose bytes have not all come.
            if self.landing.is_some() || owed > OWED_MAX {
                return Err(Fault::Corrupt);
            }
            let item = Item::decode(&mut bytes)?;
            let is_last = bytes.is_empty();
            let mut data = || bytes.split_off(..usize::try_from(item.len).ok()?);
            match item.kind {
                Kind::Read | Kind::Fetch | Kind::Pull => self.serve(item)?,
                Kind::Data => {
                    self.next_part(item)?.copy_from(data().ok_or(Fault::Corrupt)?);
                    self.finish_if_filled(item.operation);
                }
                Kind::Announce if is_last => {
                    self.landing = Some(item.operation);
                    return self.next_part(item).map(Some);
                }
                Kind::Write => {
                    let data = data().ok_or(Fault::Corrupt)?;
                    self.desk.figures.bulk_bytes_received.add(item.len);
                    let outcome = self.granted(item, true).map(|piece| piece.copy_from(data));
                    self.answers.push_back(Item::outcome(item.operation, outcome));
                }
                Kind::Propose => self.pull(item),
                Kind::Outcome => self.hear_outcome(item)?,
                Kind::Release => {
                    self.settled.extend(self.offers.remove(&item.target).map(|_| item.target))
                }
                _ => self.answers.extend(self.one_sided.hear(item)?),
            }
        }
        Ok(None)
    }

    pub(crate) fn landed(&mut self) {
        self.landing.take().into_iter().for_each(|operation| self.finish_if_filled(operation));
    }

    pub(crate) fn accessed(&mut self, operation: u64) {
        self.answers.extend(self.one_sided.accessed(operation));
    }

    /// The bytes that an item names, if its grant allows that access.
    fn granted(&self, item: Item, write: bool) -> Result<Piece, AccessError> {
        let grant = self.grants.get(&item.target).ok_or(AccessError::Stale)?;
        if grant.writable != write {
            return Err(AccessError::Right);
        }
        grant.piece.part(item.offset, item.len).ok_or(AccessError::Range)
    }

    fn serve(&mut self, item: Item) -> Result<(), Fault> {
        let pieces = match item.kind {
            Kind::Read => self.granted(item, false).and_then(|piece| select(&[piece], 0, item.len)),
            Kind::Fetch => match self.offers.get(&item.target) {
                Some(parts) => parts
                    .as_ref()
                    .map_err(|gone| *gone)
                    .and_then(|it| select(it, item.offset, item.len)),
                None => Err(Fault::LingerExpired.into()),
            },
            _ => {
                let write = self
                    .asked
                    .get(&item.target)
                    .filter(|asked| asked.is_write())
                    .ok_or(Fault::Corrupt)?;
                select(std::slice::from_ref(&write.piece), item.offset, item.len)
            }
        };
        match pieces {
            Ok(pieces) if !pieces.is_empty() => self.serving.push_back(Serving {
                operation: item.operation,
                grant: (item.kind == Kind::Read).then_some(item.target),
                pieces,
            }),
            outcome => self.answers.push_back(Item::outcome(item.operation, outcome.map(drop))),
        }
        Ok(())
    }

    fn pull(&mut self, proposal: Item) {
        let answer = match self.granted(proposal, true) {
            Ok(piece) => {
                let operation = self.new_operation();
                self.asked
                    .insert(operation, Asked { piece, purpose: Purpose::Pull(proposal.operation) });
                Item { operation, len: proposal.len, ..Item::about(Kind::Pull, proposal.operation) }
            }
            Err(refusal) => Item::outcome(proposal.operation, Err(refusal)),
        };
        self.answers.push_back(answer);
    }

    /// Where the bytes of a `Data` or `Announce` go.
    fn next_part(&mut self, item: Item) -> Result<Piece, Fault> {
        let asked = self.asked.get_mut(&item.operation).filter(|asked| !asked.is_write());
        let part = asked.and_then(|asked| asked.piece.take(item.len)).ok_or(Fault::Corrupt)?;
        self.desk.figures.bulk_bytes_received.add(item.len);
        Ok(part)
    }

    fn finish_if_filled(&mut self, operation: u64) {
        if self.asked.get(&operation).is_some_and(|asked| asked.piece.len() == 0) {
            self.finish(operation, Ok(()));
        }
    }

    fn hear_outcome(&mut self, item: Item) -> Result<(), Fault> {
        let (asked, outcome) =
            (self.asked.get(&item.operation).ok_or(Fault::Corrupt)?, item.to_outcome()?);
        let is_possible = match asked.purpose {
            Purpose::Pull(_) => outcome.is_ok() && asked.piece.len() == 0,
            Purpose::Own(_) => outcome.is_err() || asked.is_write() || asked.piece.len() == 0,
        };
        is_possible.then(|| self.finish(item.operation, outcome)).ok_or(Fault::Corrupt)
    }

    fn finish(&mut self, operation: u64, outcome: Result<(), AccessError>) {
        let Asked { piece, purpose } =
            self.asked.remove(&operation).expect("it was just looked at");
        match purpose {
            Purpose::Pull(write) => self.answers.push_back(Item::outcome(write, outcome)),
            Purpose::Own(aim) => {
                piece.set_outcome(outcome);
                self.own -= 1;
                if let Aim::Transfer(position) = aim {
                    self.leave_transfer(position);
                }
            }
        }
    }

    /// Fails every unfinished operation, and all later ones. Their memory goes back only when the
    /// wire, too, has let go of it.
    pub(crate) fn fail(&mut self, fault: Fault) {
        self.desk.close(fault);
        let own = self.asked.values().filter(|asked| matches!(asked.purpose, Purpose::Own(_)));
        let pieces =
            own.map(|asked| &asked.piece).chain(self.waiting.iter().map(|(_, _, piece)| piece));
        pieces
            .chain(self.one_sided.unfinished())
            .for_each(|piece| piece.set_outcome(Err(fault.into())));
    }
}

impl Asked {
    fn is_write(&self) -> bool {
        matches!(self.purpose, Purpose::Own(Aim::WriteGrant(_)))
    }
}

/// The non-empty pieces that make up `len` bytes from `offset` of all `parts` together.
fn select(parts: &[Piece], mut offset: u64, mut len: u64) -> Result<VecDeque<Piece>, AccessError> {
    let mut selected = VecDeque::new();
    for part in parts {
        let skipped = offset.min(part.len() as u64);
        let taken = len.min(part.len() as u64 - skipped);
        selected.extend(part.part(skipped, taken).filter(|_| taken > 0));
        (offset, len) = (offset - skipped, len - taken);
    }
    if offset == 0 && len == 0 { Ok(selected) } else { Err(AccessError::Range) }
}
