//! `memory://`: the whole protocol inside one process, with frames copied through a queue.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use ringwire_ring::Fault;

use super::{
    Answer, Description, Event, GREETING_MAX, Incoming, Knock, Listening, Opener, Passive, Refusal,
    Rings, Sides, Wire,
};
use crate::bell::Bell;
use crate::bulk::Exchange;
use crate::protocol::Status;
use crate::worker::Site;
use crate::{Address, Error, lock_std as lock};

enum Packet {
    Greeting(Vec<u8>),
    Rejection(Vec<u8>),
    Frame(Vec<u8>),
    Status([u8; Status::SIZE]),
    Items(Vec<u8>),
    Hangup,
}

/// Items wait while this many packets are queued.
const QUEUED_MAX: usize = 16;
const ITEMS_SIZE: usize = 32 << 10;

#[derive(Default)]
struct Queue {
    packets: VecDeque<Packet>,
    reader: Option<Waker>,
}

/// One end of a pair of queues. Dropping it hangs up.
#[derive(Default)]
struct Pipe {
    incoming: Arc<Mutex<Queue>>,
    outgoing: Arc<Mutex<Queue>>,
}

impl Pipe {
    fn send(&self, packet: Packet) {
        let mut queue = lock(&self.outgoing);
        queue.packets.push_back(packet);
        queue.reader.iter().for_each(Waker::wake_by_ref);
    }

    fn receive(&self) -> Option<Packet> {
        let mut queue = lock(&self.incoming);
        let (packet, has_room_again) =
            (queue.packets.pop_front(), queue.packets.len() == QUEUED_MAX - 1);
        drop(queue);
        if has_room_again {
            lock(&self.outgoing).reader.iter().for_each(Waker::wake_by_ref);
        }
        packet
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.send(Packet::Hangup);
    }
}

struct Memory {
    pipe: Pipe,
    address: Address,
    dials: bool,
    sides: Option<Sides>,
    items: Vec<u8>,
}

pub(super) fn dial(address: &Address) -> Opener {
    let address = address.clone();
    Box::new(move |site| Ok(Memory::new(Pipe::default(), address, true, &site)))
}

impl Memory {
    fn new(pipe: Pipe, address: Address, dials: bool, site: &Site<'_>) -> Box<Self> {
        lock(&pipe.incoming).reader = Some(site.waker.clone());
        Box::new(Self { pipe, address, dials, sides: None, items: Vec::new() })
    }

    fn attached(&mut self) -> &mut Sides {
        self.sides.as_mut().expect("the wire has its rings")
    }
}

impl Wire for Memory {
    fn description(&self) -> Description {
        Description::without_fabric("memory")
    }

    fn start(&mut self, greeting: &[u8], _: Vec<OwnedFd>) -> Result<(), Error> {
        if !self.dials {
            self.pipe.send(Packet::Greeting(greeting.to_vec()));
            return Ok(());
        }
        let peer = self.address.clone();
        let Some(backlog) = lock(&LISTENERS).get(peer.as_ref()).and_then(Weak::upgrade) else {
            return Err(Error::Unreachable { address: peer, cause: "nothing listens".into() });
        };
        let far =
            Pipe { incoming: self.pipe.outgoing.clone(), outgoing: self.pipe.incoming.clone() };
        let knock = Box::new((far, peer.clone()));
        lock(&backlog.requests).push_back(Incoming { greeting: greeting.to_vec(), peer, knock });
        backlog.bell.ring();
        Ok(())
    }

    fn poll_start(&mut self) -> Option<Result<Answer, Refusal>> {
        let packet = if self.dials { self.pipe.receive()? } else { Packet::Greeting(Vec::new()) };
        let (addresses, cause) = ([self.address.clone(), self.address.clone()], "hung up".into());
        Some(match packet {
            Packet::Greeting(greeting) => Ok(Answer { greeting, files: Vec::new(), addresses }),
            Packet::Rejection(greeting) => Err(Refusal { greeting, cause }),
            _ => Err(Refusal { greeting: Vec::new(), cause }),
        })
    }

    fn attach(&mut self, rings: Rings) -> Result<(), Error> {
        let Rings::Carried(sides) = rings else { unreachable!("only local rings are shared") };
        self.sides = Some(sides);
        Ok(())
    }

    fn sides(&mut self) -> Option<&mut Sides> {
        self.sides.as_mut()
    }

    fn send_frame(&mut self, frame: Range<u64>) -> bool {
        let outbound = &mut self.attached().outbound;
        let bytes = outbound.available()[..(frame.end - frame.start) as usize].to_vec();
        outbound.release(bytes.len());
        self.pipe.send(Packet::Frame(bytes));
        true
    }

    fn send_status(&mut self, status: &Status) -> bool {
        self.pipe.send(Packet::Status(status.encode()));
        true
    }

    fn poll(&mut self) -> Result<Option<Event>, Fault> {
        Ok(match self.pipe.receive() {
            None => None,
            Some(Packet::Status(bytes)) => Some(Event::Status(Status::decode(&bytes)?)),
            Some(Packet::Frame(bytes)) => {
                let inbound = &mut self.attached().inbound;
                inbound
                    .space()
                    .get_mut(..bytes.len())
                    .ok_or(Fault::Corrupt)?
                    .copy_from_slice(&bytes);
                inbound.commit(bytes.len());
                Some(Event::Heard)
            }
            Some(Packet::Items(items)) => {
                self.items = items;
                Some(Event::Items)
            }
            Some(_) => return Err(Fault::PeerLost),
        })
    }

    fn send_items(&mut self, exchange: &mut Exchange) -> Result<bool, Fault> {
        if lock(&self.pipe.outgoing).packets.len() >= QUEUED_MAX {
            return Ok(false);
        }
        let mut items = vec![0; ITEMS_SIZE];
        let (len, _) = exchange.write_items(&mut items, 0);
        items.truncate(len);
        self.pipe.send(Packet::Items(items));
        Ok(true)
    }

    fn take_items(&mut self, exchange: &mut Exchange) -> Result<(), Fault> {
        exchange.read_inline_items(&std::mem::take(&mut self.items))
    }
}

static LISTENERS: Mutex<BTreeMap<String, Weak<Backlog>>> = Mutex::new(BTreeMap::new());

struct Backlog {
    requests: Mutex<VecDeque<Incoming>>,
    bell: Bell,
}

pub(super) fn listen(address: &Address) -> Result<Listening, Error> {
    let bell = Bell::new()?;
    let descriptor = bell.as_fd().try_clone_to_owned().map_err(Error::os("dup"))?;
    let backlog = Arc::new(Backlog { requests: Mutex::default(), bell });
    let mut listeners = lock(&LISTENERS);
    listeners.retain(|_, backlog| backlog.strong_count() > 0);
    if listeners.contains_key(address.as_ref()) {
        return Err(Error::AddressInUse(address.clone()));
    }
    listeners.insert(address.to_string(), Arc::downgrade(&backlog));
    let (passive, address) = (Box::new(backlog), address.clone());
    Ok(Listening { passive, descriptor, address, mode: None, greeting_max: GREETING_MAX })
}

impl Passive for Arc<Backlog> {
    fn poll(&self) -> Result<Option<Incoming>, Error> {
        let mut requests = lock(&self.requests);
        if requests.is_empty() {
            self.bell.silence();
        }
        Ok(requests.pop_front())
    }
}

impl Knock for (Pipe, Address) {
    fn open(self: Box<Self>, site: Site<'_>) -> Result<Box<dyn Wire>, Error> {
        Ok(Memory::new(self.0, self.1, false, &site))
    }

    fn reject(self: Box<Self>, greeting: &[u8]) {
        self.0.send(Packet::Rejection(greeting.to_vec()));
    }
}
