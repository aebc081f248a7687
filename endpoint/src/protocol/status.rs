//! The control message: everything that one side has to say, so that only the latest matters.

use ringwire_ring::Fault;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Status {
    // About the stream that the speaker receives.
    pub(crate) arrived: u64,
    pub(crate) released: u64,
    /// The peer may send up to here.
    pub(crate) credit: u64,
    /// How many times bytes have been dropped, to be sent again from `arrived`.
    pub(crate) refusals: u64,
    pub(crate) acknowledged: u64,
    /// The stream's end has arrived.
    pub(crate) end_seen: bool,
    /// The receiver was dropped, having read up to here.
    pub(crate) receiver_gone: Option<u64>,

    // About the stream that the speaker sends.
    /// Report as soon as this much has arrived.
    pub(crate) want_arrived: u64,
    /// Report as soon as this much is released.
    pub(crate) want_released: u64,
    pub(crate) quorum: u64,
    /// Where and how the stream ends.
    pub(crate) end: Option<(u64, Result<(), Fault>)>,

    /// The speaker has transfers, reads or writes to finish, even if both streams are over.
    pub(crate) busy: bool,
    /// The speaker needs nothing more and will say nothing more: hang up.
    pub(crate) done: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Encoded {
    flags: U32,
    ending: U32,
    /// `arrived`, `released`, where the receiver stopped, `want_arrived`, `want_released`, the end,
    /// `acknowledged`, `quorum`, `credit`, `refusals`.
    positions: [U64; 10],
}

impl Status {
    pub(crate) const SIZE: usize = size_of::<Encoded>();

    pub(crate) fn encode(&self) -> [u8; Self::SIZE] {
        let flags = [self.end_seen, self.receiver_gone.is_some(), self.done, self.busy];
        let (end, ending) = self.end.unzip();
        let (read, end) = (self.receiver_gone.unwrap_or(0), end.unwrap_or(0));
        let positions = [
            self.arrived,
            self.released,
            read,
            self.want_arrived,
            self.want_released,
            end,
            self.acknowledged,
            self.quorum,
            self.credit,
            self.refusals,
        ];
        zerocopy::transmute!(Encoded {
            flags: flags.into_iter().rfold(0, |bits, flag| bits << 1 | u32::from(flag)).into(),
            ending: Fault::encode(ending).into(),
            positions: positions.map(U64::new),
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let encoded = Encoded::read_from_bytes(bytes).map_err(|_| Fault::Corrupt)?;
        let [
            arrived,
            released,
            read,
            want_arrived,
            want_released,
            end,
            acknowledged,
            quorum,
            credit,
            refusals,
        ] = encoded.positions.map(U64::get);
        let [end_seen, gone, done, busy] = [1, 2, 4, 8].map(|bit| encoded.flags.get() & bit != 0);
        let (end, receiver_gone) =
            (Fault::decode(encoded.ending.get()).map(|ending| (end, ending)), gone.then_some(read));
        Ok(Self {
            arrived,
            released,
            credit,
            refusals,
            acknowledged,
            quorum,
            end_seen,
            receiver_gone,
            want_arrived,
            want_released,
            end,
            busy,
            done,
        })
    }
}
