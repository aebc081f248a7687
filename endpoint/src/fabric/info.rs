//! Asking libfabric which provider can serve an address.

use std::ffi::{CStr, CString, c_char, c_void};
use std::net::SocketAddr;
use std::ptr::{self, NonNull};

use ringwire_mr::MrMode;
use ringwire_sys::{self as sys, Library, fi_info};

use super::discovery::{EndpointType, survey};
use super::object::{DESCRIPTORS_PER_CALL, Origin, socket_address};
use crate::{Address, Capabilities, Error, Hints, Mode};

/// A list of `fi_info` that libfabric allocated. Its methods are about the first entry.
#[derive(Debug)]
pub(crate) struct Info {
    raw: NonNull<fi_info>,
    library: &'static Library,
}

// SAFETY: it is plain data that nothing else points to.
unsafe impl Send for Info {}

impl Info {
    /// # Safety
    ///
    /// `raw` is null, or a list from `library` that the caller owns.
    pub(super) unsafe fn own(raw: *mut fi_info, library: &'static Library) -> Option<Self> {
        NonNull::new(raw).map(|raw| Self { raw, library })
    }

    /// Finds a connected endpoint that listens on, or else connects to, a numeric `address`.
    pub(crate) fn find(address: &Address, hints: &Hints, listen: bool) -> Result<Self, Error> {
        let find = |address: &Address| Self::find_connected(address, hints, listen);
        if listen { Self::find_to_bind(address, find) } else { find(address) }
    }

    /// verbs tries the port as part of the search, and does not say that this is what failed.
    fn find_to_bind(
        address: &Address,
        find: impl Fn(&Address) -> Result<Self, Error>,
    ) -> Result<Self, Error> {
        let any_port = address.socket_addr().map(|it| address.at(SocketAddr::new(it.ip(), 0)));
        find(address).map_err(|error| match any_port.map(|address| find(&address)) {
            Some(Ok(_)) => Error::AddressInUse(address.clone()),
            _ => error,
        })
    }

    fn find_connected(address: &Address, hints: &Hints, listen: bool) -> Result<Self, Error> {
        let (mut wanted, mut order) =
            (hints.capabilities | Capabilities::MESSAGES, sys::FI_ORDER_SAS);
        if hints.mode.or(address.mode()) == Some(Mode::Rdma) {
            wanted |= Capabilities::ONE_SIDED;
            order |= sys::FI_ORDER_SAW | sys::FI_ORDER_WAW;
        }
        Self::choose(address, hints, EndpointType::Connected, wanted, |query| {
            // SAFETY: the entry and its attributes are ours.
            unsafe {
                let raw = query.raw.as_mut();
                (*raw.tx_attr).msg_order = order;
                (*raw.rx_attr).msg_order = order;
                (*raw.domain_attr).cq_data_size = 4;
            }
            if address.shares_receives() {
                query.share_receives();
            }
            query.search_at(address.socket_addr()?, if listen { sys::FI_SOURCE } else { 0 })
        })
    }

    /// Finds an endpoint with an address vector, which assumes no ordering. It is bound to `address`
    /// if that is numeric; else to `service`, or wherever the provider likes.
    pub(crate) fn find_unconnected(
        address: &Address,
        hints: &Hints,
        kind: EndpointType,
        service: Option<&str>,
    ) -> Result<Self, Error> {
        let mut hints = hints.clone();
        let mut socket = address.socket_addr();
        if let Some(host) = socket.take_if(|_| {
            kind == EndpointType::Datagram
                && address.provider() == "verbs"
                && !hints.capabilities.contains(Capabilities::MULTICAST)
        }) {
            // Its datagrams have no IP addresses, so the host only chooses the device.
            let device =
                Self::find(&address.at(SocketAddr::new(host.ip(), 0)), &Hints::default(), true)?
                    .domain();
            hints.domain.get_or_insert(format!("{device}-dgram"));
        }
        let wanted = hints.capabilities | Capabilities::MESSAGES;
        Self::find_to_bind(address, |address| {
            Self::choose(address, &hints, kind, wanted, |query| {
                if kind == EndpointType::Datagram {
                    query.allow_prefix();
                }
                match socket.and(address.socket_addr()) {
                    Some(socket) => query.search_at(socket, sys::FI_SOURCE),
                    None => query.search(
                        [None, service],
                        if service.is_some() { sys::FI_SOURCE } else { 0 },
                    ),
                }
            })
        })
    }

    /// Has `search` try each provider that the address and the hints allow.
    fn choose(
        address: &Address,
        hints: &Hints,
        kind: EndpointType,
        wanted: Capabilities,
        search: impl Fn(&mut Self) -> Option<Self>,
    ) -> Result<Self, Error> {
        let (library, is_layered) = (Library::get()?, kind == EndpointType::Connectionless);
        let providers = match (&hints.provider, address.provider()) {
            (Some(provider), _) => vec![provider.as_str()],
            // In 1.17 `net` is the provider that later became `tcp`, and the old one scales badly.
            (None, "tcp")
                if library.version == (1, 17) && !address.as_ref().starts_with("ofi+") =>
            {
                vec!["net", if is_layered { "tcp;ofi_rxm" } else { "tcp" }]
            }
            (None, "verbs") if is_layered => vec!["verbs;ofi_rxm"],
            (None, provider) => vec![provider],
        };
        for provider in &providers {
            let mut query = Self::blank(library);
            query.ask_for(kind, wanted);
            query.ask_for_names(provider, hints.domain.as_deref())?;
            // tcp answers with the address's interface, whichever was asked for.
            if let Some(found) = search(&mut query)
                .filter(|it| hints.domain.as_ref().is_none_or(|name| *name == it.domain()))
            {
                return Ok(found);
            }
        }
        sys::spare_descriptors(DESCRIPTORS_PER_CALL).map_err(Error::os("fi_getinfo"))?;
        let names: Vec<_> = wanted.iter_names().map(|(name, _)| name).collect();
        let sharing = if address.shares_receives() { " and shared receive" } else { "" };
        let domain = hints.domain.as_ref().map_or(String::new(), |name| format!(" on {name}"));
        let here = survey(|_| false)?;
        let offers = here.iter().flat_map(|it| it.offers.iter().map(|offer| (&it.name, offer)));
        let (same, others): (Vec<_>, Vec<_>) = offers
            .filter(|(_, it)| it.capabilities.contains(wanted))
            .filter(|(_, it)| it.has_shared_receive || sharing.is_empty())
            .partition(|(_, it)| it.endpoint_type == kind);
        let offered_by = match same.is_empty() {
            true => {
                others.iter().map(|(name, it)| format!("{name} ({})", it.endpoint_type)).collect()
            }
            false => same.into_iter().map(|(name, _)| name.clone()).collect(),
        };
        Err(Error::NoProvider {
            provider: providers.join(" or "),
            wanted: format!(
                "{kind} endpoints with {}{sharing} for {}{domain}",
                names.join(", "),
                address.site()
            ),
            offered_by,
        })
    }

    /// Hints that rule out only what ringwire cannot obey.
    pub(super) fn blank(library: &'static Library) -> Self {
        // SAFETY: duplicating null allocates an empty `fi_info` with all its attributes.
        unsafe {
            let info =
                Self::own((library.fi_dupinfo)(ptr::null()), library).expect("out of memory");
            let raw = &mut *info.as_ptr();
            raw.mode = sys::FI_CONTEXT | sys::FI_CONTEXT2 | sys::FI_RX_CQ_DATA;
            (*raw.domain_attr).mr_mode = MrMode::all().bits() as _;
            info
        }
    }

    fn ask_for(&mut self, kind: EndpointType, wanted: Capabilities) {
        // SAFETY: the entry and its attributes are ours.
        unsafe {
            let raw = self.raw.as_mut();
            raw.caps = wanted.bits();
            (*raw.ep_attr).type_ = kind.code();
            (*raw.domain_attr).threading = sys::FI_THREAD_DOMAIN;
        }
    }

    pub(super) fn allow_prefix(&mut self) {
        // SAFETY: the entry is ours.
        unsafe { self.raw.as_mut() }.mode |= sys::FI_MSG_PREFIX;
    }

    pub(super) fn share_receives(&mut self) {
        // SAFETY: the entry and its attributes are ours.
        unsafe { (*self.entry().ep_attr).rx_ctx_cnt = sys::FI_SHARED_CONTEXT as usize };
    }

    fn ask_for_names(&mut self, provider: &str, domain: Option<&str>) -> Result<(), Error> {
        let duplicate = |name: &str| match CString::new(name) {
            // SAFETY: a C string. `fi_freeinfo` frees the copy.
            Ok(name) => Ok(unsafe { libc::strdup(name.as_ptr()) }),
            Err(_) => Err(Error::Setting(format!("the hint {name:?} has a NUL in it; remove it"))),
        };
        // SAFETY: the entry and its attributes are ours, and both names are still null.
        unsafe {
            (*self.entry().fabric_attr).prov_name = duplicate(provider)?;
            (*self.entry().domain_attr).name = domain.map_or(Ok(ptr::null_mut()), duplicate)?;
        }
        Ok(())
    }

    fn search_at(&mut self, socket: SocketAddr, flags: u64) -> Option<Self> {
        // SAFETY: the entry is ours.
        unsafe { self.raw.as_mut() }.addr_format =
            if socket.is_ipv4() { sys::FI_SOCKADDR_IN } else { sys::FI_SOCKADDR_IN6 };
        let host = match socket {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => format!("{}%{}", v6.ip(), v6.scope_id()),
            _ => socket.ip().to_string(),
        };
        self.search([Some(&host), Some(&socket.port().to_string())], flags)
    }

    /// `names` are the node and the service.
    pub(super) fn search(&self, names: [Option<&str>; 2], flags: u64) -> Option<Self> {
        let names =
            names.map(|name| name.map(|it| CString::new(it).expect("addresses have no NUL")));
        let [node, service] =
            names.each_ref().map(|name| name.as_ref().map_or(ptr::null(), |it| it.as_ptr()));
        let mut found = ptr::null_mut();
        // SAFETY: the strings and hints outlive the call, and its result is ours.
        unsafe {
            let getinfo = self.library.fi_getinfo;
            let result = getinfo(sys::API_VERSION, node, service, flags, self.as_ptr(), &mut found);
            (result == 0).then(|| Self::own(found, self.library))?
        }
    }

    /// A copy of each entry of the list.
    pub(super) fn each(&self) -> impl Iterator<Item = Self> {
        // SAFETY: the list owns every entry, and each copy is ours.
        unsafe {
            let entries = std::iter::successors(Some(self.entry()), |entry| entry.next.as_ref());
            entries.filter_map(|entry| Self::own((self.library.fi_dupinfo)(entry), self.library))
        }
    }

    pub(super) fn as_ptr(&self) -> *mut fi_info {
        self.raw.as_ptr()
    }

    pub(super) fn entry(&self) -> &fi_info {
        // SAFETY: the list is ours.
        unsafe { self.raw.as_ref() }
    }

    pub(super) fn domain_attr(&self) -> &sys::fi_domain_attr {
        // SAFETY: every entry has its attributes.
        unsafe { &*self.entry().domain_attr }
    }

    pub(super) fn endpoint_attr(&self) -> &sys::fi_ep_attr {
        // SAFETY: every entry has its attributes.
        unsafe { &*self.entry().ep_attr }
    }

    fn transmit_attr(&self) -> &sys::fi_tx_attr {
        // SAFETY: every entry has its attributes.
        unsafe { &*self.entry().tx_attr }
    }

    pub(super) fn inject_size(&self) -> usize {
        self.transmit_attr().inject_size
    }

    pub(super) fn ordering(&self) -> u64 {
        self.transmit_attr().msg_order
    }

    pub(super) fn receive_queue_size(&self) -> usize {
        // SAFETY: every entry has its attributes.
        unsafe { (*self.entry().rx_attr).size }
    }

    /// The provider's bytes before what is sent, and before what is received.
    pub(super) fn prefix_sizes(&self) -> [usize; 2] {
        let size = self.endpoint_attr().msg_prefix_size
            * usize::from(self.entry().mode & sys::FI_MSG_PREFIX != 0);
        // verbs asks for one both ways, and would send it.
        [if self.provider() == "verbs" { 0 } else { size }, size]
    }

    pub(super) fn has_socket_addresses(&self) -> bool {
        [sys::FI_SOCKADDR, sys::FI_SOCKADDR_IN, sys::FI_SOCKADDR_IN6]
            .contains(&self.entry().addr_format)
    }

    pub(super) fn source(&self) -> Option<SocketAddr> {
        // SAFETY: an entry's addresses have the stated lengths.
        unsafe { address_at(self.entry().src_addr, self.entry().src_addrlen) }
    }

    pub(super) fn origin(&self) -> Origin {
        Origin { library: self.library, provider: self.provider() }
    }

    pub(crate) fn provider(&self) -> String {
        // SAFETY: every entry has its attributes, whose names are C strings or null.
        unsafe { text((*self.entry().fabric_attr).prov_name) }
    }

    pub(crate) fn domain(&self) -> String {
        // SAFETY: as in `provider`.
        unsafe { text(self.domain_attr().name) }
    }

    pub(crate) fn capabilities(&self) -> Capabilities {
        Capabilities::from_bits_truncate(self.entry().caps)
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.endpoint_attr().protocol == sys::FI_PROTO_IWARP
    }

    /// Whether a remote write with data takes one of the target's posted receives.
    pub(super) fn writes_take_receives(&self) -> bool {
        // SAFETY: every entry has its attributes.
        (self.entry().mode | unsafe { (*self.entry().rx_attr).mode }) & sys::FI_RX_CQ_DATA != 0
    }

    pub(super) fn set_queue_sizes(&mut self, transmit: usize, receive: usize) {
        // SAFETY: the entry and its attributes are ours.
        unsafe {
            (*self.entry().tx_attr).size = transmit;
            (*self.entry().rx_attr).size = receive;
        }
    }

    pub(crate) fn destination(&self) -> Option<SocketAddr> {
        // SAFETY: an entry's addresses have the stated lengths.
        unsafe { address_at(self.entry().dest_addr, self.entry().dest_addrlen) }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        unsafe { (self.library.fi_freeinfo)(self.as_ptr()) }
    }
}

/// # Safety
///
/// `address` is null or has `size` bytes.
pub(super) unsafe fn address_at(address: *const c_void, size: usize) -> Option<SocketAddr> {
    let address = NonNull::new(address.cast_mut())?;
    // SAFETY: no more is copied than there is, or than fits.
    unsafe {
        socket_address(|storage, len| {
            *len = size.min(*len);
            ptr::copy_nonoverlapping(address.as_ptr().cast::<u8>(), storage.cast(), *len);
            0
        })
    }
}

/// # Safety
///
/// `name` is a C string or null.
unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}
