//! Moving ring bytes over a connected endpoint.
//!
//! In [`Mode::Tcp`] one receive is posted exactly where the inbound ring ends, so frames land in
//! place; a control message lands there too, and is copied out instead of committed. In
//! [`Mode::Rdma`] frames are written into the peer's ring, and receives take only control messages.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use ringwire_mr::{Access, Arena, Pages, Registration, RemoteWindow};
use ringwire_ring::Fault;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use crate::fabric::{Endpoint, Notice, Posted, Region, Span};
use crate::protocol::{Status, frame_max};
use crate::wire::{Event, Sides};
use crate::{Error, Mode};

/// What a send's completion-queue data says it is. A send without data is a frame.
const STATUS: u32 = 1;
const WINDOW: u32 = 2;

const FRAMES_MAX: usize = 8;
/// Slots below this carry frames.
const CONTROL_SLOT: usize = FRAMES_MAX;
const RECEIVE_SLOT: usize = Endpoint::DEPTH;
/// Each slot has this much of the `mail` to itself.
const MAIL_SIZE: usize = 128;

pub(super) struct Transport {
    outbound: Registration<Region>,
    inbound: Registration<Region>,
    mail: Registration<Region>,
    pub(super) sides: Sides,
    mode: Mode,
    frame_max: usize,
    /// The length of each frame in flight, oldest first, and whether it has completed.
    frames: VecDeque<(usize, bool)>,
    oldest_slot: usize,
    sending_control: bool,
    /// One bit for each receive slot that is to be posted.
    unposted: u32,
    /// Where the peer is to write, until it has been told.
    own_window: Option<RemoteWindow>,
    /// Where to write, and the tag of the peer's endpoint.
    peer_window: Option<(RemoteWindow, u32)>,
    /// A send failed. What the peer sent before is still worth reading, and ends in a fault.
    mute: bool,
    waker: Waker,
}

impl Transport {
    /// The caller closes `endpoint` before it drops the transport.
    pub(super) fn new(
        endpoint: &Endpoint,
        mode: Mode,
        sides: Sides,
        waker: Waker,
    ) -> Result<Self, Error> {
        let (landing, receives) = match mode {
            Mode::Tcp => (Access::LOCAL_WRITE, 1),
            Mode::Rdma => (Access::REMOTE_WRITE, Endpoint::DEPTH),
        };
        let mail = Arc::new(Arena::new(2 * Endpoint::DEPTH * MAIL_SIZE, Pages::Plain)?);
        // SAFETY: only the inbound ring can get a remote right, and it outlasts the endpoint. The
        // peer is trusted to keep to its credit, as `docs/guarantees.md` says of this mode.
        let (outbound, inbound, mail) = unsafe {
            (
                endpoint
                    .register_memory(sides.outbound.ring().memory().clone(), Access::LOCAL_READ)?,
                endpoint.register_memory(sides.inbound.ring().memory().clone(), landing)?,
                endpoint.register_memory(mail, Access::LOCAL_READ | Access::LOCAL_WRITE)?,
            )
        };
        Ok(Self {
            own_window: inbound.window(),
            frame_max: frame_max(sides.inbound.ring().capacity()),
            outbound,
            inbound,
            mail,
            sides,
            mode,
            frames: VecDeque::with_capacity(FRAMES_MAX),
            oldest_slot: 0,
            sending_control: false,
            unposted: (1 << receives) - 1,
            peer_window: None,
            mute: false,
            waker,
        })
    }

    pub(super) fn close_regions(&mut self) {
        for registration in [&mut self.outbound, &mut self.inbound, &mut self.mail] {
            registration.close_region();
        }
    }

    pub(super) fn send_frame(&mut self, endpoint: &Endpoint, frame: Range<u64>) -> bool {
        if self.mute || self.frames.len() == FRAMES_MAX {
            return false;
        }
        let (offset, len) = (self.offset(frame.start), (frame.end - frame.start) as usize);
        let span = Span::new(&self.outbound, offset, len);
        let slot = (self.oldest_slot + self.frames.len()) % FRAMES_MAX;
        // SAFETY: the slot is free, and the bytes are committed and stay so until `frame_done`.
        let posted = unsafe {
            match (self.mode, self.peer_window) {
                (Mode::Tcp, _) => endpoint.send(slot, span, None),
                (Mode::Rdma, None) => return false,
                (Mode::Rdma, Some((RemoteWindow { key, address }, tag))) => {
                    let target = RemoteWindow { key, address: address.wrapping_add(offset as u64) };
                    endpoint.write(slot, span, target, (tag, frame.end as u32))
                }
            }
        };
        let taken = self.was_taken(posted);
        self.frames.extend(taken.then_some((len, false)));
        taken
    }

    pub(super) fn send_status(&mut self, endpoint: &Endpoint, status: &Status) -> bool {
        self.own_window.is_none() && self.send_control(endpoint, STATUS, &status.encode())
    }

    fn send_control(&mut self, endpoint: &Endpoint, kind: u32, bytes: &[u8]) -> bool {
        if self.mute || self.sending_control {
            return false;
        }
        let span = self.mailbox(CONTROL_SLOT, bytes.len());
        // SAFETY: the slot is free, and so is its mailbox, until `sending_control` is cleared.
        let posted = unsafe {
            span.bytes().copy_from_slice(bytes);
            endpoint.send(CONTROL_SLOT, span, Some(kind))
        };
        self.sending_control = self.was_taken(posted);
        self.sending_control
    }

    fn was_taken(&mut self, posted: Posted) -> bool {
        match posted {
            // No completion need follow a refusal, so come back unprompted.
            Ok(false) => self.waker.wake_by_ref(),
            Ok(true) => {}
            Err(_) => self.mute = true,
        }
        posted == Ok(true)
    }

    pub(super) fn poll(&mut self, endpoint: &Endpoint) -> Result<Option<Event>, Fault> {
        let Some(notice) = endpoint.next_notice() else {
            self.post_receives(endpoint)?;
            if let Some(RemoteWindow { key, address }) = self.own_window {
                let window = [key, address, endpoint.tag().into()].map(U64::new);
                if self.send_control(endpoint, WINDOW, window.as_bytes()) {
                    self.own_window = None;
                }
            }
            return Ok(None);
        };
        Ok(Some(match notice {
            Notice::Completed { slot: CONTROL_SLOT, .. } => {
                self.sending_control = false;
                Event::Sent
            }
            Notice::Completed { slot: slot @ ..CONTROL_SLOT, .. } => self.frame_done(slot),
            Notice::Completed { slot, len, data } => self.received(slot, len, data)?,
            Notice::Written { slot, data } => self.written(slot, data)?,
            Notice::Failed { slot: ..RECEIVE_SLOT, .. } => {
                self.mute = true;
                Event::Sent
            }
            Notice::Failed { code: ringwire_sys::FI_ETRUNC, .. } => return Err(Fault::Corrupt),
            Notice::Failed { .. } | Notice::Disconnected { .. } => return Err(Fault::PeerLost),
            Notice::Connected(_) => Event::Heard,
        }))
    }

    /// Frames complete in any order; the ring is released over the finished prefix.
    fn frame_done(&mut self, slot: usize) -> Event {
        self.frames[(slot + FRAMES_MAX - self.oldest_slot) % FRAMES_MAX].1 = true;
        while let Some(&(len, true)) = self.frames.front() {
            self.frames.pop_front();
            self.oldest_slot = (self.oldest_slot + 1) % FRAMES_MAX;
            self.sides.outbound.release(len);
        }
        Event::Sent
    }

    fn received(&mut self, slot: usize, len: usize, kind: Option<u32>) -> Result<Event, Fault> {
        self.unposted |= 1 << (slot - RECEIVE_SLOT);
        let bytes = match (self.mode, kind) {
            (Mode::Tcp, None) if len <= self.frame_max => {
                self.sides.inbound.commit(len);
                return Ok(Event::Heard);
            }
            (Mode::Tcp, Some(_)) if len <= MAIL_SIZE => &self.sides.inbound.space()[..len],
            // SAFETY: the receive into this mailbox has completed, and is not yet posted again.
            (Mode::Rdma, Some(_)) if len <= MAIL_SIZE => unsafe { self.mailbox(slot, len).bytes() },
            _ => return Err(Fault::Corrupt),
        };
        match (kind, <[U64; 3]>::read_from_bytes(bytes)) {
            (Some(STATUS), _) => Status::decode(bytes).map(Event::Status),
            (Some(WINDOW), Ok(window)) => {
                let [key, address, tag] = window.map(U64::get);
                self.peer_window = Some((RemoteWindow { key, address }, tag as u32));
                Ok(Event::Heard)
            }
            _ => Err(Fault::Corrupt),
        }
    }

    /// `end` is the low half of the position that the peer has written up to.
    fn written(&mut self, slot: Option<usize>, end: u32) -> Result<Event, Fault> {
        self.unposted |= slot.map_or(0, |slot| 1 << (slot - RECEIVE_SLOT));
        let inbound = &mut self.sides.inbound;
        // Writes land in order, so one that completes after a later one adds nothing.
        let len = (end.wrapping_sub(inbound.committed() as u32) as i32).max(0) as usize;
        if self.mode != Mode::Rdma || len > inbound.room() {
            return Err(Fault::Corrupt);
        }
        inbound.commit(len);
        Ok(Event::Heard)
    }

    fn post_receives(&mut self, endpoint: &Endpoint) -> Result<(), Fault> {
        while self.unposted != 0 {
            let slot = RECEIVE_SLOT + self.unposted.trailing_zeros() as usize;
            let inbound = &self.sides.inbound;
            let span = match self.mode {
                // Credit stops a frame short of the room, so only a peer that ignores it gets here.
                Mode::Tcp if inbound.room() < self.frame_max => return Err(Fault::Corrupt),
                Mode::Tcp => {
                    Span::new(&self.inbound, self.offset(inbound.committed()), self.frame_max)
                }
                Mode::Rdma => self.mailbox(slot, MAIL_SIZE),
            };
            // SAFETY: the slot is free. Its bytes are its own mailbox, or room in the ring that is
            // neither committed nor looked at before this receive completes.
            if !unsafe { endpoint.receive(slot, span) }.map_err(|_| Fault::PeerLost)? {
                self.waker.wake_by_ref();
                break;
            }
            self.unposted &= self.unposted - 1;
        }
        Ok(())
    }

    fn mailbox(&self, slot: usize, len: usize) -> Span {
        Span::new(&self.mail, slot * MAIL_SIZE, len)
    }

    /// All four rings of a connection have the same size.
    fn offset(&self, position: u64) -> usize {
        position as usize & (self.sides.inbound.ring().capacity() - 1)
    }
}
