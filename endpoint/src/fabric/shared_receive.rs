//! Connected endpoints that share one receive context, and so one set of buffers.
//!
//! Each connection carries packets from the side that made it, so two peers that begin at once have
//! nothing to settle. One that breaks is made again by the next send.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr;

use ringwire_mr::Pool;
use ringwire_sys::{self as sys, fid_ep};

use super::depot::Depot;
use super::events::Event;
use super::object::Object;
use super::queues::{Queues, Registrant, is_software};
use super::{ConnectionRequest, Info, PassiveEndpoint, sockets};
use crate::carrier::{Carrier, Route, Sent};
use crate::worker::Watch;
use crate::{Address, Error, Hints};

/// Connection events cost system calls, so a busy carrier reads them only this rarely.
const POLLS_PER_EVENT_READ: u32 = 256;

struct Outgoing {
    endpoint: Object<fid_ep>,
    peer: Option<SocketAddr>,
    is_connected: bool,
}

pub(crate) struct SharedReceive {
    // In the order in which they must close.
    outgoing: HashMap<u64, Outgoing>,
    /// Oldest first.
    incoming: VecDeque<Object<fid_ep>>,
    context: Object<fid_ep>,
    depot: Depot,
    listener: PassiveEndpoint,
    bound: SocketAddr,
    requests: (OwnedFd, Watch),
    hints: Hints,
    incoming_max: usize,
    next_handle: u64,
    /// Polls until events are read.
    countdown: u32,
}

impl SharedReceive {
    /// Beyond `incoming_max` connections from peers, the oldest is closed.
    pub(crate) fn open(
        address: &Address,
        hints: &Hints,
        pool: Pool,
        incoming_max: usize,
        [completions, requests]: [Watch; 2],
    ) -> Result<(Self, SocketAddr), Error> {
        let find = || Info::find(&address.sharing_receives(), hints, true);
        let (mut info, listener) = (find()?, PassiveEndpoint::listen(find()?)?);
        let queues = Queues::open(&info, Depot::QUEUE_SIZE)?;
        info.set_queue_sizes(32, 256);
        let (domain, attr, none) = (queues.domain.as_ptr(), info.entry().rx_attr, ptr::null_mut());
        // SAFETY: the domain is open, and the attributes outlive the call.
        let context = unsafe {
            queues
                .origin()
                .open("fi_srx_context", |out| sys::fi_srx_context(domain, attr, out, none))
        }?;
        let depot = Depot::new(
            &info,
            Registrant::new(queues.clone(), &context),
            context.as_ptr(),
            pool,
            completions,
        )?;
        let bound =
            listener.address().ok_or(Error::Setting(format!("{address} has no socket address")))?;
        let descriptor = listener.descriptor()?;
        requests.arm(descriptor.as_fd())?;
        requests.signal();
        let (outgoing, incoming, next_handle, countdown) = Default::default();
        let (requests, hints) =
            ((descriptor, requests), Hints { worker: None, domain: None, ..hints.clone() });
        Ok((
            Self {
                outgoing,
                incoming,
                context,
                depot,
                listener,
                bound,
                requests,
                hints,
                incoming_max,
                next_handle,
                countdown,
            },
            bound,
        ))
    }

    fn endpoint(&self, info: &mut Info) -> Result<Object<fid_ep>, Error> {
        info.share_receives();
        info.set_queue_sizes(32, 1);
        let queues = self.depot.queues();
        let endpoint = queues.endpoint(info, true)?;
        queues.bind(&endpoint, &self.context, 0)?;
        queues.enable(&endpoint).map(|()| endpoint)
    }

    fn connect(&self, address: &Address) -> Option<Object<fid_ep>> {
        let (mut info, peer) = (
            Info::find(&address.sharing_receives(), &self.hints, false).ok()?,
            socket2::SockAddr::from(address.socket_addr()?),
        );
        let endpoint = self.endpoint(&mut info).ok()?;
        // SAFETY: the endpoint is enabled.
        (unsafe { sys::fi_connect(endpoint.as_ptr(), peer.as_ptr().cast(), ptr::null(), 0) } == 0)
            .then_some(endpoint)
    }

    fn accept(&mut self, mut request: ConnectionRequest) {
        // SAFETY: the endpoint is enabled, and was made from the request.
        let accept = |endpoint: &Object<fid_ep>| unsafe { sys::fi_accept(endpoint.as_ptr(), ptr::null(), 0) } == 0;
        if let Some(endpoint) = self.endpoint(&mut request.info).ok().filter(accept) {
            request.accepted();
            self.incoming.drain(..(self.incoming.len() + 1).saturating_sub(self.incoming_max));
            self.incoming.push_back(endpoint);
        }
    }

    fn read_events(&mut self) {
        while let Some(event) = self.depot.queues().fabric.next_event() {
            match event {
                Event::Connected { endpoint, .. } => {
                    let ours = self.outgoing.values_mut().find(|it| it.endpoint.fid() == endpoint);
                    let peer = ours.and_then(|it| {
                        it.is_connected = true;
                        it.peer
                    });
                    if is_software(&self.depot.queues().origin().provider) {
                        sockets::tame_inner(self.bound, peer.unwrap_or(self.bound));
                    }
                }
                Event::Disconnected { endpoint, .. } => {
                    self.outgoing.retain(|_, it| it.endpoint.fid() != endpoint);
                    self.incoming.retain(|it| it.fid() != endpoint);
                }
                Event::Request { .. } => {}
            }
        }
        self.countdown = POLLS_PER_EVENT_READ;
    }
}

impl Carrier for SharedReceive {
    fn packet_max(&self) -> usize {
        self.depot.packet_max
    }

    fn send(&mut self, route: &Route, parts: [&[u8]; 2]) -> Sent {
        match route.handle.get().and_then(|handle| self.outgoing.get(&handle)) {
            Some(Outgoing { endpoint, is_connected: true, .. }) => {
                // SAFETY: it has connected, and completes in the depot's queue.
                return unsafe { self.depot.send(endpoint.as_ptr(), 0, route, parts) };
            }
            Some(_) => {}
            None => {
                self.next_handle += 1;
                route.handle.set(Some(self.next_handle));
                let outgoing = self.connect(&route.address).map(|endpoint| Outgoing {
                    endpoint,
                    peer: route.address.socket_addr(),
                    is_connected: false,
                });
                self.outgoing.extend(outgoing.map(|it| (self.next_handle, it)));
            }
        }
        self.countdown = 0;
        Sent::Refused
    }

    fn forget(&mut self, route: &Route) {
        route.handle.take().and_then(|handle| self.outgoing.remove(&handle));
    }

    fn poll(&mut self, receive: &mut dyn FnMut(&[u8])) -> bool {
        let mut worked = self.depot.poll(receive);
        if self.requests.1.take_signal() {
            if let Some((request, _)) = self.listener.next_request() {
                self.accept(request);
                self.requests.1.signal();
                (worked, self.countdown) = (true, 0);
            }
            // Failing leaves it armed as it was.
            let _ = self.requests.1.arm(self.requests.0.as_fd());
        }
        match self.countdown.checked_sub(1) {
            Some(countdown) => self.countdown = countdown,
            None => self.read_events(),
        }
        worked
    }

    fn may_sleep(&mut self) -> bool {
        self.read_events();
        let events =
            self.depot.queues().descriptors().and_then(|[_, events]| self.depot.watch.arm(events));
        self.depot.may_sleep() && events.is_ok()
    }
}

impl Drop for SharedReceive {
    fn drop(&mut self) {
        self.depot.prepare_to_close();
    }
}
