//! Finding the valid records in a log's bytes.

use ringwire_ring::{NoRecord, Record};

use super::Lineage;

/// Checks a log's records, each once, as their bytes come.
#[derive(Debug)]
pub(super) struct Verifier {
    /// The end of the last valid record.
    pub(super) position: u64,
    /// The end of the last whole commit group.
    pub(super) group_end: u64,
}

impl Verifier {
    pub(super) fn new(position: u64) -> Self {
        Self { position, group_end: position }
    }

    /// Goes through `bytes`, which are those from its position on, until a group ends at `enough` or
    /// later.
    pub(super) fn advance(
        &mut self,
        lineage: &Lineage,
        mut bytes: &[u8],
        enough: u64,
    ) -> Result<(), NoRecord> {
        while self.group_end < enough {
            let (seal, epoch_end) = lineage.seal_at(self.position).ok_or(NoRecord::Invalid)?;
            let Self { mut position, mut group_end } = *self;
            let outcome = loop {
                let record = match seal {
                    Some(seal) => Record::first_sealed(bytes, position, seal),
                    None => Record::first(bytes),
                };
                let span = match record {
                    Ok(record) if record.span() as u64 <= epoch_end - position => record.span(),
                    other => break Err(other.err().unwrap_or(NoRecord::Invalid)),
                };
                (bytes, position) = (&bytes[span..], position + span as u64);
                if lineage.is_boundary(position) {
                    group_end = position;
                    if position >= enough.min(epoch_end) {
                        break Ok(());
                    }
                }
            };
            *self = Self { position, group_end };
            outcome?;
        }
        Ok(())
    }
}

/// The valid part of a log's stored bytes.
///
/// It stops before the first commit group with a record that is cut off, torn, zeroed, or left from
/// another log, position or epoch. Truncate the file there before appending to it.
#[derive(Clone, Copy, Debug)]
pub struct Scanner<'a> {
    valid: &'a [u8],
    start: u64,
    is_cut_off: bool,
}

impl<'a> Scanner<'a> {
    /// Checks `bytes`, which are the log's from `start` on: the start of a batch, or an earlier
    /// scan's end.
    pub fn new(lineage: &Lineage, start: u64, bytes: &'a [u8]) -> Self {
        let mut verifier = Verifier::new(start);
        let stop = verifier.advance(lineage, bytes, u64::MAX);
        let valid = &bytes[..(verifier.group_end - start) as usize];
        Self { valid, start, is_cut_off: matches!(stop, Err(NoRecord::Incomplete(_))) }
    }

    /// The last valid position.
    pub fn end(&self) -> u64 {
        self.start + self.valid.len() as u64
    }

    /// Whether it stopped only because the bytes did. If there are more, as when a file is read in
    /// pieces, scan again from [`end`](Self::end).
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    /// The valid records.
    pub fn records(&self) -> Records<'a> {
        Records { bytes: self.valid, position: self.start }
    }
}

/// Each record's position, as its append returned it, and its payload.
#[derive(Clone, Debug)]
pub struct Records<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) position: u64,
}

impl<'a> Iterator for Records<'a> {
    type Item = (u64, &'a [u8]);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        loop {
            let record = Record::first(self.bytes).ok()?;
            self.bytes = &self.bytes[record.span()..];
            self.position += record.span() as u64;
            if let Some(payload) = record.message() {
                return Some((self.position, payload));
            }
        }
    }
}
