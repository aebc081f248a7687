//! Safe code cannot keep a view of memory that is released or in flight.
//!
//! Each case makes two tests. One uses the view and then ends it, and compiles. The other swaps the
//! two steps, and must not. Only nightly's rustdoc checks the error codes.

macro_rules! cases {
    ($($name:ident $parameters:tt { $($view:tt)* } $using:block $ending:block $code:ident;)*) => {$(
        #[doc = cases!(@test "no_run", $parameters { $($view)* $using $ending })]
        #[doc = cases!(@test concat!("compile_fail,", stringify!($code)), $parameters {
            $($view)* $ending $using
        })]
        mod $name {}
    )*};
    (@test $kind:expr, $parameters:tt { $($body:tt)* }) => {
        concat!(
            "```", $kind, "\nuse ringwire::*;\nfn look(_: &[u8]) {}\nfn case", stringify!($parameters),
            " -> anyhow::Result<()> {", stringify!($($body)*), "Ok(()) }\n```"
        )
    };
}

cases! {
    message_after_release(receiver: &mut Receiver)
        { let message = receiver.recv()?; let view = &*message; }
        { look(view); } { drop(message); } E0505;
    message_after_the_next(receiver: &mut Receiver)
        { let message = receiver.recv()?; }
        { look(&{ message }); } { receiver.recv()?; } E0499;
    message_after_its_receiver(mut receiver: Receiver)
        { let message = receiver.recv()?; }
        { look(&{ message }); } { drop(receiver); } E0505;
    held_after_release(held: Held)
        { let view = &*held; }
        { look(view); } { drop(held); } E0505;
    received_batch_after_release(mut batch: RecvBatch<'_>)
        { let view = batch.messages().next().unwrap(); }
        { look(view); } { drop(batch); } E0505;
    bytes_after_consuming(reader: &mut ByteReader)
        { use std::io::BufRead; let view = reader.fill_buf()?; }
        { look(view); } { reader.consume(1); } E0499;

    slot_after_commit(mut slot: Slot<'_>)
        { let view = &mut *slot; }
        { view.fill(1); } { slot.commit(); } E0505;
    slot_after_the_next(sender: &mut Sender)
        { let slot = sender.reserve(8)?; }
        { look(&{ slot }); } { sender.send(b"next")?; } E0499;
    shared_slot_after_commit(mut slot: SharedSlot<'_>)
        { let view = &mut *slot; }
        { view.fill(1); } { slot.commit(); } E0505;
    slot_after_its_batch(mut batch: SendBatch<'_>)
        { let slot = batch.reserve(8)?; }
        { look(&{ slot }); } { batch.commit(); } E0505;

    buffer_after_release(buffer: Buffer)
        { let view = &*buffer; }
        { look(view); } { drop(buffer); } E0505;
    buffer_while_frozen(mut buffer: Buffer)
        { let view = &mut *buffer; }
        { view.fill(1); } { buffer.freeze(); } E0505;
    buffer_while_granted(remote: Remote, buffer: Buffer)
        { let view = &*buffer; }
        { look(view); } { _ = remote.grant_write(buffer, ..); } E0505;
    buffer_while_read_into(remote: Remote, token: Token, buffer: Buffer)
        { let view = &*buffer; }
        { look(view); } { _ = remote.read(token, 0, 8, buffer); } E0505;
    buffer_while_written_from(remote: Remote, token: Token, mut buffer: Buffer)
        { let view = &mut *buffer; }
        { view.fill(1); } { _ = remote.write(token, 0, buffer); } E0505;
    memory_while_lent(mut memory: Vec<u8>)
        { let view = &mut *memory; }
        { view.fill(1); } { Lender::register(memory, Access::LOCAL_READ); } E0505;

    log_batch_after_release(batch: log::Batch)
        { let view = &*batch; }
        { look(view); } { drop(batch); } E0505;
    log_record_after_its_batch(batch: log::Batch)
        { let (_, view) = batch.records().next().unwrap(); }
        { look(view); } { drop(batch); } E0505;
    payload_after_release(payload: Payload)
        { let view: &[u8] = &payload; }
        { look(view); } { drop(payload); } E0505;
    inbox_message_after_release(inbox: &mut connectionless::Inbox)
        { let (message, _) = inbox.recv()?; let view = &*message; }
        { look(view); } { drop(message); } E0505;
    inbox_message_after_the_next(inbox: &mut connectionless::Inbox)
        { let (message, _) = inbox.recv()?; }
        { look(&{ message }); } { inbox.recv()?; } E0499;
    datagram_after_the_next(inbox: &mut datagram::Inbox)
        { let (message, _) = inbox.recv()?; }
        { look(&{ message }); } { inbox.recv()?; } E0499;
    delivery_after_the_next(subscriber: &mut multicast::Subscriber)
        { let delivery = subscriber.recv()?; }
        { drop(delivery); } { subscriber.recv()?; } E0499;
}
