//! `tcp://`, `verbs://` and `ofi+PROVIDER://`: making connections with libfabric.

mod flights;
mod transport;

use std::ffi::c_void;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::task::Waker;

use ringwire_mr::RemoteWindow;
use ringwire_ring::{Consumer, Fault};

use self::transport::Transport;
use super::{
    Answer, Description, Event, Incoming, Knock, Listening, Opener, Passive, Refusal, Rings, Sides,
    Wire,
};
use crate::bulk::{Device, Exchange, Piece};
use crate::fabric::{ConnectionRequest, Endpoint, Info, Notice, PassiveEndpoint};
use crate::protocol::Status;
use crate::worker::Site;
use crate::{Address, Error, Hints, Mode};

struct Fabric {
    // Declared first: the memory in `transport` must outlast the endpoint's operations.
    endpoint: Endpoint,
    transport: Option<Transport>,
    description: Description,
    peer: Address,
    dials: Option<SocketAddr>,
    waker: Waker,
}

fn mode(address: &Address, hints: &Hints) -> Mode {
    hints.mode.or(address.mode()).expect("a fabric address implies a mode")
}

fn describe(info: &Info, mode: Mode) -> Description {
    Description {
        provider: info.provider(),
        domain: Some(info.domain()),
        mode: Some(mode),
        capabilities: info.capabilities(),
        greeting_max: 0,
    }
}

pub(super) fn dial(address: &Address, hints: &Hints) -> Result<Opener, Error> {
    let mut info = Info::find(address, hints, false)?;
    let (description, peer) = (describe(&info, mode(address, hints)), address.clone());
    Ok(Box::new(move |site| {
        let endpoint = Endpoint::open(site.domains, &mut info, site.link)?;
        let (dials, waker) = (peer.socket_addr(), site.waker.clone());
        Ok(Box::new(Fabric { endpoint, transport: None, description, peer, dials, waker }))
    }))
}

impl Fabric {
    fn parts(&mut self) -> (&mut Transport, &Endpoint) {
        (self.transport.as_mut().expect("the wire has its rings"), &self.endpoint)
    }
}

impl Wire for Fabric {
    fn description(&self) -> Description {
        Description { greeting_max: self.endpoint.cm_data_max(), ..self.description.clone() }
    }

    fn raw_handle(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.endpoint.raw().cast())
    }

    fn queue_descriptors(&self) -> Result<Option<[OwnedFd; 2]>, Error> {
        let [completions, events] = self
            .endpoint
            .descriptors()?
            .map(|it| it.try_clone_to_owned().map_err(Error::os("dup")));
        Ok(Some([completions?, events?]))
    }

    fn start(&mut self, greeting: &[u8], _: Vec<OwnedFd>) -> Result<(), Error> {
        self.endpoint.start(self.dials, greeting).map_err(|error| match error {
            Error::Fabric { call: "fi_connect" | "fi_accept", description, .. } => {
                Error::Unreachable { address: self.peer.clone(), cause: description }
            }
            error => error,
        })
    }

    fn poll_start(&mut self) -> Option<Result<Answer, Refusal>> {
        match self.endpoint.next_notice()? {
            Notice::Connected(greeting) => {
                self.endpoint.close_on_exec();
                // A peer that has already hung up leaves no address to ask for.
                let known =
                    |socket: Option<_>| socket.map_or(self.peer.clone(), |it| self.peer.at(it));
                Some(Ok(Answer {
                    greeting,
                    files: Vec::new(),
                    addresses: self.endpoint.addresses().map(known),
                }))
            }
            Notice::Disconnected { cause, data } => Some(Err(Refusal { greeting: data, cause })),
            _ => self.poll_start(),
        }
    }

    fn attach(&mut self, rings: Rings) -> Result<(), Error> {
        let Rings::Carried(sides) = rings else { unreachable!("only local rings are shared") };
        let mode = self.description.mode.expect("a fabric wire has a mode");
        self.transport = Some(Transport::new(&self.endpoint, mode, sides, self.waker.clone())?);
        Ok(())
    }

    fn sides(&mut self) -> Option<&mut Sides> {
        self.transport.as_mut().map(|transport| &mut transport.sides)
    }

    fn replace_outbound(&mut self, outbound: Consumer) -> Result<(), Error> {
        let (transport, endpoint) = self.parts();
        transport.replace_outbound(endpoint, outbound)
    }

    fn send_frame(&mut self, frame: Range<u64>) -> bool {
        let (transport, endpoint) = self.parts();
        transport.send_frame(endpoint, frame)
    }

    fn send_status(&mut self, status: &Status) -> bool {
        let (transport, endpoint) = self.parts();
        transport.send_status(endpoint, status)
    }

    fn poll(&mut self) -> Result<Option<Event>, Fault> {
        let (transport, endpoint) = self.parts();
        transport.poll(endpoint)
    }

    fn send_items(&mut self, exchange: &mut Exchange) -> Result<bool, Fault> {
        let (transport, endpoint) = self.parts();
        transport.send_items(endpoint, exchange)
    }

    fn take_items(&mut self, exchange: &mut Exchange) -> Result<(), Fault> {
        self.parts().0.take_items(exchange)
    }

    fn device(&mut self) -> Option<&mut dyn Device> {
        Some(self)
    }
}

impl Device for Fabric {
    fn prepare(&mut self, piece: &Piece) -> bool {
        self.endpoint.span_in(piece.region(), piece.bytes()).is_ok()
    }

    fn registrations(&self) -> u64 {
        self.endpoint.registrations()
    }

    fn is_one_sided(&self) -> bool {
        self.description.mode == Some(Mode::Rdma) && self.endpoint.can_revoke()
    }

    fn expose(&mut self, grant: u64, piece: &Piece, writable: bool) -> Option<RemoteWindow> {
        let (transport, endpoint) = self.parts();
        transport.expose(endpoint, grant, piece, writable)
    }

    fn withdraw(&mut self, grant: u64) {
        self.parts().0.withdraw(grant);
    }

    fn access(&mut self, operation: u64, piece: Piece, remote: RemoteWindow, write: bool) -> bool {
        let (transport, endpoint) = self.parts();
        transport.access(endpoint, operation, piece, remote, write)
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if let Some(transport) =
            self.transport.as_mut().filter(|_| self.endpoint.outlives_regions())
        {
            transport.close_regions();
        }
    }
}

struct Listener {
    endpoint: PassiveEndpoint,
    address: Address,
    mode: Mode,
}

pub(super) fn listen(address: &Address, hints: &Hints) -> Result<Listening, Error> {
    let info = Info::find(address, hints, true)?;
    let endpoint = PassiveEndpoint::listen(info).map_err(|error| match error {
        Error::Fabric { code: libc::EADDRINUSE, .. } => Error::AddressInUse(address.clone()),
        error => error,
    })?;
    let mode = mode(address, hints);
    let address = endpoint.address().map_or(address.clone(), |bound| address.at(bound));
    Ok(Listening {
        descriptor: endpoint.descriptor()?,
        greeting_max: endpoint.cm_data_max(),
        passive: Box::new(Listener { endpoint, address: address.clone(), mode }),
        address,
        mode: Some(mode),
    })
}

impl Passive for Listener {
    fn poll(&self) -> Result<Option<Incoming>, Error> {
        let request = self.endpoint.next_request();
        if request.is_none() {
            // A provider that cannot accept says nothing, and leaves its descriptor readable.
            ringwire_sys::spare_descriptors(1).map_err(Error::os("accept"))?;
        }
        Ok(request.map(|(request, greeting)| {
            let peer =
                request.info.destination().map_or(self.address.clone(), |it| self.address.at(it));
            Incoming { greeting, peer: peer.clone(), knock: Box::new((request, peer, self.mode)) }
        }))
    }
}

impl Knock for (ConnectionRequest, Address, Mode) {
    fn open(self: Box<Self>, site: Site<'_>) -> Result<Box<dyn Wire>, Error> {
        let (request, peer, mode) = *self;
        let (description, waker) = (describe(&request.info, mode), site.waker.clone());
        let endpoint = Endpoint::from_request(site.domains, request, site.link)?;
        Ok(Box::new(Fabric { endpoint, transport: None, description, peer, dials: None, waker }))
    }

    fn reject(mut self: Box<Self>, greeting: &[u8]) {
        self.0.reject(greeting);
    }
}
