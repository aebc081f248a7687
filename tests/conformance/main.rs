//! One suite for every wire, with the peer in a process of its own.
//!
//! Under `scripts/softroce-run` it runs on verbs, and elsewhere on every other wire.

mod calls;
mod connecting;
mod connectionless;
mod datagrams;
mod embedding;
mod endings;
mod endurance;
mod fencing;
mod grants;
mod guest;
mod inside;
mod keys;
mod limits;
mod log;
mod many;
mod memory;
mod messages;
mod provider;
mod scenarios;
mod support;
mod transfers;
mod versions;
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

/// Every tunnel has the same code above its packets, so what rides on a channel runs over one.
fn modules(wire: Wire) -> Vec<&'static [Case]> {
    let mut modules = vec![messages::CASES, datagrams::CASES, keys::CASES];
    modules.extend([scenarios::CASES, limits::CASES, guest::CASES, endurance::CASES]);
    if wire.has_packets() {
        modules.extend([connectionless::CASES, versions::CASES]);
    }
    if !(wire.has_packets() && wire.is_verbs()) {
        modules.extend([connecting::CASES, endings::CASES, memory::CASES]);
    }
    if !wire.has_packets() || wire.name == "sim" {
        modules.extend([grants::CASES, transfers::CASES, provider::CASES, workers::CASES]);
        // The guest is slow, and this mode has these on tcp.
        if wire.name != "verbs_tcp_mode" {
            modules.extend([calls::CASES, embedding::CASES, inside::CASES, many::CASES]);
            modules.extend([log::CASES, fencing::CASES]);
        }
    }
    modules
}

fn main() {
    if support::run_as_peer() {
        return;
    }
    let mut trials = Vec::new();
    for &wire in WIRES.iter().filter(|wire| wire.is_verbs() == support::verbs_host().is_some()) {
        for case in modules(wire).into_iter().flatten().filter(|case| (case.applies)(wire)) {
            trials.push(Trial::test(format!("{}::{}", wire.name, case.name), move || {
                support::within_time_limit(move || (case.run)(wire));
                Ok(())
            }));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}
