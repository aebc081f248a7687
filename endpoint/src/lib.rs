//! Endpoints, wires, the channel protocol and workers. Use them through the `ringwire` crate.
//!
//! From the bottom: `fabric` owns libfabric's objects, a `wire` moves bytes, the `protocol` decides
//! which and when, and a `worker` joins the three. The rest is the public API.

mod active;
mod address;
mod bulk;
mod channel;
mod config;
mod error;
mod fabric;
mod listener;
mod protocol;
mod receiver;
mod sender;
mod wire;
mod worker;

pub use active::ActiveEndpoint;
pub use address::Address;
pub use bulk::{
    AccessError, Grant, Operation, OperationError, Registered, Remote, RemoteStats, Token, Transfer,
};
pub use channel::Channel;
pub use config::{Capabilities, Config, Hints, Mode};
pub use error::Error;
pub use fabric::{Provider, libfabric_version, providers};
pub use listener::{Listener, Request};
pub use receiver::{ByteReader, Received, Receiver, RecvIntoError};
pub use sender::Sender;
pub use worker::{Parking, Polled, Worker, WorkerConfig, WorkerHandle};

/// Connects to `address` with the default settings, on the default worker.
pub fn connect(address: impl AsRef<str>) -> Result<(Sender, Receiver), Error> {
    Ok(ActiveEndpoint::new(address, &Hints::default())?.connect(&[])?.split())
}

/// Listens on `address` with the default settings, on the default worker.
pub fn listen(address: impl AsRef<str>) -> Result<Listener, Error> {
    Listener::bind(address, &Hints::default())
}

/// Locks a mutex whose data stays valid even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
