//! `memory://`: the whole protocol inside one process.

use std::collections::BTreeMap;
use std::sync::{Mutex, Weak};

use super::pipe::{Backlog, Landing, Pipe, Piped};
use super::{Description, Listening, Opener};
use crate::{Address, Error, lock_std as lock};

const PIPE_SIZE: usize = 64 << 10;

static LISTENERS: Mutex<BTreeMap<String, Weak<Backlog>>> = Mutex::new(BTreeMap::new());

fn landing(address: &Address) -> Landing {
    Landing {
        address: address.clone(),
        description: Description::without_fabric("memory"),
        _station: None,
    }
}

pub(super) fn dial(address: &Address) -> Result<Opener, Error> {
    let ((pipe, inbound, outbound), address) = (Pipe::new(PIPE_SIZE, None)?, address.clone());
    Ok(Box::new(move |site| {
        let peer = address.clone();
        let dial = move |greeting: &[u8]| {
            let backlog = lock(&LISTENERS).get(peer.as_ref()).and_then(Weak::upgrade);
            let pushed = backlog
                .and_then(|it| it.push(greeting.into(), peer.clone(), Pipe::of(outbound, inbound)));
            pushed.ok_or(Error::Unreachable { address: peer, cause: "nothing listens".into() })
        };
        Ok(Piped::new(pipe, landing(&address), address, Some(Box::new(dial)), &site))
    }))
}

pub(super) fn listen(address: &Address) -> Result<Listening, Error> {
    let (backlog, mut listeners) = (Backlog::new()?, lock(&LISTENERS));
    listeners.retain(|_, backlog| backlog.strong_count() > 0);
    if listeners.contains_key(address.as_ref()) {
        return Err(Error::AddressInUse(address.clone()));
    }
    listeners.insert(address.to_string(), std::sync::Arc::downgrade(&backlog));
    backlog.listen(landing(address))
}
