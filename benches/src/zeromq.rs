//! ZeroMQ: a PAIR socket with its default I/O thread, which may use either core.

use anyhow::Result;
use ringwire_cli::harness::{Duplex, Job, announce, unpin};

use crate::cells::Contender;

pub struct ZeroMq {
    socket: zmq::Socket,
    received: zmq::Message,
}

pub fn pair(context: &zmq::Context) -> Result<zmq::Socket> {
    let socket = context.socket(zmq::PAIR)?;
    // As much buffering as a default ring gives.
    socket.set_sndhwm(1 << 16)?;
    socket.set_rcvhwm(1 << 16)?;
    socket.set_rcvtimeo(20_000)?;
    socket.set_linger(1000)?;
    Ok(socket)
}

impl ZeroMq {
    fn new() -> Result<Self> {
        unpin()?;
        Ok(Self { socket: pair(&zmq::Context::new())?, received: zmq::Message::new() })
    }
}

impl Contender for ZeroMq {
    fn accept(_: Job) -> Result<Self> {
        let this = Self::new()?;
        this.socket.bind("tcp://127.0.0.1:*")?;
        announce(this.socket.get_last_endpoint()?.unwrap_or_default());
        Ok(this)
    }

    fn connect(address: &str, _: Job) -> Result<Self> {
        let this = Self::new()?;
        this.socket.connect(address)?;
        Ok(this)
    }
}

impl Duplex for ZeroMq {
    #[inline(always)]
    fn send(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut message = zmq::Message::with_size(len);
        fill(&mut message);
        Ok(self.socket.send(message, 0)?)
    }

    #[inline(always)]
    fn recv<T>(&mut self, _: usize, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.socket.recv(&mut self.received, 0)?;
        Ok(read(&self.received))
    }
}
