//! How items cross `local://`: through a further shared ring each way, from worker to worker. Each
//! is made by its writer on first use.

use std::os::fd::{AsFd, OwnedFd};
use std::task::Waker;

use ringwire_mr::{Mirror, Pages};
use ringwire_ring::{Fault, Reader, RecvError, SendError, Side, Writer};

use super::shared::{self, Files};
use crate::bulk::Exchange;

const LANE_SIZE: usize = 512 << 10;
const FRAME_SIZE: usize = 64 << 10;

pub(super) struct Lanes {
    writer: Option<Writer>,
    /// The writer's files, until the socket has taken them.
    unsent: Option<Files>,
    reader: Option<Reader>,
    /// Wakes the peer.
    pub(super) relay: Waker,
}

impl Lanes {
    pub(super) fn new(relay: Waker) -> Self {
        Self { writer: None, unsent: None, reader: None, relay }
    }

    /// `pass` sends the lane's files to the peer, and says whether it could.
    pub(super) fn send(
        &mut self,
        exchange: &mut Exchange,
        pass: impl FnOnce(&Files) -> Result<bool, Fault>,
    ) -> Result<bool, Fault> {
        let writer = match &mut self.writer {
            Some(writer) => writer,
            none => {
                let lane =
                    Mirror::new(LANE_SIZE, Pages::Plain).and_then(|it| shared::create(it, 0));
                let (producer, files) = lane.map_err(|_| Fault::Resources)?;
                self.unsent = Some(files);
                let writer = none.insert(Writer::new(producer, 0));
                writer.ring().set_waker(Side::Consumer, &self.relay);
                writer
            }
        };
        if let Some(files) = &self.unsent {
            if !pass(files)? {
                return Ok(false);
            }
            self.unsent = None;
        }
        match writer.try_reserve(FRAME_SIZE) {
            Ok(mut slot) => {
                let (len, _) = exchange.write_items(&mut slot, 0);
                slot.commit_len(len);
                Ok(true)
            }
            Err(SendError::Failed(Fault::Corrupt)) => Err(Fault::Corrupt),
            // If the peer has gone, the socket says so.
            Err(_) => Ok(false),
        }
    }

    pub(super) fn join(&mut self, files: &[OwnedFd]) -> Result<(), Fault> {
        let files =
            files.try_into().ok().filter(|_| self.reader.is_none()).ok_or(Fault::Corrupt)?;
        let consumer =
            shared::join(files, 0, |bytes| Mirror::attach(bytes.as_fd(), LANE_SIZE, Pages::Plain));
        let reader = self.reader.insert(Reader::new(consumer.map_err(|_| Fault::Resources)?, 0));
        reader.ring().set_waker(Side::Producer, &self.relay);
        Ok(())
    }

    pub(super) fn has_items(&mut self) -> Result<bool, Fault> {
        // A message that is not dropped stays next.
        match self.reader.as_mut().map(|reader| reader.try_recv().map(std::mem::forget)) {
            Some(Ok(())) => Ok(true),
            Some(Err(RecvError::Transfer | RecvError::Failed(Fault::Corrupt))) => {
                Err(Fault::Corrupt)
            }
            _ => Ok(false),
        }
    }

    pub(super) fn take(&mut self, exchange: &mut Exchange) -> Result<(), Fault> {
        let items = self.reader.as_mut().and_then(|reader| reader.try_recv().ok());
        exchange.read_inline_items(&items.ok_or(Fault::Corrupt)?)
    }

    pub(super) fn arm(&self) {
        let writing = self.writer.as_ref().map(|it| (it.ring(), Side::Producer));
        for (ring, side) in
            writing.into_iter().chain(self.reader.as_ref().map(|it| (it.ring(), Side::Consumer)))
        {
            ring.arm(side);
            ring.barrier();
        }
    }
}
