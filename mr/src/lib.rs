//! Hugepage memory and its registration with a device.
//!
//! A [`Pool`] hands out [`Buffer`]s from [`Arena`]s and [`Mirror`]s for rings, under one budget, and
//! a [`Lender`] makes buffers of memory that an engine already has. A [`Registration`] makes any of
//! them reachable by a device. Nothing here knows libfabric: a device is
//! whatever implements [`Registrar`].

mod arena;
mod buffer;
mod error;
mod frozen;
mod lender;
mod memfd;
mod mirror;
mod pages;
mod pool;
mod region;
mod registration;

pub use arena::Arena;
pub use buffer::Buffer;
pub use error::MemoryError;
pub use frozen::{Frozen, range_within};
pub use lender::{FrameError, Lender};
pub use memfd::SharedPage;
pub use mirror::Mirror;
pub use pages::{Backing, HUGEPAGE_SIZE, Pages, Placement};
pub use pool::{ClassUsage, Holder, Pool, PoolConfig, RegionSpan, Tally, Usage};
pub use region::Region;
pub use registration::{Access, Memory, MrMode, Registrar, Registration, RemoteWindow};
