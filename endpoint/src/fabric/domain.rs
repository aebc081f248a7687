//! A worker's domain on one device, which sorts its queues' entries by endpoint.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::{HashMap, VecDeque};
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::rc::Rc;
use std::task::Waker;

use ringwire_mr::MrMode;
use ringwire_sys::{self as sys, fi_cq_data_entry, fid, fid_cq, fid_domain};
use slab::Slab;

use super::events::{Event, Fabric};
use super::object::Object;
use super::registry::Registry;
use super::{Endpoint, Info, cache};
use crate::Error;

/// Operations that an endpoint can have posted, each in a numbered slot.
pub(super) const SLOTS: usize = Endpoint::TRANSMITS + Endpoint::RECEIVES;
/// A device's queue must never overflow, and Soft-RoCE's holds 32,767 entries at most.
const DEVICE_ENDPOINTS_MAX: usize = 32_000 / SLOTS;
const READ_MAX: usize = 64;

/// What the queues said about one endpoint.
#[derive(Debug)]
pub(crate) enum Notice {
    Connected(Vec<u8>),
    /// With the data of a rejection. Every completion before it has been noticed.
    Disconnected {
        cause: String,
        data: Vec<u8>,
    },
    /// An operation succeeded. `data` is what the peer attached to a message.
    Completed {
        slot: usize,
        len: usize,
        data: Option<u32>,
    },
    /// The peer wrote with `data`, taking a posted receive on providers that need one.
    Written {
        slot: Option<usize>,
        data: u32,
    },
    Failed {
        slot: usize,
        code: i32,
    },
}

/// An operation's context, whose first 64 bytes are the provider's (`FI_CONTEXT2`).
#[repr(C)]
struct Context {
    scratch: UnsafeCell<sys::fi_context2>,
    port: usize,
    slot: usize,
}

/// An endpoint's place in its domain. It outlives the endpoint until the completion queue has run
/// dry, because closing leaves entries there.
pub(super) struct Port {
    contexts: [Context; SLOTS],
    pub(super) notices: RefCell<VecDeque<Notice>>,
    /// Whom to tell, until the endpoint closes.
    link: Cell<Option<usize>>,
    endpoint: *mut fid,
    /// Names the endpoint in a peer's writes, whose completions on tcp do not.
    pub(super) tag: u32,
    connecting: Cell<bool>,
}

impl Port {
    pub(super) fn context(&self, slot: usize) -> *mut c_void {
        (&raw const self.contexts[slot]).cast_mut().cast()
    }
}

#[derive(Default)]
struct Ports {
    all: Slab<Rc<Port>>,
    by_endpoint: HashMap<*mut fid, usize>,
    by_tag: HashMap<u32, usize>,
    closed: Vec<usize>,
}

pub(crate) struct Domain {
    pub(super) completions: Object<fid_cq>,
    pub(super) domain: Object<fid_domain>,
    pub(super) fabric: Fabric,
    ports: RefCell<Ports>,
    connecting: Cell<usize>,
    identity: Identity,
    pub(super) mr_mode: MrMode,
    pub(super) key_size: usize,
    writes_take_receives: bool,
    pub(super) is_iwarp: bool,
}

/// Provider, device, capabilities and address format: endpoints that agree share a domain.
type Identity = (String, String, u64, u32);

fn identity(info: &Info) -> Identity {
    (info.provider(), info.domain(), info.entry().caps, info.entry().addr_format)
}

/// Providers in software, whose queues grow as needed and which cache no registrations.
pub(super) fn is_software(provider: &str) -> bool {
    matches!(provider, "tcp" | "net")
}

/// A worker's domains, each with the regions that are registered in it.
pub(crate) struct Domains {
    all: Vec<(Rc<Registry>, Rc<Domain>)>,
    worker: Waker,
}

impl Domains {
    /// `worker` is woken when there is something to `sweep`.
    pub(crate) fn new(worker: Waker) -> Self {
        Self { all: Vec::new(), worker }
    }

    pub(super) fn find_or_open(
        &mut self,
        info: &Info,
    ) -> Result<(Rc<Registry>, Rc<Domain>), Error> {
        let identity = identity(info);
        let has_room = |domain: &Domain| {
            domain.is_software() || domain.ports.borrow().all.len() < DEVICE_ENDPOINTS_MAX
        };
        if let Some(found) = self.all.iter().find(|(_, it)| it.identity == identity && has_room(it))
        {
            return Ok(found.clone());
        }
        let opened = (Rc::new(Registry::new(self.worker.clone())), Rc::new(Domain::open(info)?));
        self.all.push(opened.clone());
        Ok(opened)
    }

    /// Those with an endpoint.
    pub(crate) fn in_use(&self) -> impl Iterator<Item = &Domain> {
        self.all().filter(|domain| domain.is_in_use())
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Domain> {
        self.all.iter().map(|(_, domain)| &**domain)
    }

    /// Closes the registrations of regions that have gone.
    pub(crate) fn sweep(&self) {
        self.all.iter().for_each(|(registry, _)| registry.sweep());
    }

    pub(crate) fn close(&mut self) {
        self.all.clear();
    }
}

impl Domain {
    fn open(info: &Info) -> Result<Self, Error> {
        let fabric = Fabric::open(info)?;
        let origin = &fabric.origin;
        let software = is_software(&origin.provider);
        if !software {
            cache::disable(origin.library)?;
        }
        let (wait_obj, wait_set) = fabric.wait_attributes();
        let size = if software { 256 } else { DEVICE_ENDPOINTS_MAX * SLOTS };
        let format = sys::FI_CQ_FORMAT_DATA;
        let mut attr = sys::fi_cq_attr { size, format, wait_obj, wait_set, ..Default::default() };
        let (parent, none) = (fabric.fabric.as_ptr(), ptr::null_mut());
        // SAFETY: each call gets an open parent and attributes that outlive it.
        let (domain, completions) = unsafe {
            let domain =
                origin.open("fi_domain", |out| sys::fi_domain(parent, info.as_ptr(), out, none))?;
            let open = |out| sys::fi_cq_open(domain.as_ptr(), &mut attr, out, none);
            let completions = origin.open("fi_cq_open", open)?;
            (domain, completions)
        };
        let opened = Self {
            completions,
            domain,
            fabric,
            ports: RefCell::default(),
            connecting: Cell::new(0),
            identity: identity(info),
            mr_mode: MrMode::from_bits_truncate(info.domain_attr().mr_mode as u32),
            key_size: info.domain_attr().mr_key_size,
            is_iwarp: info.is_iwarp(),
            writes_take_receives: info.writes_take_receives(),
        };
        opened.descriptors().map(drop)?;
        Ok(opened)
    }

    pub(crate) fn is_in_use(&self) -> bool {
        !self.ports.borrow().all.is_empty()
    }

    pub(super) fn is_software(&self) -> bool {
        is_software(&self.identity.0)
    }

    pub(super) fn add_port(&self, endpoint: *mut fid, link: usize) -> Rc<Port> {
        let ports = &mut *self.ports.borrow_mut();
        let key = ports.all.vacant_key();
        // Random, so that one peer cannot pass for another.
        let random =
            || std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), key) as u32;
        let tag = std::iter::repeat_with(random).find(|tag| !ports.by_tag.contains_key(tag));
        let port = Rc::new(Port {
            contexts: std::array::from_fn(|slot| Context {
                scratch: Default::default(),
                port: key,
                slot,
            }),
            notices: RefCell::new(VecDeque::with_capacity(SLOTS)),
            link: Cell::new(Some(link)),
            endpoint,
            tag: tag.expect("the search is endless"),
            connecting: Cell::new(false),
        });
        ports.by_endpoint.insert(endpoint, key);
        ports.by_tag.insert(port.tag, key);
        ports.all.insert(port.clone());
        port
    }

    /// Call just before or after closing the endpoint, with no poll between.
    pub(super) fn close_port(&self, port: &Port) {
        self.set_connecting(port, false);
        port.link.set(None);
        let ports = &mut *self.ports.borrow_mut();
        ports.by_endpoint.remove(&port.endpoint);
        ports.by_tag.remove(&port.tag);
        ports.closed.push(port.contexts[0].port);
    }

    pub(super) fn set_connecting(&self, port: &Port, connecting: bool) {
        let was = port.connecting.replace(connecting);
        self.connecting.set(self.connecting.get() + usize::from(connecting) - usize::from(was));
    }

    /// Those of the completion queue and the event queue.
    pub(crate) fn descriptors(&self) -> Result<[BorrowedFd<'_>; 2], Error> {
        Ok([
            self.fabric.descriptor(&self.completions)?,
            self.fabric.descriptor(&self.fabric.events)?,
        ])
    }

    /// Whether both queues are empty, and their descriptors will signal when they are not.
    pub(crate) fn may_sleep(&self) -> bool {
        self.fabric.may_sleep(Some(self.completions.fid()))
    }

    /// Hands up to `budget` completions to their endpoints, and calls `wake` with each one's link.
    /// Connection events cost system calls, so they are read only if `events` or one is expected.
    pub(crate) fn poll(&self, budget: usize, events: bool, wake: &mut impl FnMut(usize)) {
        self.read_completions(budget, wake);
        if !events && self.connecting.get() == 0 {
            return;
        }
        while let Some(event) = self.fabric.next_event() {
            let (endpoint, notice) = match event {
                Event::Connected { endpoint, data } => (endpoint, Notice::Connected(data)),
                Event::Disconnected { endpoint, code, data } => {
                    // What arrived before the end comes first. The bound is for a flooding peer.
                    (0..DEVICE_ENDPOINTS_MAX * SLOTS)
                        .find(|_| self.read_completions(READ_MAX, wake) == 0);
                    let cause = self.fabric.origin.library.describe(code);
                    (endpoint, Notice::Disconnected { cause, data })
                }
                Event::Request { .. } => continue,
            };
            let ports = self.ports.borrow();
            if let Some(&key) = ports.by_endpoint.get(&endpoint) {
                self.set_connecting(&ports.all[key], false);
                deliver(&ports.all[key], notice, wake);
            }
        }
    }

    fn read_completions(&self, budget: usize, wake: &mut impl FnMut(usize)) -> usize {
        let mut entries = [const { MaybeUninit::<fi_cq_data_entry>::uninit() }; READ_MAX];
        let queue = self.completions.as_ptr();
        // SAFETY: the queue is open, and of this format.
        let read = unsafe {
            sys::fi_cq_read(queue, entries.as_mut_ptr().cast(), budget.clamp(1, READ_MAX))
        };
        if read == -sys::FI_EAVAIL as isize {
            // Room to spare, since later releases append to the entry.
            let mut entries = [sys::fi_cq_err_entry::default(); 2];
            // SAFETY: the queue is open.
            if unsafe { sys::fi_cq_readerr(queue, entries.as_mut_ptr(), 0) } > 0 {
                let sys::fi_cq_err_entry { op_context, flags, err, .. } = entries[0];
                let entry = fi_cq_data_entry { op_context, flags, ..Default::default() };
                self.sort(&entry, Some(err.saturating_abs()), wake);
            }
            return 1;
        }
        let read = read.max(0) as usize;
        for entry in &entries[..read] {
            // SAFETY: the call filled this many.
            self.sort(unsafe { entry.assume_init_ref() }, None, wake);
        }
        if read == 0 {
            let ports = &mut *self.ports.borrow_mut();
            ports.closed.drain(..).for_each(|key| drop(ports.all.remove(key)));
        }
        read
    }

    fn sort(&self, entry: &fi_cq_data_entry, error: Option<i32>, wake: &mut impl FnMut(usize)) {
        let ports = self.ports.borrow();
        let (written, data) = (entry.flags & sys::FI_REMOTE_WRITE != 0, entry.data as u32);
        if written && !self.writes_take_receives {
            // Its context is garbage. If it failed, so does the connection, which is noticed.
            if let (Some(&key), None) = (ports.by_tag.get(&((entry.data >> 32) as u32)), error) {
                deliver(&ports.all[key], Notice::Written { slot: None, data }, wake);
            }
            return;
        }
        // SAFETY: any other context is null or one of ours, whose port stays until the queue is dry.
        let Some(&Context { port, slot, .. }) =
            (unsafe { entry.op_context.cast::<Context>().as_ref() })
        else {
            return;
        };
        let notice = match error {
            Some(code) => Notice::Failed { slot, code },
            None if written => Notice::Written { slot: Some(slot), data },
            None => {
                let data = (entry.flags & sys::FI_REMOTE_CQ_DATA != 0).then_some(data);
                Notice::Completed { slot, len: entry.len, data }
            }
        };
        deliver(&ports.all[port], notice, wake);
    }
}

fn deliver(port: &Port, notice: Notice, wake: &mut impl FnMut(usize)) {
    if let Some(link) = port.link.get() {
        port.notices.borrow_mut().push_back(notice);
        wake(link);
    }
}
