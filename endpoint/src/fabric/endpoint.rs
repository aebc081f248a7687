//! A connected endpoint, and the memory that is registered for it.

use std::ffi::c_void;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;

use ringwire_mr::{Access, Memory, MrMode, Registration, RemoteWindow};
use ringwire_sys::{self as sys, fid_ep};

use super::domain::Port;
use super::object::{Object, Origin, cm_data_max, socket_address};
use super::queues::{Region, Registrant};
use super::registry::Registry;
use super::sockets;
use super::{ConnectionRequest, Domain, Domains, Info, Notice};
use crate::Error;

/// Registered bytes, for one operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
}

impl Span {
    /// # Panics
    ///
    /// If the range is not inside the registration.
    #[inline]
    pub(crate) fn new(registration: &Registration<Region>, offset: usize, len: usize) -> Self {
        let whole = registration.span();
        assert!(offset <= whole.len() && len <= whole.len() - offset);
        let start = whole.as_ptr().wrapping_byte_add(offset).cast();
        Self { start, len, descriptor: registration.descriptor() }
    }

    /// # Safety
    ///
    /// The registration is alive, and no operation or reference uses these bytes meanwhile.
    pub(crate) unsafe fn bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise; registered memory is initialised.
        unsafe { std::slice::from_raw_parts_mut(self.start.cast(), self.len) }
    }
}

/// Dropping it closes it, which ends every operation and every access by the peer.
pub(crate) struct Endpoint {
    endpoint: Object<fid_ep>,
    /// Rejecting frees a request that was never accepted, so that comes after the close.
    request: Option<ConnectionRequest>,
    port: Rc<Port>,
    registry: Rc<Registry>,
    domain: Rc<Domain>,
    pub(crate) registrant: Registrant,
}

/// The outcome of posting: whether the provider took the operation, or its error code.
type Posted = Result<bool, i32>;

fn posted(result: isize) -> Posted {
    match -result as i32 {
        0 => Ok(true),
        sys::FI_EAGAIN => Ok(false),
        code => Err(code),
    }
}

impl Endpoint {
    /// Slots below this are for transmitting.
    pub(crate) const TRANSMITS: usize = 32;
    /// This many slots after those are for receiving.
    pub(crate) const RECEIVES: usize = 8;

    pub(crate) fn open(domains: &mut Domains, info: &mut Info, link: usize) -> Result<Self, Error> {
        let (registry, domain) = domains.find_or_open(info)?;
        info.set_queue_sizes(Self::TRANSMITS, Self::RECEIVES);
        let endpoint = domain.queues.endpoint(info, true)?;
        let (port, registrant) = (
            domain.add_port(endpoint.fid(), link),
            Registrant::new(domain.queues.clone(), &endpoint),
        );
        Ok(Self { endpoint, request: None, port, registry, domain, registrant })
    }

    pub(crate) fn from_request(
        domains: &mut Domains,
        mut request: ConnectionRequest,
        link: usize,
    ) -> Result<Self, Error> {
        let mut this = Self::open(domains, &mut request.info, link)?;
        this.request = Some(request);
        Ok(this)
    }

    fn origin(&self) -> &Origin {
        self.domain.queues.origin()
    }

    pub(crate) fn raw(&self) -> *mut fid_ep {
        self.endpoint.as_ptr()
    }

    pub(crate) fn tag(&self) -> u32 {
        self.port.tag
    }

    /// Whether registrations must close before the endpoint does.
    pub(crate) fn outlives_regions(&self) -> bool {
        self.domain.queues.mr_mode.contains(MrMode::ENDPOINT)
    }

    pub(crate) fn cm_data_max(&self) -> usize {
        // SAFETY: the endpoint is open, and the value has the stated length.
        cm_data_max(|level, name, value, len| unsafe {
            sys::fi_getopt(self.raw(), level, name, value, len)
        })
    }

    /// Connects to `peer`, or else accepts the request that the endpoint was made from. Call once.
    pub(crate) fn start(&mut self, peer: Option<SocketAddr>, data: &[u8]) -> Result<(), Error> {
        assert!(data.len() <= self.cm_data_max() && peer.is_some() != self.request.is_some());
        let (origin, len, data) = (self.origin(), data.len(), data.as_ptr().cast());
        self.domain.queues.enable(&self.endpoint)?;
        // SAFETY: the endpoint is enabled, and the data fits.
        unsafe {
            match peer.map(socket2::SockAddr::from) {
                Some(peer) => origin.check(
                    "fi_connect",
                    sys::fi_connect(self.raw(), peer.as_ptr().cast(), data, len),
                ),
                None => origin.check("fi_accept", sys::fi_accept(self.raw(), data, len)),
            }?;
        }
        self.request.take().into_iter().for_each(ConnectionRequest::accepted);
        self.domain.set_connecting(&self.port, true);
        Ok(())
    }

    /// This side's address and the peer's, once connected.
    pub(crate) fn addresses(&self) -> [Option<SocketAddr>; 2] {
        // SAFETY: the endpoint is open.
        [sys::fi_getname, sys::fi_getpeer]
            .map(|get| unsafe { socket_address(|to, len| get(self.raw(), to, len)) })
    }

    /// Those of its completion queue and its event queue.
    pub(crate) fn descriptors(&self) -> Result<[std::os::fd::BorrowedFd<'_>; 2], Error> {
        self.domain.descriptors()
    }

    /// Keeps a connected tcp socket from the programs that this one starts.
    pub(crate) fn close_on_exec(&self) {
        if let ([Some(local), Some(peer)], true) = (self.addresses(), self.domain.is_software()) {
            sockets::tame(local, Some(peer), rustix::net::SocketType::STREAM);
        }
    }

    /// How many times it has registered memory.
    pub(crate) fn registrations(&self) -> u64 {
        self.registrant.registrations.get()
    }

    /// Whether closing a registration ends the peer's accesses at once, as only a device does.
    pub(crate) fn can_revoke(&self) -> bool {
        self.origin().provider == "verbs" && !self.domain.queues.is_iwarp
    }

    /// Part of a region, which is registered if this is its first use in the domain.
    pub(crate) fn span_in(
        &self,
        region: &Arc<ringwire_mr::Region>,
        bytes: NonNull<[u8]>,
    ) -> Result<Span, Error> {
        let needs_descriptor = self.domain.queues.mr_mode.contains(MrMode::LOCAL);
        let descriptor = if needs_descriptor {
            self.registry.descriptor(&self.registrant, region)?
        } else {
            ptr::null_mut()
        };
        Ok(Span { start: bytes.as_ptr().cast(), len: bytes.len(), descriptor })
    }

    #[inline]
    pub(crate) fn next_notice(&self) -> Option<Notice> {
        self.port.notices.borrow_mut().pop_front()
    }

    /// # Safety
    ///
    /// As for [`Registration::new`].
    pub(crate) unsafe fn register_memory(
        &self,
        memory: Arc<dyn Memory>,
        access: Access,
    ) -> Result<Registration<Region>, Error> {
        // SAFETY: the caller's promise.
        unsafe { Registration::new(&self.registrant, memory, access) }
    }

    /// # Safety
    ///
    /// The endpoint has connected, and the slot is free. The bytes stay alive, and nothing else uses
    /// them, until the slot's notice or the endpoint's close.
    #[inline]
    pub(crate) unsafe fn receive(&self, slot: usize, into: Span) -> Posted {
        let context = self.port.context(slot);
        // SAFETY: the caller's promise.
        posted(unsafe {
            sys::fi_recv(self.raw(), into.start, into.len, into.descriptor, 0, context)
        })
    }

    /// # Safety
    ///
    /// As for `receive`, except that others may read the bytes.
    #[inline]
    pub(crate) unsafe fn send(&self, slot: usize, from: Span, data: Option<u32>) -> Posted {
        let (Span { start, len, descriptor }, context) = (from, self.port.context(slot));
        // SAFETY: the caller's promise.
        posted(unsafe {
            match data {
                None => sys::fi_send(self.raw(), start, len, descriptor, 0, context),
                Some(data) => {
                    sys::fi_senddata(self.raw(), start, len, descriptor, data.into(), 0, context)
                }
            }
        })
    }

    /// Writes to `target`, and tells the peer's endpoint with `tag` of it by `data`.
    ///
    /// # Safety
    ///
    /// As for `send`.
    #[inline]
    pub(crate) unsafe fn write(
        &self,
        slot: usize,
        from: Span,
        target: RemoteWindow,
        (tag, data): (u32, u32),
    ) -> Posted {
        let (Span { start, len, descriptor }, context) = (from, self.port.context(slot));
        // verbs keeps only the low half, and needs no tag.
        let (data, RemoteWindow { address, key }) =
            (u64::from(tag) << 32 | u64::from(data), target);
        // SAFETY: the caller's promise.
        posted(unsafe {
            sys::fi_writedata(self.raw(), start, len, descriptor, data, 0, address, key, context)
        })
    }

    /// Writes to the peer's memory, or else reads from it, without telling the peer.
    ///
    /// # Safety
    ///
    /// As for `send`, or else `receive`.
    pub(crate) unsafe fn access(
        &self,
        slot: usize,
        local: Span,
        remote: RemoteWindow,
        write: bool,
    ) -> Posted {
        let (Span { start, len, descriptor }, context) = (local, self.port.context(slot));
        let RemoteWindow { address, key } = remote;
        // SAFETY: the caller's promise.
        posted(unsafe {
            match write {
                true => sys::fi_write(self.raw(), start, len, descriptor, 0, address, key, context),
                false => sys::fi_read(self.raw(), start, len, descriptor, 0, address, key, context),
            }
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.domain.close_port(&self.port);
    }
}
