//! The floor for `tcp://`: a busy-polled socket with no framing, 256 KiB a call.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::{Result, ensure};
use ringwire_cli::harness::{Duplex, Job, announce};

use crate::cells::{Contender, spin};

const CALL: usize = 256 << 10;

pub struct BareSocket {
    socket: TcpStream,
    outgoing: Vec<u8>,
    filled: usize,
    incoming: Vec<u8>,
    unread: std::ops::Range<usize>,
}

fn progress(outcome: io::Result<usize>) -> Result<Option<usize>> {
    ensure!(!matches!(outcome, Ok(0)), "the other process hung up");
    would_block(outcome)
}

pub fn would_block<T>(outcome: io::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

impl BareSocket {
    fn new(socket: TcpStream, job: Job) -> Result<Self> {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
        let buffer = vec![0; CALL + job.size.max(64)];
        Ok(Self { socket, outgoing: buffer.clone(), filled: 0, incoming: buffer, unread: 0..0 })
    }

    #[inline(never)]
    fn refill(&mut self, len: usize) -> Result<()> {
        self.incoming.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        while self.unread.end < len {
            // Stopping at the end of a large message spares moving the next one's start.
            let end = (self.unread.end + CALL).min(len.max(CALL - CALL % len));
            self.unread.end +=
                spin(|| progress(self.socket.read(&mut self.incoming[self.unread.end..end])))?;
        }
        Ok(())
    }
}

impl Contender for BareSocket {
    fn accept(job: Job) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        announce(listener.local_addr()?);
        Self::new(listener.accept()?.0, job)
    }

    fn connect(address: &str, job: Job) -> Result<Self> {
        Self::new(TcpStream::connect(address)?, job)
    }
}

impl Duplex for BareSocket {
    #[inline(always)]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        fill(&mut self.outgoing[self.filled..self.filled + len]);
        self.filled += len;
        if self.filled >= CALL { self.flush() } else { Ok(()) }
    }

    #[inline(always)]
    fn recv<T>(&mut self, len: usize, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        if self.unread.len() < len {
            self.refill(len)?;
        }
        self.unread.start += len;
        Ok(read(&self.incoming[self.unread.start - len..self.unread.start]))
    }

    fn flush(&mut self) -> Result<()> {
        let mut unsent = &self.outgoing[..std::mem::take(&mut self.filled)];
        while !unsent.is_empty() {
            unsent =
                &unsent[spin(|| progress(self.socket.write(&unsent[..unsent.len().min(CALL)])))?..];
        }
        Ok(())
    }
}
