//! Models of the shipped pool. A cell stands for each buffer's bytes, so that loom fails a model in
//! which a buffer changes hands without ordering.
#![cfg(ringwire_loom)]
#![allow(unsafe_code)]

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;
use ringwire_mr::{Pool, PoolConfig};
use ringwire_sync::Wait;

const WHOLE: usize = 2 << 20;

struct Bytes(UnsafeCell<()>);

// SAFETY: the cell holds nothing. It is there for loom to check.
unsafe impl Sync for Bytes {}

impl Bytes {
    fn write(&self) {
        self.0.with_mut(|_| ());
    }
}

/// The pool has one slab's worth of memory.
fn model(body: impl Fn(Pool, Arc<Bytes>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 20_000;
    builder.check(move || {
        let config = PoolConfig { budget: WHOLE, fixed: Some(WHOLE), ..PoolConfig::default() };
        body(Pool::new(&config).unwrap(), Arc::new(Bytes(UnsafeCell::new(()))));
    });
}

#[test]
fn return_against_steal() {
    model(|pool, bytes| {
        let buffer = pool.try_take(WHOLE).unwrap();
        let (other, theirs) = (pool.clone(), bytes.clone());
        let thief = thread::spawn(move || other.try_take(WHOLE).inspect(|_| theirs.write()).ok());
        bytes.write();
        drop(buffer);
        let stolen = thief.join().unwrap();
        assert_ne!(stolen.is_some(), pool.try_take(WHOLE).is_ok());
    });
}

#[test]
fn take_against_steal() {
    [false, true].into_iter().for_each(take_and_steal);
}

fn take_and_steal(patient: bool) {
    model(move |pool, _| {
        drop(pool.try_take(WHOLE));
        let other = pool.clone();
        let thief = thread::spawn(move || other.try_take(WHOLE / 2).ok());
        // Both orders, since loom misses some that begin with this thread's loads.
        if patient {
            thread::yield_now();
        }
        let kept = pool.try_take(WHOLE).ok();
        assert_ne!(thief.join().unwrap().is_some(), kept.is_some());
    });
}

#[test]
fn a_slab_passes_blocks_on_in_order() {
    model(|pool, bytes| {
        let mut buffers = [(); 4].map(|()| pool.try_take(WHOLE / 4).ok());
        let (other, theirs) = (pool.clone(), bytes.clone());
        // The third return overflows the cache, which spills the second to its slab.
        let spilled = buffers[1].as_ref().unwrap().as_ptr().addr();
        let taker = thread::spawn(move || {
            let taken = other.try_take(WHOLE / 4).ok();
            taken.filter(|it| it.as_ptr().addr() == spilled).inspect(|_| theirs.write())
        });
        bytes.write();
        buffers[..3].fill_with(|| None);
        taker.join().unwrap();
    });
}

#[test]
fn no_lost_wake_up_for_a_waiter() {
    model(|pool, _| {
        let (buffer, other) = (pool.try_take(WHOLE).unwrap(), pool.clone());
        let waiter = thread::spawn(move || other.take(WHOLE, Wait::Forever).unwrap());
        drop(buffer);
        waiter.join().unwrap();
    });
}

#[test]
fn close_against_return() {
    model(|pool, _| {
        let buffer = pool.try_take(WHOLE).unwrap();
        let region = Arc::downgrade(&buffer.region());
        let closer = thread::spawn(|| drop(pool));
        drop(buffer);
        closer.join().unwrap();
        assert_eq!(region.strong_count(), 0, "the arena was left behind");
    });
}
