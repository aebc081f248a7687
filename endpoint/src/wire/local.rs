//! `local://`: both processes map the same rings, so this wire carries no bytes. Its socket passes
//! the rings, then heartbeats, and wake-ups for a side that waits on a descriptor.

use ringwire_sync::Mutex;
use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::task::Wake;

use ringwire_ring::{Fault, Ring, Side};
use rustix::event::epoll;
use rustix::io::Errno;

use super::lane::Lanes;
use super::socket::Socket;
use super::{
    Answer, Description, Event, GREETING_MAX, Incoming, Knock, Listening, Opener, Passive, Refusal,
    Rings, Sides, Wire,
};
use crate::bulk::Exchange;
use crate::protocol::Status;
use crate::worker::{Site, Watch};
use crate::{Address, Error, lock};

const GREETING: u8 = 1;
const REJECTION: u8 = 2;
/// Both a heartbeat and a wake-up.
const NUDGE: u8 = 3;
/// Passes the files of the speaker's lane.
const LANE: u8 = 4;

/// Clients that have connected and said nothing yet. Beyond this many, the oldest is dropped.
const SILENT_MAX: usize = 128;

struct Local {
    watch: Watch,
    socket: Arc<Socket>,
    address: Address,
    /// The name to connect to, unless this side accepts.
    dials: Option<String>,
    /// Outbound and inbound.
    rings: Option<[Ring; 2]>,
    lanes: Lanes,
    /// The peer has hung up. Its lane may still hold items.
    hung_up: bool,
}

pub(super) fn dial(address: &Address, name: &str) -> Result<Opener, Error> {
    let (socket, address, name) =
        (Socket::new().map_err(Error::os("socket"))?, address.clone(), name.into());
    Ok(Box::new(move |site| Ok(Local::new(socket, address, Some(name), &site))))
}

impl Local {
    fn new(socket: Socket, address: Address, dials: Option<String>, site: &Site<'_>) -> Box<Self> {
        let socket = Arc::new(socket);
        let lanes = Lanes::new(Arc::new(Relay(Arc::downgrade(&socket))).into());
        Box::new(Self {
            watch: site.watch(),
            socket,
            address,
            dials,
            rings: None,
            lanes,
            hung_up: false,
        })
    }

    fn answer(&self, greeting: Vec<u8>, files: Vec<OwnedFd>) -> Answer {
        Answer { greeting, files, addresses: [self.address.clone(), self.address.clone()] }
    }
}

impl Wire for Local {
    fn description(&self) -> Description {
        Description::without_fabric("local")
    }

    fn start(&mut self, greeting: &[u8], files: Vec<OwnedFd>) -> Result<(), Error> {
        let connected = self.dials.as_ref().map_or(Ok(()), |name| self.socket.connect(name));
        connected.and_then(|()| self.socket.send(GREETING, greeting, &files)).map_err(|cause| {
            Error::Unreachable { address: self.address.clone(), cause: cause.to_string() }
        })?;
        self.watch.arm(self.socket.0.as_fd())
    }

    fn poll_start(&mut self) -> Option<Result<Answer, Refusal>> {
        if self.dials.is_none() {
            return Some(Ok(self.answer(Vec::new(), Vec::new())));
        }
        let (mut bytes, mut files) = ([0; GREETING_MAX], Vec::new());
        Some(match self.socket.receive(&mut bytes, &mut files) {
            Ok((GREETING, len)) => Ok(self.answer(bytes[..len].to_vec(), files)),
            Ok((_, len)) => {
                Err(Refusal { greeting: bytes[..len].to_vec(), cause: "hung up".into() })
            }
            Err(Errno::AGAIN) => return None,
            Err(cause) => {
                let cause = Error::os("recvmsg")(cause).to_string();
                Err(Refusal { greeting: Vec::new(), cause })
            }
        })
    }

    fn attach(&mut self, rings: Rings) -> Result<(), Error> {
        let Rings::Shared { outbound, inbound } = rings else {
            unreachable!("local rings are shared")
        };
        outbound.set_waker(Side::Consumer, &self.lanes.relay);
        inbound.set_waker(Side::Producer, &self.lanes.relay);
        self.rings = Some([outbound, inbound]);
        self.watch.signal();
        Ok(())
    }

    fn sides(&mut self) -> Option<&mut Sides> {
        None
    }

    fn send_frame(&mut self, _: Range<u64>) -> bool {
        unreachable!("a shared ring needs no frames")
    }

    fn send_status(&mut self, _: &Status) -> bool {
        // A full socket holds enough signs of life, and a broken one shows in `poll`.
        let _ = self.socket.send(NUDGE, &[], &[]);
        true
    }

    fn poll(&mut self) -> Result<Option<Event>, Fault> {
        if self.lanes.has_items()? {
            return Ok(Some(Event::Items));
        } else if self.hung_up {
            return Err(Fault::PeerLost);
        } else if !self.watch.take_signal() {
            return Ok(None);
        }
        let mut files = Vec::new();
        match self.socket.receive(&mut [], &mut files) {
            Ok((LANE, _)) => self.lanes.join(&files)?,
            Ok(_) => {}
            Err(Errno::AGAIN) => return Ok(None),
            Err(Errno::MFILE) => return Err(Fault::Resources),
            // A peer that closes with nudges unread resets the socket, ahead of what it had sent.
            Err(Errno::CONNRESET) => {}
            Err(_) => self.hung_up = true,
        }
        if let Some([outbound, inbound]) = &self.rings {
            outbound.relay(Side::Producer);
            inbound.relay(Side::Consumer);
        }
        self.watch.signal();
        Ok(Some(if self.hung_up || !files.is_empty() { Event::Heard } else { Event::Nudged }))
    }

    fn arm(&mut self) {
        self.lanes.arm();
    }

    fn send_items(&mut self, exchange: &mut Exchange) -> Result<bool, Fault> {
        self.lanes.send(exchange, |files| match self.socket.send(LANE, &[], files) {
            Ok(()) => Ok(true),
            Err(Errno::AGAIN) => self
                .watch
                .arm_for_room(self.socket.0.as_fd())
                .map(|()| false)
                .map_err(|_| Fault::Resources),
            // What the peer said before it hung up is still to be read.
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(false),
            Err(_) => Err(Fault::Resources),
        })
    }

    fn take_items(&mut self, exchange: &mut Exchange) -> Result<(), Fault> {
        self.lanes.take(exchange)
    }
}

/// Wakes a side of a ring that is in the peer's process.
struct Relay(Weak<Socket>);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        // A full socket wakes the peer as well as one more packet would.
        let _ = self.0.upgrade().map(|socket| socket.send(NUDGE, &[], &[]));
    }
}

struct Listener {
    socket: Socket,
    poller: OwnedFd,
    silent: Mutex<VecDeque<Socket>>,
    address: Address,
}

pub(super) fn listen(address: &Address, name: &str) -> Result<Listening, Error> {
    let socket = Socket::new().map_err(Error::os("socket"))?;
    socket.listen(name).map_err(|cause| match cause {
        Errno::ADDRINUSE => Error::AddressInUse(address.clone()),
        cause => Error::os("bind")(cause),
    })?;
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(Error::os("epoll_create"))?;
    let descriptor = poller.try_clone().map_err(Error::os("dup"))?;
    let listener = Listener { socket, poller, silent: Mutex::default(), address: address.clone() };
    listener.wait_on(&listener.socket)?;
    let (passive, address) = (Box::new(listener), address.clone());
    Ok(Listening { passive, descriptor, address, mode: None, greeting_max: GREETING_MAX })
}

impl Listener {
    fn wait_on(&self, socket: &Socket) -> Result<(), Error> {
        epoll::add(&self.poller, &socket.0, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(Error::os("epoll_ctl"))
    }

    /// Reads a client's greeting, or puts it among the `silent`.
    fn hear(
        &self,
        socket: Socket,
        silent: &mut VecDeque<Socket>,
    ) -> Result<Option<Incoming>, Error> {
        let mut bytes = [0; GREETING_MAX];
        match socket.receive(&mut bytes, &mut Vec::new()) {
            Ok((_, len)) => {
                let (greeting, peer) = (bytes[..len].to_vec(), self.address.clone());
                return Ok(Some(Incoming {
                    greeting,
                    knock: Box::new((socket, peer.clone())),
                    peer,
                }));
            }
            Err(Errno::AGAIN) => {
                self.wait_on(&socket)?;
                silent.truncate(SILENT_MAX - 1);
                silent.push_front(socket);
            }
            Err(_) => {}
        }
        Ok(None)
    }
}

impl Passive for Listener {
    fn poll(&self) -> Result<Option<Incoming>, Error> {
        let silent = &mut *lock(&self.silent);
        let waiting = silent.len();
        // Bounded, so that a flood cannot hold the caller; the descriptor then stays readable.
        for turn in 0..waiting + SILENT_MAX {
            let socket = match (turn < waiting).then(|| silent.pop_back()).flatten() {
                Some(socket) => {
                    epoll::delete(&self.poller, &socket.0).map_err(Error::os("epoll_ctl"))?;
                    socket
                }
                None => match self.socket.accept() {
                    Ok(socket) if socket.peer_is_this_user() => socket,
                    Ok(_) | Err(Errno::CONNABORTED) => continue,
                    Err(Errno::AGAIN) => break,
                    Err(cause) => return Err(Error::os("accept")(cause)),
                },
            };
            if let Some(incoming) = self.hear(socket, silent)? {
                return Ok(Some(incoming));
            }
        }
        Ok(None)
    }
}

impl Knock for (Socket, Address) {
    fn open(self: Box<Self>, site: Site<'_>) -> Result<Box<dyn Wire>, Error> {
        Ok(Local::new(self.0, self.1, None, &site))
    }

    fn reject(self: Box<Self>, greeting: &[u8]) {
        // A client that has gone needs no answer.
        let _ = self.0.send(REJECTION, greeting, &[]);
    }
}
