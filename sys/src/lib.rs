//! libfabric's ABI, loaded at run time.
//!
//! The types are those of release 1.17, which every later release still serves. A program that uses
//! this crate builds with no C toolchain and runs where libfabric is absent.
#![allow(unsafe_code)]

#[allow(warnings, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;
mod calls;
mod library;

pub use bindings::*;
pub use calls::*;
pub use library::{API_VERSION, Library, LoadError, keeping_signal_handlers, spare_descriptors};
