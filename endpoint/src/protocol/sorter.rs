//! Putting a stream's frames in order, whatever order they come in and however often.

use std::collections::BTreeMap;

/// More early frames than this mean that one has been lost.
const EARLY_MAX: usize = 2048;

#[derive(Debug)]
pub(crate) struct Sorter {
    /// Everything before this has been passed on.
    pub(crate) arrived: u64,
    early: BTreeMap<u64, Box<[u8]>>,
    early_bytes: u64,
}

impl Sorter {
    pub(crate) fn new(start: u64) -> Self {
        Self { arrived: start, early: BTreeMap::new(), early_bytes: 0 }
    }

    /// Passes on whatever now follows without a gap. A frame that is early is kept if it ends by
    /// `limit`. Returns `false` if bytes were dropped, as they are when `take` returns `false`.
    #[inline]
    pub(crate) fn place(
        &mut self,
        position: u64,
        bytes: &[u8],
        limit: u64,
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> bool {
        if position > self.arrived {
            return self.keep(position, bytes, limit);
        }
        self.pass(position, bytes, &mut take) && self.resume(take)
    }

    /// Passes on the early frames that no longer are.
    #[inline]
    pub(crate) fn resume(&mut self, mut take: impl FnMut(&[u8]) -> bool) -> bool {
        while let Some(first) = self.early.first_entry().filter(|it| *it.key() <= self.arrived) {
            let (position, bytes) = first.remove_entry();
            self.early_bytes -= bytes.len() as u64;
            if !self.pass(position, &bytes, &mut take) {
                return false;
            }
        }
        true
    }

    #[inline]
    fn pass(&mut self, position: u64, bytes: &[u8], take: &mut impl FnMut(&[u8]) -> bool) -> bool {
        let new = bytes.get((self.arrived - position) as usize..).unwrap_or_default();
        let is_taken = new.is_empty() || take(new);
        self.arrived += if is_taken { new.len() as u64 } else { 0 };
        is_taken
    }

    /// Keeps a frame for later, if it ends by `limit` and there is room.
    pub(crate) fn keep(&mut self, position: u64, bytes: &[u8], limit: u64) -> bool {
        let (len, room) = (bytes.len() as u64, limit.saturating_sub(self.arrived));
        if self.early.get(&position).is_some_and(|known| known.len() >= bytes.len()) {
            return true;
        } else if position.saturating_add(len) > limit
            || self.early_bytes + len > room
            || self.early.len() >= EARLY_MAX
        {
            return false;
        }
        self.early_bytes += len;
        self.early_bytes -=
            self.early.insert(position, bytes.into()).map_or(0, |it| it.len() as u64);
        true
    }

    /// Drops the early frames, and returns whether there were any.
    pub(crate) fn forget_early(&mut self) -> bool {
        self.early_bytes = 0;
        !std::mem::take(&mut self.early).is_empty()
    }

    /// The ranges from `arrived` to `end` that it does not have.
    pub(crate) fn missing(&self, end: u64) -> impl Iterator<Item = std::ops::Range<u64>> {
        let kept = self.early.iter().map(|(&start, bytes)| (start, start + bytes.len() as u64));
        let holes = kept.chain([(end, end)]).scan(self.arrived, move |from, (start, stop)| {
            Some(std::mem::replace(from, stop.max(*from))..start.min(end))
        });
        holes.filter(|hole| !hole.is_empty())
    }
}
