//! Times several producers and one consumer. Each producer's serial numbers start with its own.

use anyhow::{Context, Result, ensure};

use super::{Pattern, Patterned, process, with_best_pattern};

const SERIAL_BITS: u32 = 48;

/// One producer's end. Implementations must be inlined.
pub trait Post: Send {
    /// Sends a message of `len` bytes that `fill` writes.
    fn post(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()>;
}

/// The consumer's end. Implementations must be inlined.
pub trait Collect {
    /// Waits for the next message, and shows it to `read`.
    fn collect<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> Result<T>;
}

/// Sends `count` messages in all, from a thread for each of `posts`, while `meanwhile` runs here.
/// One producer is pinned to the first core; more go where the system puts them.
pub fn produce(
    posts: &mut [impl Post],
    size: usize,
    count: u64,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    ensure!(size >= 8, "with several producers, a message needs 8 bytes to say whose it is");
    let producers = posts.len() as u64;
    std::thread::scope(|scope| {
        let spawn = |(post, producer): (_, u64)| {
            let first = producer << SERIAL_BITS;
            let serials = first..first + (count + producer) / producers;
            scope.spawn(move || {
                if producers == 1 { process::pin(process::cores()[0]) } else { process::unpin() }?;
                with_best_pattern(Producing { post, size, serials })
            })
        };
        let threads: Vec<_> = posts.iter_mut().zip(0..).map(spawn).collect();
        meanwhile()?;
        threads.into_iter().try_for_each(|thread| thread.join().expect("a producer panicked"))
    })
}

/// Receives and checks what [`produce`] sends.
pub fn consume(source: &mut impl Collect, size: usize, producers: usize, count: u64) -> Result<()> {
    with_best_pattern(Consuming {
        source,
        size,
        next: (0..producers as u64).map(|it| it << SERIAL_BITS).collect(),
        count,
    })
}

struct Producing<'a, P> {
    post: &'a mut P,
    size: usize,
    serials: std::ops::Range<u64>,
}

impl<P: Post> Patterned for Producing<'_, P> {
    type Output = Result<()>;

    #[inline(always)]
    fn run(self, pattern: impl Pattern) -> Result<()> {
        for serial in self.serials {
            self.post.post(
                self.size,
                #[inline(always)]
                |bytes| pattern.fill(bytes, serial),
            )?;
        }
        Ok(())
    }
}

struct Consuming<'a, C> {
    source: &'a mut C,
    size: usize,
    next: Vec<u64>,
    count: u64,
}

impl<C: Collect> Patterned for Consuming<'_, C> {
    type Output = Result<()>;

    #[inline(always)]
    fn run(mut self, pattern: impl Pattern) -> Result<()> {
        for _ in 0..self.count {
            let checked = self.source.collect(
                #[inline(always)]
                |bytes| {
                    let next = self.next.get_mut(
                        (u64::from_le_bytes(*bytes.first_chunk()?) >> SERIAL_BITS) as usize,
                    )?;
                    *next += 1;
                    (bytes.len() == self.size && pattern.check(bytes, *next - 1)).then_some(())
                },
            );
            checked?.context("a message arrived damaged or out of its producer's order")?;
        }
        Ok(())
    }
}
