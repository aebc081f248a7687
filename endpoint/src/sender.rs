//! The sending half of a channel.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ringwire_mr::Backing;
use ringwire_ring::{Fault, SendBatch, SendError, Side, Slot, Wait, Writer};

use crate::ActiveEndpoint;
use crate::worker::Receipts;

/// Sends messages, each written once, in place, in the ring that the wire sends from.
///
/// Dropping it ends the stream cleanly and does not block: the worker goes on delivering for up to
/// [`Config::linger`](crate::Config::linger), and the process's exit waits for that.
/// [`close`](Self::close) waits for the outcome instead.
#[derive(Debug)]
pub struct Sender {
    writer: Writer,
    /// `None` on a shared ring, where a commit is a delivery. Orderings are as `Receipts` says.
    receipts: Option<Arc<Receipts>>,
    endpoint: Arc<ActiveEndpoint>,
}

impl Sender {
    pub(crate) fn new(
        writer: Writer,
        receipts: Option<Arc<Receipts>>,
        endpoint: Arc<ActiveEndpoint>,
    ) -> Self {
        Self { writer, receipts, endpoint }
    }

    /// The channel's endpoint.
    pub fn endpoint(&self) -> &ActiveEndpoint {
        &self.endpoint
    }

    /// The pages that the ring really got.
    pub fn backing(&self) -> Backing {
        self.writer.ring().memory().backing()
    }

    /// The largest message: a little under half of [`Config::ring_size`](crate::Config::ring_size).
    pub fn message_size_max(&self) -> usize {
        self.writer.message_size_max()
    }

    /// The position after the last committed message.
    pub fn committed(&self) -> u64 {
        self.writer.committed()
    }

    /// Waits for room for a message of `len` bytes.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Result<Slot<'_>, SendError> {
        self.writer.reserve(len)
    }

    /// Like [`reserve`](Self::reserve), but fails with [`SendError::Full`] instead of waiting.
    #[inline(always)]
    pub fn try_reserve(&mut self, len: usize) -> Result<Slot<'_>, SendError> {
        self.writer.try_reserve(len)
    }

    /// Like [`reserve`](Self::reserve), but waits no longer than `deadline`.
    #[inline(always)]
    pub fn reserve_deadline(
        &mut self,
        len: usize,
        deadline: Instant,
    ) -> Result<Slot<'_>, SendError> {
        self.writer.reserve_deadline(len, deadline)
    }

    /// Reserves a message whose address, on both sides, is a multiple of `align`: a power of two up
    /// to 4096, as O_DIRECT needs.
    #[inline(always)]
    pub fn reserve_aligned(
        &mut self,
        len: usize,
        align: usize,
        wait: Wait,
    ) -> Result<Slot<'_>, SendError> {
        self.writer.reserve_aligned(len, align, wait)
    }

    /// Copies `message` into the ring, waiting for room, and returns the position after it.
    #[inline]
    pub fn send(&mut self, message: &[u8]) -> Result<u64, SendError> {
        self.writer.send(message)
    }

    /// Like [`send`](Self::send), but fails with [`SendError::Full`] instead of waiting.
    #[inline]
    pub fn try_send(&mut self, message: &[u8]) -> Result<u64, SendError> {
        self.writer.try_send(message)
    }

    /// Starts several messages that are committed together or not at all.
    pub fn batch(&mut self) -> SendBatch<'_> {
        self.writer.batch()
    }

    /// Waits until every committed message is in the peer's ring. Messages leave without this.
    pub fn flush(&mut self) -> Result<(), SendError> {
        self.wait_delivered(self.committed(), Wait::Forever)
    }

    /// Waits until the messages up to `position`, as a commit returned it, are in the peer's ring.
    pub fn wait_delivered(&mut self, position: u64, wait: Wait) -> Result<(), SendError> {
        match self.receipts.clone() {
            Some(receipts) => {
                self.ask(&receipts.want_delivered, &receipts.delivered, position, wait)
            }
            None => self.writer.check_open().or_else(|error| self.unless_read(position, error)),
        }
    }

    /// Waits until the peer has dropped the messages up to `position`.
    pub fn wait_released(&mut self, position: u64, wait: Wait) -> Result<(), SendError> {
        let position = position.min(self.committed());
        match self.receipts.clone() {
            Some(receipts) => self.ask(&receipts.want_released, &receipts.released, position, wait),
            None => self.writer.wait_for(wait, |released| (released >= position).then_some(())),
        }
    }

    /// Ends the stream, and waits until all of it is in the peer's ring. Fails if the receiver is
    /// known to have gone without reading it all.
    pub fn close(self) -> Result<(), SendError> {
        self.close_with(Wait::Forever)
    }

    /// Like [`close`](Self::close), but waits only as `wait` allows, then lingers as a drop does.
    pub fn close_with(mut self, wait: Wait) -> Result<(), SendError> {
        let outcome = match &self.receipts {
            Some(receipts) => {
                self.writer.finish(Ok(()));
                self.writer.wait_for(wait, |_| {
                    receipts.end_delivered.load(Ordering::Acquire).then_some(())
                })
            }
            None => self.writer.check_open(),
        };
        outcome.or_else(|error| self.unless_read(self.committed(), error))
    }

    /// Ends the stream as a failure: the receiver gets the committed messages, then
    /// [`Fault::Aborted`].
    pub fn abort(mut self) {
        self.writer.finish(Err(Fault::Aborted));
    }

    /// Has the peer report when `reached` gets to `position`, and waits for that.
    fn ask(
        &mut self,
        want: &AtomicU64,
        reached: &AtomicU64,
        position: u64,
        wait: Wait,
    ) -> Result<(), SendError> {
        let position = position.min(self.committed());
        let is_reached = || reached.load(Ordering::Acquire) >= position;
        if !is_reached() {
            want.store(position, Ordering::Release);
            self.writer.ring().notify(Side::Consumer);
        }
        self.writer.wait_for(wait, |_| is_reached().then_some(()))
    }

    /// A receiver that read up to `position` before it was dropped has missed nothing.
    fn unless_read(&self, position: u64, error: SendError) -> Result<(), SendError> {
        let read = match &self.receipts {
            Some(receipts) => receipts.released.load(Ordering::Acquire),
            None => self.writer.ring().taken(),
        };
        if error == SendError::Closed && read >= position.min(self.committed()) {
            Ok(())
        } else {
            Err(error)
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        // The writer's own drop then wakes the worker.
        self.receipts.iter().for_each(|it| it.sender_dropped.store(true, Ordering::Release));
    }
}

/// Each write sends one message, of as many of the bytes as fit in one. `flush` waits for delivery.
impl io::Write for Sender {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Large writes go in pieces, so that the receiver can start on the first.
        let len = bytes.len().min(self.message_size_max().min(128 << 10));
        if len > 0 {
            self.send(&bytes[..len])?;
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(Sender::flush(self)?)
    }
}
