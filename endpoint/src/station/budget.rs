//! An inbox, and sharing out its room as credit.
//!
//! Credit is a plan and not a promise. A sender keeps its bytes until they have arrived, so what does
//! not fit after all can be dropped, and no peer can hold room by falling silent.

use std::collections::{HashMap, VecDeque};

use ringwire_ring::NoRecord;

use crate::connectionless::{Cause, Peer};
use crate::hopper::{Hopper, Piece};

const SHARE_MIN: u64 = 4 << 10;
const SHARE_MAX: u64 = 1 << 20;

/// One sender's part in a budget.
pub(super) struct Account {
    pub(super) peer: Peer,
    pub(super) piece: Piece,
    /// Everything before this is in the inbox.
    pub(super) delivered: u64,
    pub(super) credit: u64,
    /// Half of the sender's ring, so that it hears of arrivals before that is full.
    share_max: u64,
    /// Whether it is in each of the budget's queues.
    is_queued: [bool; 2],
}

impl Account {
    pub(super) fn new(peer: Peer, start: u64, ring_size: u64) -> Self {
        let (piece, share_max) = (Piece::default(), (ring_size / 2).clamp(SHARE_MIN, SHARE_MAX));
        Self { peer, piece, delivered: start, credit: start, share_max, is_queued: [false; 2] }
    }

    /// The end of the record that has begun to arrive.
    fn piece_end(&self) -> u64 {
        self.delivered + self.piece.len() + self.piece.lack()
    }
}

/// Where a run of one conversation's records is in the inbox.
struct Run {
    inbox_start: u64,
    conversation: u64,
    stream_start: u64,
}

pub(super) struct Budget {
    pub(super) hopper: Hopper<Peer>,
    /// The sum over all accounts of the credit beyond what has been delivered.
    promised: u64,
    /// How many accounts have had bytes or asked for credit lately.
    pub(super) active: u64,
    /// The conversations that wait for credit: those in the middle of a record, and the rest.
    queues: [VecDeque<u64>; 2],
    /// Those that have not all been read.
    runs: VecDeque<Run>,
}

impl Budget {
    pub(super) fn new(hopper: Hopper<Peer>) -> Self {
        Self { hopper, promised: 0, active: 1, queues: Default::default(), runs: VecDeque::new() }
    }

    fn capacity(&self) -> u64 {
        self.hopper.producer.ring().capacity() as u64
    }

    fn share(&self, account: &Account) -> u64 {
        (self.capacity() / 4 / self.active.max(1)).clamp(SHARE_MIN, account.share_max)
    }

    fn set_credit(&mut self, account: &mut Account, credit: u64) {
        self.promised = self.promised + credit - std::mem::replace(&mut account.credit, credit);
    }

    /// Takes the next bytes of a conversation, and returns whether they fit. It fails if they are
    /// not records.
    #[inline]
    pub(super) fn take(
        &mut self,
        conversation: u64,
        account: &mut Account,
        bytes: &[u8],
    ) -> Result<bool, Cause> {
        let end = account.delivered + account.piece.len() + bytes.len() as u64;
        let excess = end.saturating_sub(account.credit);
        let fits = excess == 0
            || (self.promised + excess <= self.capacity() / 2
                && self.hopper.has_room(self.promised + excess));
        if !fits || !self.hopper.has_room(end - account.delivered) {
            return Ok(false);
        }
        self.set_credit(account, account.credit.max(end));
        let runs = &mut self.runs;
        let label = |inbox_start| {
            runs.push_back(Run { inbox_start, conversation, stream_start: account.delivered });
            account.peer.clone()
        };
        self.hopper.pour(conversation, &mut account.piece, bytes, label).map_err(|error| {
            match error {
                NoRecord::Incomplete(_) => Cause::Oversized,
                _ => Cause::Corrupt,
            }
        })?;
        let delivered = end - account.piece.len();
        self.promised -= delivered - std::mem::replace(&mut account.delivered, delivered);
        while self
            .runs
            .get(1)
            .is_some_and(|next| next.inbox_start <= self.hopper.producer.ring().taken())
        {
            self.runs.pop_front();
        }
        Ok(true)
    }

    /// Queues a conversation for credit, if a record goes past that or half of its share is used.
    #[inline]
    pub(super) fn consider(&mut self, conversation: u64, account: &mut Account) {
        let end = account.piece_end();
        for (queue, needs) in [end > account.credit, end + self.share(account) / 2 > account.credit]
            .into_iter()
            .enumerate()
        {
            if needs && !std::mem::replace(&mut account.is_queued[queue], true) {
                self.queues[queue].push_back(conversation);
            }
        }
    }

    #[inline]
    pub(super) fn next_in_line(&self) -> Option<u64> {
        self.queues.iter().find_map(|queue| queue.front().copied())
    }

    /// Gives credit to the conversation that is next in line, or passes it over if it has gone.
    /// Returns whether there was room.
    pub(super) fn grant(&mut self, account: Option<&mut Account>) -> bool {
        let queue = usize::from(self.queues[0].is_empty());
        if let Some(account) = account {
            let credit = account
                .credit
                .max(account.piece_end() + if queue == 0 { 0 } else { self.share(account) });
            let promised = self.promised + credit - account.credit;
            // Half is left for finishing records, which so never wait for each other.
            if credit > account.credit
                && ((queue == 1 && promised > self.capacity() / 2)
                    || !self.hopper.has_room(promised))
            {
                return false;
            }
            self.set_credit(account, credit);
            account.is_queued[queue] = false;
        }
        self.queues[queue].pop_front();
        true
    }

    /// Whether senders wait for credit that others have and may not be using.
    pub(super) fn is_tight(&self) -> bool {
        self.next_in_line().is_some() && self.promised > self.capacity() / 8
    }

    /// Takes back credit, except that which finishes a record and an active sender's share. Returns
    /// whether there was any.
    pub(super) fn reclaim(&mut self, account: &mut Account, is_active: bool) -> bool {
        let kept = account.piece_end() + if is_active { self.share(account) } else { 0 };
        let has_excess = account.credit > kept;
        self.set_credit(account, account.credit.min(kept));
        has_excess
    }

    pub(super) fn close_account(&mut self, conversation: u64, account: &mut Account) {
        self.set_credit(account, account.delivered);
        let queues = self.queues.iter_mut().zip(account.is_queued).filter(|(_, is_in)| *is_in);
        queues.for_each(|(queue, _)| queue.retain(|&it| it != conversation));
    }

    /// Once the inbox has been dropped: where each conversation's first unread record is.
    pub(super) fn unread(&self) -> HashMap<u64, u64> {
        let producer = &self.hopper.producer;
        let ends =
            self.runs.iter().skip(1).map(|next| next.inbox_start - 8).chain([producer.committed()]);
        let (taken, runs): (_, Vec<_>) =
            (producer.ring().taken(), self.runs.iter().zip(ends).collect());
        // Of several runs of one conversation, the earliest is inserted last.
        let unread = runs.into_iter().rev().filter(|&(_, end)| end > taken);
        unread
            .map(|(run, _)| {
                (run.conversation, run.stream_start + taken.saturating_sub(run.inbox_start))
            })
            .collect()
    }
}
