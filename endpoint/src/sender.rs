//! The sending half of a channel.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ringwire_mr::{Backing, Frozen};
use ringwire_ring::{Fault, SendBatch, SendError, Side, Slot, Wait, Writer};

use crate::bulk::{Command, Loan};
use crate::worker::{Receipt, Receipts};
use crate::{ActiveEndpoint, Remote};

/// Sends messages, each written once, in place, in the ring that the wire sends from.
///
/// Dropping it ends the stream cleanly and does not block: the worker goes on delivering for up to
/// [`Config::linger`](crate::Config::linger), and the process's exit waits for that.
/// [`close`](Self::close) waits for the outcome instead.
#[derive(Debug)]
pub struct Sender {
    writer: Writer,
    /// Orderings are as `Receipts` says.
    receipts: Arc<Receipts>,
    remote: Remote,
}

impl Sender {
    pub(crate) fn new(writer: Writer, receipts: Arc<Receipts>, remote: Remote) -> Self {
        Self { writer, receipts, remote }
    }

    /// The channel's endpoint.
    pub fn endpoint(&self) -> &ActiveEndpoint {
        self.remote.endpoint()
    }

    /// The channel's grants, and one-sided reads and writes.
    pub fn remote(&self) -> &Remote {
        &self.remote
    }

    /// The ring's index among its pool's regions, if that is of fixed size.
    pub fn region_index(&self) -> Option<u16> {
        self.writer.ring().memory().region_index()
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

    /// Sends `header` and `parts` as one message of any size, and returns the position after it.
    ///
    /// Only the header goes through the ring. The parts are kept, not copied, until the receiver
    /// has [fetched](crate::Transfer) them straight into its own buffers, or has passed them over.
    pub fn send_buffers(
        &mut self,
        header: &[u8],
        parts: &[Frozen],
        wait: Wait,
    ) -> Result<u64, SendError> {
        let loans = parts.iter().map(|part| Loan::offer(part.clone()).ok_or(SendError::Unreadable));
        let loans = loans.collect::<Result<_, _>>()?;
        let mut slot = self.writer.reserve_aligned(8 + header.len(), 1, wait)?;
        let len: u64 = parts.iter().map(|part| part.len() as u64).sum();
        slot[..8].copy_from_slice(&len.to_le_bytes());
        slot[8..].copy_from_slice(header);
        self.receipts.offered.fetch_add(1, Ordering::Relaxed);
        // First, so that the worker has the parts before the peer can ask for them.
        self.remote.desk().submit([Command::Offer { position: slot.position(), loans }]);
        Ok(slot.commit_descriptor())
    }

    /// Waits until every committed message is in the peer's ring. Messages leave without this.
    pub fn flush(&mut self) -> Result<(), SendError> {
        self.wait_delivered(self.committed(), Wait::Forever)
    }

    /// Waits until the messages up to `position`, as a commit returned it, are in the peer's ring.
    pub fn wait_delivered(&mut self, position: u64, wait: Wait) -> Result<(), SendError> {
        if self.is_shared() {
            return self.writer.check_open().or_else(|error| self.unless_read(position, error));
        }
        self.ask(|receipts| &receipts.delivery, position, wait)
    }

    /// Waits until the peer has dropped the messages up to `position`.
    pub fn wait_released(&mut self, position: u64, wait: Wait) -> Result<(), SendError> {
        let position = position.min(self.committed());
        if self.is_shared() {
            return self.writer.wait_for(wait, |released| (released >= position).then_some(()));
        }
        self.ask(|receipts| &receipts.release, position, wait)
    }

    /// Ends the stream, and waits until all of it is in the peer's ring and its transfers have been
    /// fetched. Fails if the receiver is known to have gone without reading it all.
    pub fn close(self) -> Result<(), SendError> {
        self.close_with(Wait::Forever)
    }

    /// Like [`close`](Self::close), but waits only as `wait` allows, then lingers as a drop does.
    pub fn close_with(mut self, wait: Wait) -> Result<(), SendError> {
        self.writer.finish(Ok(()));
        let (receipts, is_shared) = (&self.receipts, self.is_shared());
        let open = if is_shared { self.writer.check_open() } else { Ok(()) };
        let is_settled = |_| {
            let ended = is_shared || receipts.end_delivered.load(Ordering::Acquire);
            (ended && receipts.offered.load(Ordering::Acquire) == 0).then_some(())
        };
        let outcome = open.and_then(|()| self.writer.wait_for(wait, is_settled));
        outcome.or_else(|error| self.unless_read(self.committed(), error))
    }

    /// Ends the stream as a failure: the receiver gets the committed messages, then
    /// [`Fault::Aborted`].
    pub fn abort(mut self) {
        self.writer.finish(Err(Fault::Aborted));
    }

    /// On a shared ring, a commit is a delivery.
    fn is_shared(&self) -> bool {
        self.endpoint().peer_address().is_shared()
    }

    /// Has the peer report when it gets to `position`, and waits for that.
    fn ask(
        &mut self,
        which: fn(&Receipts) -> &Receipt,
        position: u64,
        wait: Wait,
    ) -> Result<(), SendError> {
        let (receipt, position) = (which(&self.receipts), position.min(self.committed()));
        let is_reached = || receipt.reached.load(Ordering::Acquire) >= position;
        if !is_reached() {
            receipt.wanted.store(position, Ordering::Release);
            self.writer.ring().notify(Side::Consumer);
        }
        self.writer.wait_for(wait, |_| is_reached().then_some(()))
    }

    /// A receiver that read up to `position` before it was dropped has missed nothing.
    fn unless_read(&self, position: u64, error: SendError) -> Result<(), SendError> {
        let read = if self.is_shared() {
            self.writer.ring().taken()
        } else {
            self.receipts.read.load(Ordering::Acquire)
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
        self.receipts.sender_dropped.store(true, Ordering::Release);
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
