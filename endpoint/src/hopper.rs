//! Filling one ring with many streams' whole records, each run of them under its sender's name.

use std::sync::mpsc;
use std::task::{Poll, Waker, ready};

use ringwire_mr::{Placement, Pool};
use ringwire_ring::{Message, NoRecord, Producer, Reader, Record, RecvError, Ring, Wait};

use crate::Error;

/// Each stands for the next label in the queue.
const DIVIDER: [u8; 8] = Record::EMPTY_DESCRIPTOR;

/// The start of a record whose end has yet to come.
#[derive(Debug, Default)]
pub(crate) struct Piece(Vec<u8>);

impl Piece {
    pub(crate) fn len(&self) -> u64 {
        self.0.len() as u64
    }

    /// How many more bytes it needs, as far as is known.
    pub(crate) fn lack(&self) -> u64 {
        match Record::first(&self.0) {
            Err(NoRecord::Incomplete(span)) if !self.0.is_empty() => (span - self.0.len()) as u64,
            _ => 0,
        }
    }
}

/// The writing side. `L` labels a run of records.
pub(crate) struct Hopper<L> {
    pub(crate) producer: Producer,
    labels: mpsc::Sender<L>,
    /// The stream that the last run is of, or 0.
    current: u64,
}

/// The reading side.
#[derive(Debug)]
pub(crate) struct Chute<L> {
    pub(crate) reader: Reader,
    labels: mpsc::Receiver<L>,
}

pub(crate) fn hopper<L>(
    size: usize,
    pool: &Pool,
    placement: Placement,
) -> Result<(Hopper<L>, Chute<L>), Error> {
    let mirror = pool.mirror(size, placement)?.0;
    let ((producer, consumer), (sender, labels)) = (Ring::private(mirror)?, mpsc::channel());
    Ok((
        Hopper { producer, labels: sender, current: 0 },
        Chute { reader: Reader::new(consumer, 0), labels },
    ))
}

impl<L> Hopper<L> {
    /// The most that a record's span can be.
    pub(crate) fn span_max(&self) -> usize {
        self.producer.ring().capacity() / 8
    }

    /// Whether `len` bytes of records fit, with a label.
    #[inline]
    pub(crate) fn has_room(&mut self, len: u64) -> bool {
        let fits = |producer: &Producer| producer.room() as u64 >= len + DIVIDER.len() as u64;
        fits(&self.producer) || {
            self.producer.refresh();
            fits(&self.producer)
        }
    }

    /// Passes on a label by itself. There must be room.
    pub(crate) fn label(&mut self, label: L) {
        // A reader that has gone needs no label.
        let _ = self.labels.send(label);
        self.producer.space()[..DIVIDER.len()].copy_from_slice(&DIVIDER);
        self.producer.commit(DIVIDER.len());
        self.end_run();
    }

    /// The next record gets a label, whichever stream it is of.
    pub(crate) fn end_run(&mut self) {
        self.current = 0;
    }

    #[inline]
    fn begin_run(&mut self, stream: u64, label: impl FnOnce(u64) -> L) {
        if self.current != stream {
            self.label(label(self.producer.committed() + DIVIDER.len() as u64));
            self.current = stream;
        }
    }

    /// Passes on one message, and returns whether there was room.
    pub(crate) fn put(&mut self, stream: u64, message: &[u8], label: impl FnOnce() -> L) -> bool {
        let fits = self.has_room(message.len() as u64 + 16);
        if fits {
            self.begin_run(stream, |_| label());
            let span = Record::write_message(self.producer.space(), message);
            self.producer.commit(span);
        }
        fits
    }

    /// Passes on the records that `piece` and `bytes` complete, and keeps the rest in `piece`. There
    /// must be room for both. If they start a run, `label` is called with the position at which
    /// they go. It fails, with nothing passed on, if they are not messages and padding. One that
    /// is too large is `Incomplete`.
    #[inline]
    pub(crate) fn pour(
        &mut self,
        stream: u64,
        piece: &mut Piece,
        bytes: &[u8],
        label: impl FnOnce(u64) -> L,
    ) -> Result<(), NoRecord> {
        let span_max = self.span_max();
        // The piece takes its header, and then its body.
        let mut rest = bytes;
        while let (lack @ 1.., false) = (piece.lack() as usize, rest.is_empty()) {
            if piece.0.len() + lack > span_max {
                return Err(NoRecord::Incomplete(piece.0.len() + lack));
            }
            let (more, later) = rest.split_at(lack.min(rest.len()));
            piece.0.reserve_exact(lack);
            piece.0.extend_from_slice(more);
            rest = later;
        }
        let first = whole_records(&piece.0, span_max)?;
        let (whole, tail) = rest.split_at(whole_records(rest, span_max)?);
        if first + whole.len() > 0 {
            self.begin_run(stream, label);
            let space = self.producer.space();
            space[..first].copy_from_slice(&piece.0[..first]);
            space[first..first + whole.len()].copy_from_slice(whole);
            self.producer.commit(first + whole.len());
        }
        if first > 0 || !tail.is_empty() {
            piece.0 = tail.into();
        }
        Ok(())
    }
}

/// How many of `bytes` are whole records.
#[inline]
fn whole_records(bytes: &[u8], span_max: usize) -> Result<usize, NoRecord> {
    let mut len = 0;
    loop {
        match Record::first(&bytes[len..]) {
            Ok(record) if record.span() > span_max => {
                return Err(NoRecord::Incomplete(record.span()));
            }
            Ok(record) if !record.is_descriptor() => len += record.span(),
            Err(NoRecord::Incomplete(span)) if span <= span_max => return Ok(len),
            Err(too_large @ NoRecord::Incomplete(_)) => return Err(too_large),
            _ => return Err(NoRecord::Invalid),
        }
    }
}

impl<L> Chute<L> {
    /// Takes the label that is next, or else waits until a message is.
    #[inline]
    pub(crate) fn next_label(&mut self, wait: Wait) -> Result<Option<L>, RecvError> {
        match self.reader.recv_any(wait)? {
            (_divider, true) => Ok(self.labels.try_recv().ok()),
            (message, false) => {
                // Unreleased, it is received again.
                std::mem::forget(message);
                Ok(None)
            }
        }
    }
}

/// A chute whose labels only say whose the messages are.
#[derive(Debug)]
pub(crate) struct Labelled<L> {
    chute: Chute<L>,
    label: Option<L>,
}

impl<L> Labelled<L> {
    pub(crate) fn new(chute: Chute<L>) -> Self {
        Self { chute, label: None }
    }

    #[inline]
    pub(crate) fn recv(&mut self, wait: Wait) -> Result<(Message<'_>, &L), RecvError> {
        while let Some(label) = self.chute.next_label(wait)? {
            self.label = Some(label);
        }
        Ok((self.chute.reader.try_recv()?, self.label.as_ref().expect("a label comes first")))
    }

    pub(crate) fn poll_ready(&mut self, waker: &Waker) -> Poll<()> {
        loop {
            ready!(self.chute.reader.poll_ready(waker));
            let Ok(Some(label)) = self.chute.next_label(Wait::Never) else {
                return Poll::Ready(());
            };
            self.label = Some(label);
        }
    }
}
