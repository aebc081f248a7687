//! loom's models of the shipped worker, with a real channel on a wire that only counts.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;

use ringwire_mr::{Mirror, Pages};
use ringwire_ring::{Fault, Ring, Writer};

use super::mailbox::Mailbox;
use super::{Core, LinkId, Terms};
use crate::bulk::{Desk, Exchange};
use crate::protocol::Status;
use crate::wire::{Answer, Description, Event, Refusal, Rings, Sides, Wire};
use crate::{Config, Error};

/// Its peer hangs up as soon as it has been sent a frame.
#[derive(Default)]
struct OneFrame {
    sides: Option<Sides>,
    sent: bool,
}

impl Wire for OneFrame {
    fn description(&self) -> Description {
        Description::without_fabric("model")
    }

    fn start(&mut self, _: &[u8], _: Vec<OwnedFd>) -> Result<(), Error> {
        unreachable!("the model attaches at once")
    }

    fn poll_start(&mut self) -> Option<Result<Answer, Refusal>> {
        None
    }

    fn attach(&mut self, rings: Rings) -> Result<(), Error> {
        let Rings::Carried(sides) = rings else { unreachable!() };
        self.sides = Some(sides);
        Ok(())
    }

    fn sides(&mut self) -> Option<&mut Sides> {
        self.sides.as_mut()
    }

    fn send_frame(&mut self, _: Range<u64>) -> bool {
        assert_eq!(&self.sides.as_ref().unwrap().outbound.available()[8..], b"8 bytes!");
        self.sent = true;
        true
    }

    fn send_status(&mut self, _: &Status) -> bool {
        true
    }

    fn poll(&mut self) -> Result<Option<Event>, Fault> {
        if self.sent { Err(Fault::PeerLost) } else { Ok(None) }
    }

    fn send_items(&mut self, _: &mut Exchange) -> Result<bool, Fault> {
        unreachable!("the model has no transfers")
    }

    fn take_items(&mut self, _: &mut Exchange) -> Result<(), Fault> {
        unreachable!("the model has no transfers")
    }
}

fn open(core: &mut Core) -> LinkId {
    core.open(Box::new(|_| Ok(Box::new(OneFrame::default())))).unwrap().0
}

/// A writer, and the job that gives its channel to a worker.
fn channel() -> (Writer, impl FnOnce(&mut Core) + Send) {
    let ring = || Ring::private(Mirror::new(4096, Pages::Plain).unwrap().0).unwrap();
    let ((producer, outbound), (inbound, receiver)) = (ring(), ring());
    std::mem::forget(receiver);
    let config = Config { peer_timeout: None, ..Config::default() };
    let desk = Arc::new(Desk::new(Waker::noop().clone()));
    let terms = Terms {
        config,
        their_timeout: None,
        receipts: Arc::default(),
        desk,
        peer: "memory://model".parse().unwrap(),
        acknowledges: false,
    };
    let rings = Rings::Carried(Sides { outbound, inbound, fault: Fault::WorkerStopped });
    let join = |core: &mut Core| {
        let id = open(core);
        core.link(id).unwrap().attach(rings, terms).unwrap();
    };
    (Writer::new(producer, 0), join)
}

/// Runs a worker until `is_over`, and the caller on a thread of its own. A lost wake-up leaves the
/// worker parked for good, which loom reports.
fn model<F: FnOnce() + Send + 'static>(
    prepare: impl Fn(&mut Core, Arc<Mailbox>) -> F + Send + Sync + 'static,
    is_over: fn(&Core) -> bool,
) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 10_000;
    builder.check(move || {
        let mailbox = Mailbox::new().unwrap();
        let mut core = Core::new(mailbox.clone());
        let caller = loom::thread::spawn(prepare(&mut core, mailbox));
        while core.poll(4) || !is_over(&core) {
            if !is_over(&core) {
                core.park(None);
            }
        }
        caller.join().unwrap();
    });
}

#[test]
fn loom_park_against_commit() {
    let prepare = |core: &mut Core, _| {
        let (mut writer, join) = channel();
        join(core);
        move || {
            writer.try_send(b"8 bytes!").unwrap();
            // Its drop would wake the worker too.
            std::mem::forget(writer);
        }
    };
    model(prepare, Core::is_empty);
}

#[test]
fn loom_channels_join_and_leave_a_running_worker() {
    let prepare = |core: &mut Core, mailbox: Arc<Mailbox>| {
        let (leaving, (mut writer, join)) = (open(core), channel());
        move || {
            mailbox.post(Box::new(join));
            writer.try_send(b"8 bytes!").unwrap();
            std::mem::forget(writer);
            mailbox.post(Box::new(move |core| {
                core.link(leaving).unwrap().release();
                core.request_stop();
            }));
        }
    };
    model(prepare, |core| core.stop_requested() && core.is_empty());
}
