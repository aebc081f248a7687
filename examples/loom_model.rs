//! Checking your own concurrent code with loom, on ringwire's real queues:
//!
//! `RUSTFLAGS="--cfg ringwire_loom" cargo test --release --example loom_model`
//!
//! The code under test is a tiny engine whose writer appends to a ring and publishes how far the
//! log is complete, and whose flusher trusts that position.

#[cfg(ringwire_loom)]
mod model {
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicU64, Ordering};

    /// With `planted_bug`, the writer announces an entry before it commits it.
    pub fn check(planted_bug: bool) {
        loom::model(move || {
            // The smallest ring keeps the model quick.
            let (mut writer, mut reader) = ringwire::ring::records(4096).unwrap();
            let appended = Arc::new(AtomicU64::new(0));
            let announce = appended.clone();
            let appender = loom::thread::spawn(move || {
                let mut slot = writer.reserve(5).unwrap();
                slot.copy_from_slice(b"entry");
                if planted_bug {
                    announce.store(1, Ordering::Release);
                }
                slot.commit();
                announce.store(1, Ordering::Release);
            });
            if appended.load(Ordering::Acquire) == 1 {
                assert_eq!(&*reader.try_recv().expect("an announced entry is missing"), b"entry");
            }
            appender.join().unwrap();
        });
    }

    #[test]
    fn the_engine_is_right() {
        check(false);
    }

    #[test]
    #[should_panic = "an announced entry is missing"]
    fn loom_catches_the_planted_bug() {
        check(true);
    }
}

fn main() {
    #[cfg(ringwire_loom)]
    model::check(false);
    #[cfg(not(ringwire_loom))]
    println!("build with RUSTFLAGS=\"--cfg ringwire_loom\" to run the model");
}
