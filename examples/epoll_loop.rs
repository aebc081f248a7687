//! An echo server in an epoll loop of its own, with no other thread: the worker, the listener and
//! each receiver are descriptors in it. Each is armed last before the wait.
//!
//! `cargo run --release --example epoll_loop [local|tcp]`

mod common;

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::{Result, ensure};
use ringwire::{Error, Hints, Listener, Receiver, RecvError, Sender, Wait, Worker};
use rustix::event::epoll;

const CLIENTS: usize = 3;

fn client(address: &ringwire::Address) -> Result<()> {
    let (mut sender, mut receiver) = ringwire::connect(address)?;
    for number in 0..2000u64 {
        sender.send(&number.to_le_bytes())?;
        ensure!(*receiver.recv()? == number.to_le_bytes(), "a wrong echo");
    }
    Ok(sender.close()?)
}

/// Echoes until the receiver is armed, and returns whether its stream goes on.
fn echo(sender: &mut Sender, receiver: &mut Receiver) -> Result<bool> {
    while !receiver.arm()? {
        loop {
            match receiver.try_recv() {
                Ok(message) => sender.send(&message)?,
                Err(RecvError::Empty) => break,
                Err(RecvError::Ended) => return Ok(false),
                Err(error) => return Err(error.into()),
            };
        }
    }
    Ok(true)
}

fn serve(worker: &Worker, listener: &Listener) -> Result<()> {
    let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    let watch = |descriptor: &dyn AsFd| {
        epoll::add(&poller, descriptor, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
    };
    let descriptor = worker.descriptor()?;
    watch(&descriptor)?;
    watch(&listener.descriptor())?;
    let (mut channels, mut finished, mut events) = (Vec::new(), 0, Vec::with_capacity(16));
    while finished < CLIENTS {
        while worker.poll(64)?.worked {}
        loop {
            let (sender, mut receiver) = match listener.next_request(Wait::Never) {
                Err(Error::TimedOut) => break,
                request => request?.accept(&[])?.split(),
            };
            watch(&receiver.descriptor()?)?;
            channels.push((sender, receiver));
        }
        for index in (0..channels.len()).rev() {
            let (sender, receiver) = &mut channels[index];
            if !echo(sender, receiver)? {
                epoll::delete(&poller, channels.swap_remove(index).1.descriptor()?)?;
                finished += 1;
            }
        }
        if finished < CLIENTS && worker.arm()? {
            let timeout = worker
                .deadline()
                .map(|deadline| deadline.saturating_duration_since(Instant::now()).try_into());
            events.clear();
            epoll::wait(
                &poller,
                rustix::buffer::spare_capacity(&mut events),
                timeout.transpose()?.as_ref(),
            )?;
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let worker = Worker::new()?;
    let listener = Listener::bind(
        common::url(),
        &Hints { worker: Some(worker.handle()), ..Hints::default() },
    )?;
    let clients = [(); CLIENTS].map(|()| {
        let address = listener.address().clone();
        std::thread::spawn(move || client(&address))
    });
    serve(&worker, &listener)?;
    let parks = worker.handle().stats().parks;
    drop(worker);
    clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))?;
    println!("{CLIENTS} clients echoed over {}, with {parks} sleeps", listener.address());
    Ok(())
}
