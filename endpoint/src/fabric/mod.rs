//! Owned libfabric objects: the only callers of `ringwire-sys`.
#![allow(unsafe_code)]

mod cache;
mod domain;
mod endpoint;
mod events;
mod info;
mod object;
mod passive;
mod registry;
mod sockets;

pub(crate) use domain::{Domain, Domains, Notice};
pub(crate) use endpoint::{Endpoint, Region, Span};
pub(crate) use info::Info;
pub use info::{Provider, libfabric_version, providers};
pub(crate) use passive::{ConnectionRequest, PassiveEndpoint};
