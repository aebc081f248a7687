//! Wires: the ways in which bytes get from one ring to the other.

mod fabric;
mod lane;
mod local;
mod memory;
pub(crate) mod pipe;
pub(crate) mod shared;
mod socket;
mod tunnel;

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use ringwire_ring::{Consumer, Fault, Producer, Ring};

use crate::address::Place;
use crate::bulk::{Device, Exchange};
use crate::protocol::Status;
use crate::worker::Site;
use crate::{Address, Capabilities, Error, Hints, Mode};

/// One end of a connection, which lives on a worker's thread.
pub(crate) trait Wire {
    fn description(&self) -> Description;

    /// libfabric's `fid_ep`, where there is one.
    fn raw_handle(&self) -> Option<NonNull<c_void>> {
        None
    }

    /// Copies of the descriptors of its completion queue and event queue, where it has them.
    fn queue_descriptors(&self) -> Result<Option<[OwnedFd; 2]>, Error> {
        Ok(None)
    }

    /// Connects, or accepts the request that the wire was opened from.
    fn start(&mut self, greeting: &[u8], files: Vec<OwnedFd>) -> Result<(), Error>;

    /// The outcome of `start`, once there is one.
    fn poll_start(&mut self) -> Option<Result<Answer, Refusal>>;

    /// Gives a connected wire its rings. The methods below are called only after this.
    fn attach(&mut self, rings: Rings) -> Result<(), Error>;

    /// The worker's sides of the rings, unless the peer maps the rings itself. The wire releases
    /// what it has sent and commits what it receives.
    fn sides(&mut self) -> Option<&mut Sides>;

    /// Changes the outbound ring for one of the same size and position, with no frame in flight.
    fn replace_outbound(&mut self, outbound: Consumer) -> Result<(), Error> {
        self.sides().expect("only a carried ring is replaced").outbound = outbound;
        Ok(())
    }

    /// Sends committed bytes, which follow the last frame. If it returns `false`, the wire will wake
    /// its link when it is worth trying again.
    fn send_frame(&mut self, frame: Range<u64>) -> bool;

    /// Like `send_frame`.
    fn send_status(&mut self, status: &Status) -> bool;

    /// The next thing that happened. After a fault, the wire is only dropped.
    fn poll(&mut self) -> Result<Option<Event>, Fault>;

    /// Has the link woken by whatever `poll` watches without a descriptor.
    fn arm(&mut self) {}

    /// Sends a frame of the items that `exchange` has, if there is room; else like `send_frame`.
    fn send_items(&mut self, exchange: &mut Exchange) -> Result<bool, Fault>;

    /// Gives `exchange` the frame that [`Event::Items`] announced.
    fn take_items(&mut self, exchange: &mut Exchange) -> Result<(), Fault>;

    /// What the wire can do with a device, if it has one.
    fn device(&mut self) -> Option<&mut dyn Device> {
        None
    }
}

#[derive(Debug)]
pub(crate) enum Event {
    /// The peer sent bytes.
    Heard,
    /// It sent a heartbeat or a wake-up.
    Nudged,
    Status(Status),
    /// A status of ours has left.
    Noted,
    Items,
    /// The bytes that the last items announced are in place.
    Landed,
    /// This one-sided operation has finished one piece.
    Accessed(u64),
    /// Some other operation of ours finished.
    Sent,
}

/// What is known of an endpoint as soon as it is open.
#[derive(Clone, Debug)]
pub(crate) struct Description {
    pub(crate) provider: String,
    pub(crate) domain: Option<String>,
    pub(crate) mode: Option<Mode>,
    pub(crate) capabilities: Capabilities,
    pub(crate) greeting_max: usize,
}

/// As much as tcp's connection requests carry, so that programs move between wires.
pub(crate) const GREETING_MAX: usize = 256;

impl Description {
    pub(crate) fn without_fabric(name: &str) -> Self {
        let (provider, capabilities) = (name.into(), Capabilities::MESSAGES);
        Self { provider, domain: None, mode: None, capabilities, greeting_max: GREETING_MAX }
    }
}

/// A connection that was made. On the accepting side, the greeting is empty.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) greeting: Vec<u8>,
    pub(crate) files: Vec<OwnedFd>,
    /// This side's and the peer's.
    pub(crate) addresses: [Address; 2],
}

/// A connection that was not made. Only a rejection has a greeting.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) greeting: Vec<u8>,
    pub(crate) cause: String,
}

pub(crate) enum Rings {
    Carried(Sides),
    Shared { outbound: Ring, inbound: Ring },
}

/// The worker's sides of a channel's rings. Dropping them fails whatever has not ended.
pub(crate) struct Sides {
    pub(crate) outbound: Consumer,
    pub(crate) inbound: Producer,
    pub(crate) fault: Fault,
}

impl Drop for Sides {
    fn drop(&mut self) {
        if ringwire_sync::model_has_failed() {
            return;
        }
        // In this order, whoever has been told of the fault by a receive can send no more.
        self.outbound.ring().fail(self.fault);
        self.inbound.finish(Err(self.fault));
    }
}

/// Opens a wire, on the worker's thread.
pub(crate) type Opener = Box<dyn FnOnce(Site<'_>) -> Result<Box<dyn Wire>, Error> + Send>;

/// The listening end of a wire.
pub(crate) trait Passive: Send + Sync {
    /// The next request. After `None`, the listener's descriptor signals another.
    fn poll(&self) -> Result<Option<Incoming>, Error>;
}

pub(crate) struct Listening {
    pub(crate) passive: Box<dyn Passive>,
    pub(crate) descriptor: OwnedFd,
    pub(crate) address: Address,
    pub(crate) mode: Option<Mode>,
    pub(crate) greeting_max: usize,
}

pub(crate) struct Incoming {
    pub(crate) greeting: Vec<u8>,
    pub(crate) peer: Address,
    pub(crate) knock: Box<dyn Knock>,
}

/// A request that waits for its answer. Dropping it hangs up.
pub(crate) trait Knock: Send {
    fn open(self: Box<Self>, site: Site<'_>) -> Result<Box<dyn Wire>, Error>;
    fn reject(self: Box<Self>, greeting: &[u8]);
}

/// Prepares to connect to a resolved address.
pub(crate) async fn dial(address: &Address, hints: &Hints) -> Result<Opener, Error> {
    refuse_fabric_hints(address, hints)?;
    match address.place() {
        Place::Local(name) => local::dial(address, name),
        Place::Memory(_) => memory::dial(address),
        _ if address.is_tunnelled() => tunnel::dial(address, hints).await,
        _ => fabric::dial(address, hints),
    }
}

/// Listens on a resolved address.
pub(crate) fn listen(address: &Address, hints: &Hints) -> Result<Listening, Error> {
    refuse_fabric_hints(address, hints)?;
    hints.check_exposure(address)?;
    match address.place() {
        Place::Local(name) => local::listen(address, name),
        Place::Memory(_) => memory::listen(address),
        _ if address.is_tunnelled() => tunnel::listen(address, hints),
        _ => fabric::listen(address, hints),
    }
}

pub(crate) fn refuse_fabric_hints(address: &Address, hints: &Hints) -> Result<(), Error> {
    let names = hints.provider.is_some() || hints.domain.is_some() || hints.mode.is_some();
    if !address.has_provider() && (names || !Capabilities::MESSAGES.contains(hints.capabilities)) {
        return Err(Error::Setting(format!(
            "{address} uses no libfabric provider; leave the hints for provider, domain, mode and \
             capabilities unset"
        )));
    }
    Ok(())
}
