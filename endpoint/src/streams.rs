//! Channels as `Stream` and `Sink`, and with the `tokio` feature as `AsyncRead` and `AsyncWrite`.
//!
//! Committed messages leave by themselves, so flushing one of these waits for nothing. Closing or
//! shutting down waits for delivery.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;
use ringwire_ring::{Held, RecvError, SendError};

use crate::{Receiver, Sender};

/// Ends with the sender's clean end. A failure is an item, and is repeated.
impl Stream for Receiver {
    type Item = Result<Held, RecvError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        ready!(self.poll_as_task(context.waker()));
        Poll::Ready(match self.try_recv() {
            Err(RecvError::Ended) => None,
            message => Some(message.map(ringwire_ring::Message::hold)),
        })
    }
}

/// Copies each item into the ring as one message.
impl<T: AsRef<[u8]>> Sink<T> for Sender {
    type Error = SendError;

    fn poll_ready(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), SendError>> {
        let largest = self.message_size_max();
        self.poll_room(largest, context.waker())
    }

    fn start_send(mut self: Pin<&mut Self>, message: T) -> Result<(), SendError> {
        self.try_send(message.as_ref()).map(drop)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<(), SendError>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), SendError>> {
        self.get_mut().poll_closed(context.waker())
    }
}

#[cfg(feature = "tokio")]
mod with_tokio {
    use std::io::{self, BufRead};

    use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

    use super::*;
    use crate::ByteReader;

    impl AsyncWrite for Sender {
        fn poll_write(
            mut self: Pin<&mut Self>,
            context: &mut Context<'_>,
            bytes: &[u8],
        ) -> Poll<io::Result<usize>> {
            let piece = self.first_piece(bytes);
            if !piece.is_empty() {
                ready!(self.poll_room(piece.len(), context.waker()))?;
                self.try_send(piece)?;
            }
            Poll::Ready(Ok(piece.len()))
        }

        fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Ok(()))
        }

        fn poll_shutdown(
            mut self: Pin<&mut Self>,
            context: &mut Context<'_>,
        ) -> Poll<io::Result<()>> {
            self.poll_closed(context.waker()).map_err(Into::into)
        }
    }

    impl AsyncBufRead for ByteReader {
        fn poll_fill_buf(
            self: Pin<&mut Self>,
            context: &mut Context<'_>,
        ) -> Poll<io::Result<&[u8]>> {
            let this = self.get_mut();
            ready!(this.poll_bytes(context.waker()));
            Poll::Ready(this.fill_buf())
        }

        fn consume(self: Pin<&mut Self>, len: usize) {
            BufRead::consume(self.get_mut(), len);
        }
    }

    impl AsyncRead for ByteReader {
        fn poll_read(
            mut self: Pin<&mut Self>,
            context: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            let bytes = ready!(self.as_mut().poll_fill_buf(context))?;
            let len = bytes.len().min(buffer.remaining());
            buffer.put_slice(&bytes[..len]);
            AsyncBufRead::consume(self, len);
            Poll::Ready(Ok(()))
        }
    }
}
