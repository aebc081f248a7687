//! `sim://`: packets within one process, treated as badly as any network may.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use super::{Carrier, Route, Sent};
use crate::{Address, Error, lock_std as lock};

const PACKET_MAX: usize = 8 << 10;
/// A packet can overtake this many.
const REORDERING: usize = 8;
/// One send in this many is refused, and one in this many is repeated.
const ODDS: u32 = 64;
const LOSS_ODDS: u32 = 4096;
/// Beyond this many waiting packets, sends are refused.
const QUEUED_MAX: usize = 1024;

struct Mailbox {
    packets: Mutex<VecDeque<Vec<u8>>>,
    reader: Waker,
}

static MAILBOXES: Mutex<BTreeMap<String, Weak<Mailbox>>> = Mutex::new(BTreeMap::new());

struct Sim {
    mailbox: Arc<Mailbox>,
    random: fastrand::Rng,
}

pub(super) fn open(address: &Address, waker: &Waker) -> Result<(Box<dyn Carrier>, Address), Error> {
    let mut mailboxes = lock(&MAILBOXES);
    mailboxes.retain(|_, mailbox| mailbox.strong_count() > 0);
    if mailboxes.contains_key(address.site()) {
        return Err(Error::AddressInUse(address.clone()));
    }
    let mailbox = Arc::new(Mailbox { packets: Mutex::default(), reader: waker.clone() });
    mailboxes.insert(address.site().into(), Arc::downgrade(&mailbox));
    Ok((
        Box::new(Sim { mailbox, random: fastrand::Rng::with_seed(fastrand::u64(..)) }),
        address.clone(),
    ))
}

impl Carrier for Sim {
    fn packet_max(&self) -> usize {
        PACKET_MAX
    }

    fn send(&mut self, route: &Route, parts: [&[u8]; 2]) -> Sent {
        let Some(mailbox) = lock(&MAILBOXES).get(route.address.site()).and_then(Weak::upgrade)
        else {
            return Sent::Refused;
        };
        let mut packets = lock(&mailbox.packets);
        if packets.len() >= QUEUED_MAX || self.random.u32(..ODDS) == 0 {
            return Sent::Refused;
        }
        let copies = usize::from(self.random.u32(..LOSS_ODDS) > 0)
            + usize::from(self.random.u32(..ODDS) == 0);
        for _ in 0..copies {
            let place = self.random.usize(packets.len().saturating_sub(REORDERING)..=packets.len());
            packets.insert(place, parts.concat());
        }
        drop(packets);
        mailbox.reader.wake_by_ref();
        Sent::Taken
    }

    fn poll(&mut self, receive: &mut dyn FnMut(&[u8])) -> bool {
        let packets = std::mem::take(&mut *lock(&self.mailbox.packets));
        packets.iter().for_each(|packet| receive(packet));
        !packets.is_empty()
    }

    fn may_sleep(&mut self) -> bool {
        true
    }
}
