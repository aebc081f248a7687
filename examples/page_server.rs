//! A page server: clients store and fetch 4 KiB to 1 MiB pages of a real file, many at a time.
//!
//! The disk and the network use the same pool buffers. io_uring reads into them with O_DIRECT and
//! they are sent as they are; a stored page lands in one and is written from there.
//!
//! `cargo run --release --example page_server [local|tcp] [DIRECTORY]`
#![allow(unsafe_code)]

mod common;

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use io_uring::{IoUring, opcode, types::Fd};
use ringwire::{
    Address, Buffer, MemoryError, Operation, OperationError, Pool, PoolConfig, Received, Receiver,
    RecvError, Sender, Transfer, Wait,
};
use rustix::process::{Resource, getrlimit};

const CLIENTS: u64 = 2;
const PAGES: u64 = 90;
const IN_FLIGHT: usize = 32;

/// Asks for a page as a message, or heads a transfer of one. The answer is the other way round.
#[derive(Clone, Copy, PartialEq)]
struct Page {
    offset: u64,
    len: u32,
}

impl Page {
    fn encode(self) -> Vec<u8> {
        [&self.offset.to_le_bytes()[..], &self.len.to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let (offset, len) = bytes.split_first_chunk().context("a short request")?;
        let page =
            Self { offset: u64::from_le_bytes(*offset), len: u32::from_le_bytes(len.try_into()?) };
        ensure!(
            (page.offset | u64::from(page.len)).is_multiple_of(4096)
                && (4096..=1 << 20).contains(&page.len),
            "a bad page"
        );
        Ok(page)
    }
}

#[derive(Clone, Copy)]
struct Request {
    client: usize,
    page: Page,
}

struct Server {
    // Declared before the buffers that it may be using.
    disk: IoUring,
    file: File,
    pool: Pool,
    senders: Vec<Sender>,
    /// Requests that wait for a buffer, with the transfer if they store.
    queued: VecDeque<(Request, Option<Transfer>)>,
    arriving: VecDeque<(Request, Operation<Buffer>)>,
    /// By the buffer's address.
    on_disk: HashMap<u64, (Request, Buffer)>,
}

impl Server {
    fn new(file: File, senders: Vec<Sender>) -> Result<Self> {
        // io_uring locks its fixed buffers in memory.
        let lockable =
            getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX).saturating_sub(2 << 20);
        let fixed = Some(lockable.clamp(2 << 20, 64 << 20) as usize);
        let (pool, disk) =
            (Pool::new(&PoolConfig { fixed, ..PoolConfig::default() })?, IoUring::new(256)?);
        let as_iovec = |region: &ringwire::RegionSpan| libc::iovec {
            iov_base: region.address as _,
            iov_len: region.len,
        };
        // SAFETY: a fixed-size pool keeps its arenas for as long as it lives.
        unsafe {
            disk.submitter()
                .register_buffers(&pool.regions().iter().map(as_iovec).collect::<Vec<_>>())
        }
        .context("cannot register buffers; raise `ulimit -l`")?;
        let (queued, arriving, on_disk) = Default::default();
        Ok(Self { disk, file, pool, senders, queued, arriving, on_disk })
    }

    fn run(&mut self, receivers: &mut [Receiver]) -> Result<()> {
        let mut open = receivers.len();
        while open > 0 {
            open = 0;
            for (client, receiver) in receivers.iter_mut().enumerate() {
                open += usize::from(self.take_requests(client, receiver)?);
            }
            self.give_buffers()?;
            self.store_arrivals()?;
            self.answer()?;
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Returns whether the client may send more.
    fn take_requests(&mut self, client: usize, receiver: &mut Receiver) -> Result<bool> {
        loop {
            let (page, transfer) = match receiver.recv_any(Wait::Never) {
                Ok(Received::Message(request)) => (Page::decode(&request)?, None),
                Ok(Received::Transfer(transfer)) => {
                    (Page::decode(transfer.header())?, Some(transfer))
                }
                Err(RecvError::Empty) => return Ok(true),
                Err(RecvError::Ended) => return Ok(false),
                Err(error) => return Err(error.into()),
            };
            self.queued.push_back((Request { client, page }, transfer));
        }
    }

    fn give_buffers(&mut self) -> Result<()> {
        while let Some(&(request, _)) = self.queued.front() {
            let buffer = match self.pool.try_take(request.page.len as usize) {
                Err(MemoryError::Exhausted { .. }) => break,
                buffer => buffer?,
            };
            match self.queued.pop_front().and_then(|(_, transfer)| transfer) {
                Some(mut transfer) => {
                    self.arriving.push_back((request, transfer.read_into(buffer)))
                }
                None => self.start_disk(request, buffer)?,
            }
        }
        Ok(())
    }

    fn store_arrivals(&mut self) -> Result<()> {
        for _ in 0..self.arriving.len() {
            let (request, fetch) = self.arriving.pop_front().expect("they were counted");
            match fetch.wait(Wait::Never) {
                Err(OperationError::Unfinished(fetch)) => self.arriving.push_back((request, fetch)),
                page => {
                    let page = page?;
                    ensure!(
                        page.len() == request.page.len as usize,
                        "a page is not the size that it claims"
                    );
                    self.start_disk(request, page)?;
                }
            }
        }
        Ok(())
    }

    /// Reads into an empty buffer, or writes a full one.
    fn start_disk(&mut self, request: Request, buffer: Buffer) -> Result<()> {
        let (file, Page { offset, len }) = (Fd(self.file.as_raw_fd()), request.page);
        let (start, index) =
            (buffer.span().as_ptr().cast(), buffer.region_index().expect("it is the pool's"));
        let entry = match buffer.is_empty() {
            true => opcode::ReadFixed::new(file, start, len, index).offset(offset).build(),
            false => opcode::WriteFixed::new(file, start, len, index).offset(offset).build(),
        };
        self.on_disk.insert(start as u64, (request, buffer));
        // SAFETY: `on_disk` keeps the buffer, untouched, until its completion.
        unsafe { self.disk.submission().push(&entry.user_data(start as u64)) }?;
        Ok(self.disk.submit().map(drop)?)
    }

    fn answer(&mut self) -> Result<()> {
        for done in self.disk.completion() {
            let (Request { client, page }, mut buffer) =
                self.on_disk.remove(&done.user_data()).expect("it was started");
            ensure!(done.result() == page.len as i32, "the disk answered {}", done.result());
            if buffer.is_empty() {
                // SAFETY: the disk has just written this many bytes.
                unsafe { buffer.set_len(page.len as usize) };
                self.senders[client].send_buffers(
                    &page.encode(),
                    &[buffer.freeze()],
                    Wait::Forever,
                )?;
            } else {
                self.senders[client].send(&page.encode())?;
            }
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Buffers must not go back to the pool while the disk has them.
        let _ = self.disk.submit_and_wait(self.on_disk.len());
    }
}

fn contents(page: Page) -> Vec<u8> {
    (0..u64::from(page.len) / 8).flat_map(|word| (page.offset + word).to_le_bytes()).collect()
}

/// Stores its pages, then fetches and checks them. Returns the bytes that it checked.
fn client(number: u64, address: &Address) -> Result<usize> {
    let ((mut sender, mut receiver), pool) = (ringwire::connect(address)?, Pool::global()?);
    let page =
        |index: u64| Page { offset: (number * PAGES + index) << 20, len: 4096u32 << (index % 9) };
    let pages: Vec<_> = (0..PAGES).map(page).collect();
    let mut checked = 0;
    for batch in pages.chunks(IN_FLIGHT) {
        for &page in batch {
            let mut buffer = pool.take(page.len as usize, Wait::Forever)?;
            buffer.extend_from_slice(&contents(page));
            sender.send_buffers(&page.encode(), &[buffer.freeze()], Wait::Forever)?;
        }
        batch.iter().try_for_each(|_| receiver.recv().map(drop))?;
        batch.iter().try_for_each(|page| sender.send(&page.encode()).map(drop))?;
        for _ in batch {
            let Received::Transfer(mut answer) = receiver.recv_any(Wait::Forever)? else {
                anyhow::bail!("the server sent no page");
            };
            let page = Page::decode(answer.header())?;
            let bytes = answer
                .read_into(pool.take(page.len as usize, Wait::Forever)?)
                .wait(Wait::Forever)?;
            ensure!(batch.contains(&page) && *bytes == contents(page), "a page came back changed");
            checked += bytes.len();
        }
    }
    Ok(sender.close().map(|()| checked)?)
}

fn main() -> Result<()> {
    let directory = std::env::args_os().nth(2).map_or_else(std::env::temp_dir, PathBuf::from);
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_DIRECT | libc::O_TMPFILE)
        .open(&directory);
    let file =
        file.with_context(|| format!("no O_DIRECT file in {directory:?}; name another directory"))?;
    let listener = ringwire::listen(common::url())?;
    let spawn = |number| {
        let address = listener.address().clone();
        std::thread::spawn(move || client(number, &address))
    };
    let clients: Vec<_> = (0..CLIENTS).map(spawn).collect();
    let (senders, mut receivers): (_, Vec<_>) =
        clients.iter().map(|_| listener.accept()).collect::<Result<_, _>>()?;
    let served = Server::new(file, senders)?.run(&mut receivers);
    let checked = clients
        .into_iter()
        .map(|client| client.join().expect("a client panicked"))
        .sum::<Result<usize>>();
    println!("{} MiB stored and fetched over {}", served.and(checked)? >> 20, listener.address());
    Ok(())
}
