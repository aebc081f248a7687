//! Asking libfabric which provider can serve an address.

use std::ffi::{CStr, CString, c_char, c_void};
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, NonNull};

use ringwire_mr::MrMode;
use ringwire_sys::{self as sys, Library, fi_info};

use super::object::{Origin, socket_address};
use crate::address::Place;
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
        let library = Library::get()?;
        let (Place::Fabric { scheme, .. }, Some(socket)) = (address.place(), address.socket_addr())
        else {
            unreachable!("only resolved fabric addresses reach libfabric");
        };
        let providers = match (&hints.provider, scheme.as_str()) {
            (Some(provider), _) => vec![provider.as_str()],
            // In 1.17 `net` is the provider that later became `tcp`, and the old one scales badly.
            (None, "tcp") if library.version == (1, 17) => vec!["net", "tcp"],
            (None, scheme) => vec![scheme.trim_start_matches("ofi+")],
        };
        let mut wanted = hints.capabilities | Capabilities::MESSAGES;
        let mut order = sys::FI_ORDER_SAS;
        if hints.mode.or(address.mode()) == Some(Mode::Rdma) {
            wanted |= Capabilities::ONE_SIDED;
            order |= sys::FI_ORDER_SAW | sys::FI_ORDER_WAW;
        }
        for provider in &providers {
            let mut query = Self::blank(library);
            query.ask_for_connection(socket, wanted, order);
            query.ask_for_names(provider, hints.domain.as_deref())?;
            let found = query.search(Some(socket), if listen { sys::FI_SOURCE } else { 0 });
            // tcp answers with the address's interface, whichever was asked for.
            if let Some(found) =
                found.filter(|it| hints.domain.as_ref().is_none_or(|name| *name == it.domain()))
            {
                return Ok(found);
            }
        }
        let names: Vec<_> = wanted.iter_names().map(|(name, _)| name).collect();
        let domain = hints.domain.as_ref().map_or(String::new(), |name| format!(" on {name}"));
        Err(Error::NoProvider {
            provider: providers.join(" or "),
            wanted: format!("connections with {} for {socket}{domain}", names.join(", ")),
        })
    }

    /// Hints that rule out only what ringwire cannot obey.
    fn blank(library: &'static Library) -> Self {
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

    fn ask_for_connection(&mut self, socket: SocketAddr, wanted: Capabilities, order: u64) {
        // SAFETY: the entry and its attributes are ours.
        unsafe {
            let raw = self.raw.as_mut();
            raw.caps = wanted.bits();
            raw.addr_format =
                if socket.is_ipv4() { sys::FI_SOCKADDR_IN } else { sys::FI_SOCKADDR_IN6 };
            (*raw.ep_attr).type_ = sys::FI_EP_MSG;
            (*raw.tx_attr).msg_order = order;
            (*raw.rx_attr).msg_order = order;
            (*raw.domain_attr).threading = sys::FI_THREAD_DOMAIN;
            (*raw.domain_attr).cq_data_size = 4;
        }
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

    fn search(&self, socket: Option<SocketAddr>, flags: u64) -> Option<Self> {
        let names = socket.map(|socket| {
            let host = match socket {
                SocketAddr::V6(v6) if v6.scope_id() != 0 => {
                    format!("{}%{}", v6.ip(), v6.scope_id())
                }
                _ => socket.ip().to_string(),
            };
            [host, socket.port().to_string()].map(|text| CString::new(text).expect("only digits"))
        });
        let [node, service] = names
            .as_ref()
            .map_or([ptr::null(); 2], |names| names.each_ref().map(|name| name.as_ptr()));
        let mut found = ptr::null_mut();
        // SAFETY: the strings and hints outlive the call, and its result is ours.
        unsafe {
            let getinfo = self.library.fi_getinfo;
            let result = getinfo(sys::API_VERSION, node, service, flags, self.as_ptr(), &mut found);
            (result == 0).then(|| Self::own(found, self.library))?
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
        // SAFETY: every entry has its attributes.
        unsafe { (*self.entry().ep_attr).protocol == sys::FI_PROTO_IWARP }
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
unsafe fn address_at(address: *const c_void, size: usize) -> Option<SocketAddr> {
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

/// A libfabric provider that works on this machine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Provider {
    /// Its name.
    pub name: String,
    /// Its devices or interfaces, for [`Hints::domain`].
    pub domains: Vec<String>,
    /// Where it can listen for connections, which channels need.
    pub addresses: Vec<IpAddr>,
}

/// The major and minor version of libfabric, which is loaded if it has not been.
pub fn libfabric_version() -> Result<(u32, u32), Error> {
    Ok(Library::get()?.version)
}

/// The providers that work on this machine.
pub fn providers() -> Result<Vec<Provider>, Error> {
    let list = Info::blank(Library::get()?).search(None, 0);
    let mut providers = Vec::<Provider>::new();
    let mut next = list.as_ref().map(Info::entry);
    while let Some(entry) = next {
        // SAFETY: `list` owns every entry, each with its attributes.
        let (name, domain, address) = unsafe {
            next = entry.next.as_ref();
            let address = address_at(entry.src_addr, entry.src_addrlen);
            let address = address.filter(|_| (*entry.ep_attr).type_ == sys::FI_EP_MSG);
            (text((*entry.fabric_attr).prov_name), text((*entry.domain_attr).name), address)
        };
        let index =
            providers.iter().position(|provider| provider.name == name).unwrap_or_else(|| {
                providers.push(Provider { name, domains: Vec::new(), addresses: Vec::new() });
                providers.len() - 1
            });
        let provider = &mut providers[index];
        if let Some(address) = address.filter(|it| !provider.addresses.contains(&it.ip())) {
            provider.addresses.push(address.ip());
        }
        if !provider.domains.contains(&domain) {
            provider.domains.push(domain);
        }
    }
    Ok(providers)
}
