//! The log's part of [`crate::checks`].

use zerocopy::IntoBytes;

use super::hello::{Hello, Reply};
use super::{Lineage, Scanner};

/// The sample log, which starts at `START`.
pub(crate) const STORED: &[u8] = include_bytes!("../../../tests/samples/log-1");
const START: u64 = 4096;

fn lineage() -> Lineage {
    Lineage::from_bytes(include_bytes!("../../../tests/samples/lineage-1")).unwrap()
}

pub(crate) fn handshake(bytes: &[u8]) {
    assert!(Hello::decode(bytes).is_none_or(|hello| hello.as_bytes() == bytes));
    assert!(Reply::decode(bytes).is_none_or(|reply| reply.encode() == bytes));
    // Mutations would rarely get past the checksum by themselves.
    let sealed = [bytes, &crc_fast::crc32_iscsi(bytes).to_le_bytes()].concat();
    for theirs in [bytes, &sealed].into_iter().flat_map(Lineage::from_bytes) {
        assert_eq!(Lineage::from_bytes(&theirs.to_bytes()).unwrap(), theirs);
        assert!(theirs.epochs().is_sorted_by(|a, b| a.0 < b.0 && a.1 < b.1));
        let ours = lineage();
        for (follower, leader) in [(&ours, &theirs), (&theirs, &ours)] {
            // A follower goes on only from where it is, and only in its own log.
            let resumed = follower.resume_under(leader, 2 * START, 0);
            assert!(resumed.ok().is_none_or(|it| it == 2 * START && leader.id() == follower.id()));
        }
    }
}

/// A scan finds whole groups of `messages`, and the same ones if it is made in two pieces.
pub(crate) fn scan(bytes: &[u8], cut: usize, messages: &[&[u8]]) {
    for lineage in [lineage(), lineage().without_checksums()] {
        for start in [START, START - 64, u64::MAX - 127] {
            let whole = Scanner::new(&lineage, start, bytes);
            assert!(whole.end() - start <= bytes.len() as u64 && lineage.is_boundary(whole.end()));
            let found: Vec<_> = whole.records().map(|(_, payload)| payload).collect();
            assert!(messages.starts_with(&found) && whole.records().all(|it| it.0 <= whole.end()));
            let first = Scanner::new(&lineage, start, &bytes[..cut.min(bytes.len())]).end();
            let second = Scanner::new(&lineage, first, &bytes[(first - start) as usize..]);
            assert_eq!((second.end(), second.is_cut_off()), (whole.end(), whole.is_cut_off()));
        }
    }
    if bytes.starts_with(STORED) {
        assert!(Scanner::new(&lineage(), START, bytes).end() >= START + STORED.len() as u64);
    }
}

#[cfg(all(test, not(ringwire_loom)))]
pub(crate) fn samples(add: &mut impl FnMut(&str, &[u8])) {
    let lineage = lineage();
    let hello = Hello {
        wish: Hello::FOLLOW,
        log: Hello::fingerprint(lineage.id()),
        epoch: lineage.epoch().into(),
        digest: lineage.digest().into(),
        follower: 2.into(),
        position: START.into(),
    };
    add("log.follow", hello.as_bytes());
    add("log.leave", Hello { wish: Hello::LEAVE, ..hello }.as_bytes());
    add("log.records", &Reply::Records { run: 9 }.encode());
    add("log.gone", &Reply::Gone { oldest: START }.encode());
    for reply in [Reply::Lineage, Reply::Ahead, Reply::Left, Reply::Full, Reply::Busy, Reply::Taken]
    {
        add(&format!("log.{reply:?}"), &reply.encode());
    }
}
