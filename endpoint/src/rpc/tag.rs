//! What tells requests and replies apart.

/// Every message starts with its kind and its call's number, four bytes each.
pub(crate) const TAG: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request = 1,
    Reply,
    Unanswered,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Tag {
    pub(crate) kind: Kind,
    pub(crate) id: u32,
}

impl Tag {
    /// Returns the room after it.
    #[inline]
    pub(crate) fn write(self, message: &mut [u8]) -> &mut [u8] {
        let (tag, rest) = message.split_at_mut(TAG);
        tag.copy_from_slice(&(u64::from(self.id) << 32 | self.kind as u64).to_le_bytes());
        rest
    }

    pub(crate) fn read(message: &[u8]) -> Option<Self> {
        let bits = u64::from_le_bytes(*message.first_chunk()?);
        let kind = [Kind::Request, Kind::Reply, Kind::Unanswered]
            .into_iter()
            .find(|&it| it as u32 == bits as u32)?;
        Some(Self { kind, id: (bits >> 32) as u32 })
    }
}
