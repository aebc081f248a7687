//! Records' checksums, and walking over records in plain bytes.

use crate::record::{HEADER, Header, Kind, span};

/// What binds a stream's checksums to that stream, so that another's records do not pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seal(u64);

/// Why no record was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRecord {
    /// It would take at least this many bytes, and there are fewer.
    Incomplete(usize),
    /// Its header is impossible, or its checksum is wrong.
    Invalid,
}

impl Seal {
    /// The seal of the stream that `identity` names.
    pub fn new(identity: &[u8]) -> Self {
        Self(crc_fast::crc32_iscsi(identity).into())
    }

    /// The checksum of the record at `position`, whose `body` is all that follows its header. One
    /// multiplication binds the rest, for less than a second pass of the CRC would cost.
    #[inline(always)]
    pub(crate) fn checksum(self, position: u64, header: Header, body: &[u8]) -> u32 {
        let bound = position ^ (self.0 << 32 | u64::from(header.0 as u32));
        crc_fast::crc32_iscsi(body) ^ (bound.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
    }
}

/// One record in plain bytes.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    header: Header,
    body: &'a [u8],
}

impl<'a> Record<'a> {
    /// A whole descriptor record that says nothing.
    pub const EMPTY_DESCRIPTOR: [u8; HEADER] = Header::new(Kind::Descriptor, 0).0.to_le_bytes();

    /// Writes a message with no checksum at the start of `room`, and returns its span.
    ///
    /// # Panics
    ///
    /// If it does not fit.
    pub fn write_message(room: &mut [u8], payload: &[u8]) -> usize {
        let (header, body) = room[..span(payload.len())].split_at_mut(HEADER);
        header.copy_from_slice(&Header::new(Kind::Message, payload.len()).0.to_le_bytes());
        body[..payload.len()].copy_from_slice(payload);
        body[payload.len()..].fill(0);
        span(payload.len())
    }

    /// The record that `bytes` start with.
    #[inline(always)]
    pub fn first(bytes: &'a [u8]) -> Result<Self, NoRecord> {
        let (header, rest) =
            bytes.split_first_chunk::<HEADER>().ok_or(NoRecord::Incomplete(HEADER))?;
        let header = Header(u64::from_le_bytes(*header));
        if !(header.is(Kind::Message) || header.is(Kind::Padding) || header.is(Kind::Descriptor)) {
            return Err(NoRecord::Invalid);
        }
        let span = span(header.len());
        let body = rest.get(..span - HEADER).ok_or(NoRecord::Incomplete(span))?;
        Ok(Self { header, body })
    }

    /// Like [`first`](Self::first), if the record was sealed at `position`.
    #[inline(always)]
    pub fn first_sealed(bytes: &'a [u8], position: u64, seal: Seal) -> Result<Self, NoRecord> {
        let record @ Self { header, body } = Self::first(bytes)?;
        let is_intact = seal.checksum(position, header, body) == (header.0 >> 32) as u32;
        is_intact.then_some(record).ok_or(NoRecord::Invalid)
    }

    /// How many bytes it takes.
    #[inline(always)]
    pub fn span(&self) -> usize {
        HEADER + self.body.len()
    }

    /// Whether it stands for bytes that travel outside the ring.
    #[inline(always)]
    pub fn is_descriptor(&self) -> bool {
        self.header.is(Kind::Descriptor)
    }

    /// Its payload, if it is a message.
    #[inline(always)]
    pub fn message(&self) -> Option<&'a [u8]> {
        self.header.is(Kind::Message).then(|| &self.body[..self.header.len()])
    }
}
