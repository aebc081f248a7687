//! The exchange's part of [`crate::checks`].

use std::sync::Arc;
use std::task::Waker;

use ringwire_mr::{Access, Buffer, Pool};
use ringwire_ring::Fault;
use ringwire_sync::Wait;

use super::desk::Aim;
use super::item::{Item, Kind};
use super::loan::{Lent, Purpose};
use super::{Command, Desk, Exchange, Loan, Operation, OperationError, Registered, Token};

/// Of the 64 bytes of each buffer, a peer may reach `GRANTED`, which hold `OPEN`.
const GRANTED: std::ops::Range<usize> = 16..48;
const OPEN: u8 = 0x11;
const SECRET: u8 = 0xee;
const WRITABLE: u64 = 1;
const READABLE: u64 = 2;
const TRANSFER: u64 = 8;
/// So small that writing `GRANTED` takes a proposal.
const FRAME: usize = Item::SIZE + 24;

fn buffer() -> Buffer {
    let mut buffer = Pool::global().unwrap().try_take(128).unwrap();
    buffer.resize(64, SECRET);
    buffer[GRANTED].fill(OPEN);
    buffer
}

/// An exchange with a grant of each kind, a transfer on offer, and as operations 1 and 2 a read and
/// a proposed write.
struct Rig {
    exchange: Exchange,
    granted: Operation<Buffer>,
    read: Operation<Buffer>,
}

impl Rig {
    fn new() -> Self {
        let source = || Lent::Shared(buffer().freeze().slice(GRANTED));
        let lend = |lent, purpose, right| {
            let (loan, reply) = Loan::new(lent, purpose, right);
            (loan.unwrap(), Operation::<Buffer>::new(reply))
        };
        let (writable, granted) =
            lend(buffer().lend(), Purpose::Overwrite(GRANTED), Access::REMOTE_WRITE);
        let (landing, read) = lend(buffer().lend(), Purpose::Append(32), Access::LOCAL_WRITE);
        let [readable, written, offered] =
            [Access::REMOTE_READ, Access::LOCAL_READ, Access::LOCAL_READ]
                .map(|right| lend(source(), Purpose::Source, right).0);
        let desk = Arc::new(Desk::new(Waker::noop().clone()));
        desk.submit([
            Command::Grant { id: WRITABLE, writable: true, loan: writable },
            Command::Grant { id: READABLE, writable: false, loan: readable },
            Command::Offer { position: TRANSFER, loans: vec![offered] },
            Command::Access { aim: Aim::ReadGrant(3), offset: 0, loan: landing.unfinished() },
            Command::Access { aim: Aim::WriteGrant(4), offset: 0, loan: written.unfinished() },
        ]);
        let mut rig = Self { exchange: Exchange::new(desk), granted, read };
        rig.exchange.take_commands(None);
        rig.answers();
        rig
    }

    /// All that it has to say, which gives away no secret.
    fn answers(&mut self) -> Vec<Item> {
        let (mut items, mut frame) = (Vec::new(), [0; FRAME]);
        while self.exchange.has_items() {
            let (len, _) = self.exchange.write_items(&mut frame, 0);
            let mut bytes = &frame[..len];
            let item = Item::decode(&mut bytes).unwrap();
            assert_eq!(bytes.len() as u64, if item.kind == Kind::Data { item.len } else { 0 });
            assert!(bytes.iter().all(|&byte| byte == OPEN) && items.len() < 1 << 16);
            items.push(item);
        }
        items
    }

    /// Ends the connection. The buffers come back, changed only where they were lent. Returns what
    /// the writable grant holds.
    fn finish(mut self) -> Vec<u8> {
        self.exchange.fail(Fault::PeerLost);
        drop(self.exchange);
        let (read, len) = match self.read.wait(Wait::Never) {
            Ok(buffer) => (buffer, 96),
            Err(OperationError::Failed(_, buffer)) => (buffer, 64),
            Err(unfinished) => panic!("{unfinished}"),
        };
        assert!(read.len() == len && read.starts_with(&buffer()));
        let granted = self.granted.wait(Wait::Never).unwrap();
        assert_eq!([&granted[..GRANTED.start], &granted[GRANTED.end..]], [[SECRET; 16]; 2]);
        granted[GRANTED].to_vec()
    }
}

pub(crate) fn items(frames: &[&[u8]]) {
    let mut rig = Rig::new();
    for &frame in frames {
        if let Ok(item) = Item::decode(&mut { frame }) {
            assert!(frame.starts_with(&item.encode()));
        }
        match rig.exchange.read_items(frame) {
            Ok(Some(chunk)) => {
                chunk.copy_from(&vec![0; chunk.len()]);
                rig.exchange.landed();
            }
            Ok(None) => {}
            Err(fault) => {
                assert_eq!(fault, Fault::Corrupt);
                break;
            }
        }
        rig.answers();
    }
    rig.finish();
}

/// Does all that `token` claims to allow, from `offset`. It succeeds only if the grant does allow it.
pub(crate) fn access(token: Token, offset: u64) {
    let (target, len, mut rig) = (token.id, token.len, Rig::new());
    let (kind, grant, data) = match token.is_writable() {
        true if len <= 64 => (Kind::Write, WRITABLE, vec![0; len as usize]),
        true => (Kind::Propose, WRITABLE, Vec::new()),
        false => (Kind::Read, READABLE, Vec::new()),
    };
    let item = Item { kind, code: 0, operation: 9, target, offset, len };
    rig.exchange.read_inline_items(&[&item.encode()[..], &data].concat()).unwrap();
    let is_allowed = target == grant && offset.saturating_add(len) <= GRANTED.len() as u64;
    let answers = rig.answers();
    assert_eq!(answers[0].to_outcome().unwrap().is_ok(), is_allowed);
    let read: u64 = answers.iter().map(|it| it.len).sum();
    let written = rig.finish().iter().filter(|&&byte| byte != OPEN).count() as u64;
    assert_eq!(read + written, if is_allowed { len } else { 0 });
}

#[cfg(all(test, not(ringwire_loom)))]
pub(crate) fn samples(add: &mut impl FnMut(&str, &[u8])) {
    use super::AccessError;

    add("token.write", &Token { id: WRITABLE, len: 24, writable: true }.to_bytes());
    add("token.read", &Token { id: READABLE, len: 32, writable: false }.to_bytes());
    for (kind, operation, target) in [
        (Kind::Read, 9, READABLE),
        (Kind::Fetch, 9, TRANSFER),
        (Kind::Pull, 9, 2),
        (Kind::Data, 1, 0),
        (Kind::Announce, 3, 0),
        (Kind::Write, 9, WRITABLE),
        (Kind::Propose, 9, WRITABLE),
        (Kind::Release, 0, TRANSFER),
        (Kind::Expose, 9, 3),
        (Kind::Recall, 0, 3),
        (Kind::Recalled, 0, READABLE),
    ] {
        let item = Item { kind, code: 0, operation, target, offset: 4, len: 16 };
        let data: &[u8] = if matches!(kind, Kind::Data | Kind::Write) { &[7; 16] } else { &[] };
        add(&format!("item.{kind:?}"), &[&item.encode()[..], data].concat());
    }
    for (name, outcome) in [
        ("success", Ok(())),
        ("stale", Err(AccessError::Stale)),
        ("range", Err(AccessError::Range)),
        ("right", Err(AccessError::Right)),
        ("linger", Err(Fault::LingerExpired.into())),
        ("resources", Err(Fault::Resources.into())),
    ] {
        add(&format!("item.outcome.{name}"), &Item::outcome(2, outcome).encode());
    }
}
