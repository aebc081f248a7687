//! Hugepage memory and its registration with a device.
//!
//! A [`Mirror`] is the memory of a ring, an [`Arena`] is private memory for buffers, and a
//! [`Registration`] makes either reachable by a device. Nothing here knows libfabric: a device is
//! whatever implements [`Registrar`].

mod arena;
mod error;
mod memfd;
mod mirror;
mod pages;
mod registration;

pub use arena::Arena;
pub use error::MemoryError;
pub use memfd::SharedPage;
pub use mirror::Mirror;
pub use pages::{Backing, HUGEPAGE_SIZE, Pages};
pub use registration::{Access, Memory, MrMode, Registrar, Registration, RemoteWindow};
