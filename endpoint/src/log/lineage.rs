//! Which log a run of bytes belongs to, and who wrote which of them.

use ringwire_ring::{Ring, Seal};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::LogError;

const MAGIC: [u8; 4] = *b"RWLG";
const VERSION: u8 = 1;
const BLOCK_SIZES: std::ops::RangeInclusive<usize> = 8..=4096;

/// A log's identity and format, and where each of its epochs began.
///
/// Store it beside the log's bytes, since their checksums cannot be checked without it. An epoch
/// ends where the next begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lineage {
    id: u128,
    block_size: usize,
    checksums: bool,
    /// Numbers and starts both grow.
    epochs: Vec<Epoch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Epoch {
    number: u64,
    start: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Heading {
    magic: [u8; 4],
    version: u8,
    checksums: u8,
    block_size_log2: u8,
    zero: u8,
    id: U128,
}

impl Lineage {
    /// The most epochs. Leave out those whose bytes no one has any more.
    pub const EPOCHS_MAX: usize = 1 << 16;

    /// A log with checksums, no blocks and no epoch yet. `id` is any number that no other log has,
    /// such as a UUID.
    pub fn new(id: u128) -> Self {
        Self { id, block_size: 8, checksums: true, epochs: Vec::new() }
    }

    /// Like [`new`](Self::new), for a log that pads each commit group to `block_size`, a power of
    /// two up to 4096. Its batches are then aligned in address, length and position, for O_DIRECT.
    pub fn with_blocks(id: u128, block_size: usize) -> Result<Self, LogError> {
        if !block_size.is_power_of_two() || !BLOCK_SIZES.contains(&block_size) {
            let problem =
                format!("a block size of {block_size} is not a power of two from 8 to 4096");
            return Err(LogError::setting(problem));
        }
        Ok(Self { block_size, ..Self::new(id) })
    }

    /// Turns checksums off. Neither a follower nor a [`Scanner`](super::Scanner) can then tell a
    /// damaged, torn or stale record from a good one.
    pub fn without_checksums(self) -> Self {
        Self { checksums: false, ..self }
    }

    /// Ends the last epoch at `start`, and begins epoch `number` there. Epochs that would begin
    /// later are forgotten.
    pub fn begin_epoch(&mut self, number: u64, start: u64) -> Result<(), LogError> {
        let kept = self.epochs.partition_point(|epoch| epoch.start < start);
        if number <= self.epoch() {
            let last = self.epoch();
            return Err(LogError::setting(format!(
                "epoch {number} is not after {last}; use a greater one"
            )));
        } else if kept == Self::EPOCHS_MAX {
            return Err(LogError::setting(format!(
                "a lineage has {kept} epochs at most; leave out the oldest"
            )));
        }
        self.check_position(start)?;
        if start > Ring::START_MAX / 2 {
            return Err(LogError::setting(format!(
                "an epoch cannot start at {start}; start at 2^62 or before"
            )));
        }
        self.epochs.truncate(kept);
        self.epochs.push(Epoch { number, start });
        Ok(())
    }

    pub(super) fn check_position(&self, position: u64) -> Result<(), LogError> {
        if self.is_boundary(position) && position <= Ring::START_MAX {
            return Ok(());
        }
        let size = self.block_size;
        Err(LogError::setting(format!(
            "{position} is no position of this log; use a multiple of {size} up to 2^63, such as the end of a batch"
        )))
    }

    /// The log's identity.
    pub fn id(&self) -> u128 {
        self.id
    }

    /// What every batch's address, length and position are multiples of: 8 without blocks.
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// The last epoch, or 0 if there is none.
    pub fn epoch(&self) -> u64 {
        self.epochs.last().map_or(0, |epoch| epoch.number)
    }

    /// The last epoch that had begun by `position`, or 0. Of two copies of a log, the one with the
    /// greater `(epoch_at(end), end)` is the more recent.
    pub fn epoch_at(&self, position: u64) -> u64 {
        self.index_at(position).map_or(0, |index| self.epochs[index].number)
    }

    /// Each epoch's number and start, oldest first.
    pub fn epochs(&self) -> impl DoubleEndedIterator<Item = (u64, u64)> {
        self.epochs.iter().map(|epoch| (epoch.number, epoch.start))
    }

    fn index_at(&self, position: u64) -> Option<usize> {
        self.epochs.partition_point(|epoch| epoch.start <= position).checked_sub(1)
    }

    fn end_of(&self, index: usize) -> u64 {
        self.epochs.get(index + 1).map_or(u64::MAX, |next| next.start)
    }

    #[inline]
    pub(super) fn is_boundary(&self, position: u64) -> bool {
        position & (self.block_size as u64 - 1) == 0
    }

    /// How the records from `position` on are sealed, and where their epoch ends.
    pub(super) fn seal_at(&self, position: u64) -> Option<(Option<Seal>, u64)> {
        let index = self.index_at(position)?;
        let identity =
            [self.id as u64, (self.id >> 64) as u64, self.epochs[index].number].map(U64::new);
        Some((self.checksums.then(|| Seal::new(identity.as_bytes())), self.end_of(index)))
    }

    /// Where a follower with this lineage and bytes up to `position` goes on under `leader`'s.
    pub(super) fn resume_under(
        &self,
        leader: &Self,
        position: u64,
        epoch_min: u64,
    ) -> Result<u64, LogError> {
        let known = self.epoch().max(epoch_min);
        if self.format() != leader.format() {
            return Err(LogError::OtherLog { ours: self.format(), theirs: leader.format() });
        } else if leader.epoch() < known {
            return Err(LogError::StaleLeader { leader: leader.epoch(), known });
        }
        // An epoch has one leader, so two logs agree up to where either left the last that they share.
        let shared = self.epochs.iter().enumerate().rev().find_map(|(ours, epoch)| {
            Some((ours, leader.epochs.binary_search_by_key(&epoch.number, |it| it.number).ok()?))
        });
        let origin = leader.epochs.first().ok_or(LogError::Unrelated)?.start;
        let agreed = match (shared, self.epochs.first()) {
            (Some((ours, theirs)), _) if self.epochs[ours] != leader.epochs[theirs] => {
                return Err(LogError::EpochReused(self.epochs[ours].number));
            }
            (Some((ours, theirs)), _) => self.end_of(ours).min(leader.end_of(theirs)),
            (None, None) if position == 0 || position == origin => return Ok(origin),
            (None, Some(first)) if first.start == origin => origin,
            (None, _) => return Err(LogError::Unrelated),
        };
        if agreed < position {
            Err(LogError::Diverged { truncate_to: agreed })
        } else {
            Ok(position)
        }
    }

    fn format(&self) -> String {
        let checksums = if self.checksums { "with" } else { "without" };
        format!("log {:#x} in blocks of {}, {checksums} checksums", self.id, self.block_size)
    }

    /// The bytes to store. They end in a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let heading = Heading {
            magic: MAGIC,
            version: VERSION,
            checksums: self.checksums.into(),
            block_size_log2: self.block_size.ilog2() as u8,
            zero: 0,
            id: self.id.into(),
        };
        let epochs: Vec<_> =
            self.epochs().map(|(number, start)| [number, start].map(U64::new)).collect();
        let mut bytes = [heading.as_bytes(), epochs.as_bytes()].concat();
        bytes.extend(crc_fast::crc32_iscsi(&bytes).to_le_bytes());
        bytes
    }

    /// Tells it from other lineages of its log.
    pub(super) fn digest(&self) -> u32 {
        u32::from_le_bytes(*self.to_bytes().last_chunk().expect("they end in a checksum"))
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, LogError> {
        let damaged = || {
            LogError::setting(
                "these bytes are not a whole lineage; restore them from another copy of the log",
            )
        };
        let (bytes, checksum) = U32::read_from_suffix(bytes).map_err(|_| damaged())?;
        let (heading, epochs) = Heading::read_from_prefix(bytes).map_err(|_| damaged())?;
        let (epochs, rest) = epochs.as_chunks::<16>();
        if heading.magic != MAGIC || checksum != crc_fast::crc32_iscsi(bytes) {
            return Err(damaged());
        } else if heading.version != VERSION {
            let version = heading.version;
            return Err(LogError::setting(format!(
                "the lineage is of format {version}, and this release reads {VERSION}; upgrade ringwire"
            )));
        } else if !rest.is_empty() {
            return Err(damaged());
        }
        let block_size = 1usize.checked_shl(heading.block_size_log2.into()).unwrap_or(0);
        let mut lineage = Self::with_blocks(heading.id.get(), block_size)?;
        lineage.checksums = heading.checksums != 0;
        for &epoch in epochs {
            let [number, start]: [U64; 2] = zerocopy::transmute!(epoch);
            lineage.begin_epoch(number.get(), start.get())?;
        }
        Ok(lineage)
    }
}
