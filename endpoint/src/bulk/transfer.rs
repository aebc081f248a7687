//! The receiving end of a large transfer.

use ringwire_mr::Buffer;
use ringwire_ring::{Fault, Message, RecvError};

use super::desk::Aim;
use super::remote::append;
use super::{Command, Operation, Remote};

/// A message whose parts are still with the sender. Fetch them into buffers of your choosing;
/// dropping it passes over what has not been asked for. It keeps nothing in the ring, so messages
/// flow for as long as that takes.
#[derive(Debug)]
pub struct Transfer {
    header: Vec<u8>,
    position: u64,
    len: u64,
    asked: u64,
    /// Until everything has been asked for.
    open: bool,
    remote: Remote,
}

impl Transfer {
    pub(crate) fn new(descriptor: Message<'_>, remote: &Remote) -> Result<Self, RecvError> {
        let Some((&len, header)) = descriptor.split_first_chunk() else {
            // Unreleased, it fails every later call too.
            std::mem::forget(descriptor);
            return Err(Fault::Corrupt.into());
        };
        remote.desk().submit([Command::OpenTransfer(descriptor.position())]);
        Ok(Self {
            position: descriptor.position(),
            header: header.to_vec(),
            len: u64::from_le_bytes(len),
            asked: 0,
            open: true,
            remote: remote.clone(),
        })
    }

    /// The size of header and parts together.
    pub(crate) fn whole_len(descriptor: &[u8]) -> u64 {
        descriptor
            .split_first_chunk()
            .map_or(0, |(len, header)| u64::from_le_bytes(*len).saturating_add(header.len() as u64))
    }

    /// The header.
    pub fn header(&self) -> &[u8] {
        &self.header
    }

    pub(crate) fn take_header(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.header)
    }

    /// How many of the parts' bytes have not been asked for yet.
    pub fn remaining(&self) -> u64 {
        self.len - self.asked
    }

    /// The position after the message, as its sender was given it.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Starts appending the next of the parts' bytes to `buffer`, as many as fit. Call it again for
    /// the rest, at once if you like; the operations outlive the transfer. The bytes of one that
    /// fails cannot be asked for again.
    pub fn read_into(&mut self, buffer: Buffer) -> Operation<Buffer> {
        let len = self.remaining().min((buffer.capacity() - buffer.len()) as u64);
        let (command, operation) =
            append(Aim::Transfer(self.position()), self.asked, len as usize, buffer);
        self.asked += len;
        if len == 0 {
            command.into_iter().for_each(|nothing| nothing.end(Ok(())));
        } else {
            let close = self.close_if(self.remaining() == 0);
            self.remote.desk().submit(command.into_iter().chain(close));
        }
        operation
    }

    fn close_if(&mut self, done: bool) -> Option<Command> {
        (done && std::mem::take(&mut self.open)).then(|| Command::CloseTransfer(self.position()))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(close) = self.close_if(true) {
            self.remote.desk().submit([close]);
        }
    }
}
