//! loom's model of a grant against its revocation. One thread owns the memory; the other is the
//! worker, with a peer's write under way and a device that lands it.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::task::Waker;

use loom::cell::UnsafeCell;
use ringwire_mr::{Access, Buffer, Lender};
use ringwire_sync::Wait;

use super::item::{Item, Kind};
use super::loan::{Lent, Purpose};
use super::{AccessError, Command, Desk, Exchange, Loan, Operation};

/// Stands for the granted bytes.
struct Bytes(UnsafeCell<()>);

// SAFETY: the cell holds nothing. It is there for loom to check.
unsafe impl Sync for Bytes {}

/// Gives the exchange an item, and returns its answer.
fn ask(exchange: &mut Exchange, item: Item) -> Item {
    exchange.take_commands(None);
    exchange.read_inline_items(&item.encode()).unwrap();
    let mut frame = [0; 256];
    exchange.write_items(&mut frame, 0);
    Item::decode(&mut &frame[..]).unwrap()
}

#[test]
fn loom_grant_against_revoke() {
    loom::model(|| {
        let (desk, bytes) =
            (Arc::new(Desk::new(Waker::noop().clone())), Arc::new(Bytes(UnsafeCell::new(()))));
        let buffer = Lender::register([0u8; 8], Access::all()).frame(..).unwrap();
        let (loan, reply) =
            Loan::new(Lent::Owned(buffer), Purpose::Overwrite(0..8), Access::REMOTE_WRITE);
        desk.submit([Command::Grant { id: 1, writable: true, loan: loan.unwrap() }]);

        let (workers_desk, devices_bytes) = (desk.clone(), bytes.clone());
        let worker = loom::thread::spawn(move || {
            let mut exchange = Exchange::new(workers_desk);
            let answer = ask(&mut exchange, Item { len: 8, ..Item::about(Kind::Propose, 1) });
            if answer.kind == Kind::Pull {
                let announce = Item { kind: Kind::Announce, ..answer }.encode();
                let landing = exchange.read_items(&announce).unwrap().unwrap();
                exchange.take_commands(None);
                devices_bytes.0.with_mut(|_| landing.copy_from(&[7; 8]));
                exchange.landed();
            } else {
                assert_eq!(answer.to_outcome(), Ok(Err(AccessError::Stale)));
            }
            exchange.fail(ringwire_ring::Fault::PeerLost);
            answer.kind == Kind::Pull
        });

        desk.submit([Command::Revoke { id: 1, timeout: std::time::Duration::MAX }]);
        let buffer = Operation::<Buffer>::new(reply).wait(Wait::Forever).unwrap();
        let seen = bytes.0.with(|_| buffer.to_vec());
        assert_eq!(seen, [if worker.join().unwrap() { 7 } else { 0 }; 8]);
    });
}
