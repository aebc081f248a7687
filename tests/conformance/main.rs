//! One suite for every wire, with the peer in a process of its own.
//!
//! Under `scripts/softroce-run` it runs on verbs, and elsewhere on every other wire.

mod calls;
mod connecting;
mod embedding;
mod endings;
mod fencing;
mod grants;
mod inside;
mod log;
mod many;
mod memory;
mod messages;
mod provider;
mod support;
mod transfers;
mod workers;

use libtest_mimic::{Arguments, Trial};

use crate::support::{WIRES, Wire};

/// A test, and the wires that it means something on.
pub struct Case {
    name: &'static str,
    run: fn(Wire),
    applies: fn(Wire) -> bool,
}

/// Lists a module's tests, each with an optional condition on the wire.
#[macro_export]
macro_rules! cases {
    ($($name:ident $(if $applies:expr)?),* $(,)?) => {
        pub const CASES: &[$crate::Case] = &[$($crate::Case {
            name: stringify!($name),
            run: $name,
            applies: |_wire| true $(&& ($applies as fn($crate::support::Wire) -> bool)(_wire))?,
        }),*];
    };
}

fn main() {
    if support::run_as_peer() {
        return;
    }
    let modules = [
        connecting::CASES,
        endings::CASES,
        calls::CASES,
        embedding::CASES,
        inside::CASES,
        log::CASES,
        fencing::CASES,
        many::CASES,
        grants::CASES,
        transfers::CASES,
        memory::CASES,
        messages::CASES,
        provider::CASES,
        workers::CASES,
    ];
    let mut trials = Vec::new();
    for &wire in WIRES.iter().filter(|wire| wire.is_verbs() == support::verbs_host().is_some()) {
        for case in modules.into_iter().flatten().filter(|case| (case.applies)(wire)) {
            trials.push(Trial::test(format!("{}::{}", wire.name, case.name), move || {
                support::within_time_limit(move || (case.run)(wire));
                Ok(())
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
