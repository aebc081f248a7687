//! Sums `f32` arrays, each 64 times the size of a ring, across a tree of processes.
//!
//! On the way up, each child streams into a ring whose `protect_start` is how far the result has
//! gone to the parent, so a node needs no more memory than its rings. On the way down, the total
//! goes from array to array as one large transfer.
//!
//! `cargo run --release --example allreduce [local|tcp] [PROCESSES]`

mod common;

use std::io::Write;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use ringwire::ring::{ByteRing, Filled};
use ringwire::{Access, ActiveEndpoint, ByteReader, Hints, Lender, Sender, Wait};

const RING: usize = 256 << 10;
const BYTES: usize = 64 * RING;
const ELEMENTS: usize = BYTES / 4;

/// Small whole numbers, whose sum is the same in any order.
fn value(rank: usize, index: usize) -> f32 {
    ((index * (rank + 1)) % 1000) as f32
}

struct Branch {
    process: Child,
    sender: Sender,
    source: ByteReader,
    ring: ByteRing<f32>,
}

fn start_branch(scheme: &str, processes: usize, rank: usize) -> Result<Branch> {
    let listener = ringwire::listen(common::url())?;
    let arguments =
        [scheme, &processes.to_string(), &rank.to_string(), listener.address().as_ref()];
    let process = Command::new(std::env::current_exe()?).args(arguments).spawn()?;
    let request = listener.next_request(Wait::timeout(std::time::Duration::from_secs(60)))?;
    let (sender, receiver) = request.accept(&[])?.split();
    Ok(Branch {
        process,
        sender,
        source: receiver.into_byte_reader(Wait::Forever),
        ring: ByteRing::new(RING / 4)?,
    })
}

/// Adds this node's values to its branches' streams, and writes the sums to `parent`.
fn reduce(rank: usize, branches: &mut [Branch], parent: &mut impl Write) -> Result<()> {
    let (mut gone, mut sums) = (0, Vec::new());
    while gone < ELEMENTS {
        let protect_start = 4 * gone as u64;
        for Branch { ring, source, .. } in &mut *branches {
            let filled = ring.read_from(source, protect_start, BYTES as u64)?;
            ensure!(filled != Filled::Ended, "a child's stream ended early");
        }
        let arrived: Vec<_> =
            branches.iter().map(|branch| branch.ring.elements_from(protect_start)).collect();
        let ready = arrived.iter().map(|elements| elements.len()).min().unwrap_or(RING / 4);
        let sum = |index| {
            value(rank, gone + index) + arrived.iter().map(|elements| elements[index]).sum::<f32>()
        };
        sums.clear();
        sums.extend((0..ready).flat_map(|index| sum(index).to_ne_bytes()));
        parent.write_all(&sums)?;
        gone += ready;
    }
    Ok(())
}

fn main() -> Result<()> {
    let argument = |index| std::env::args().nth(index);
    let number = |index, default| argument(index).map_or(Ok(default), |text| text.parse());
    let (scheme, processes, rank) =
        (argument(1).unwrap_or("local".into()), number(2, 5)?, number(3, 0)?);
    let mut parent = None;
    if let Some(address) = argument(4) {
        let mut endpoint = ActiveEndpoint::new(address, &Hints::default())?;
        endpoint.config_mut().ring_size = RING;
        parent = Some(endpoint.connect(&[])?.split());
    }
    let children = (2 * rank + 1..=2 * rank + 2).filter(|&child| child < processes);
    let mut branches = children
        .map(|child| start_branch(&scheme, processes, child))
        .collect::<Result<Vec<_>>>()?;

    let array = Lender::register(vec![0; BYTES], Access::LOCAL_READ | Access::LOCAL_WRITE);
    let mut total = array.frame(..)?;
    total.clear();
    match parent {
        None => reduce(rank, &mut branches, &mut total)?,
        Some((mut sender, mut receiver)) => {
            reduce(rank, &mut branches, &mut sender)?;
            total = receiver.recv_into(total, Wait::Forever)?;
        }
    }
    let total = [total.freeze()];
    for branch in &mut branches {
        branch.sender.send_buffers(&[], &total, Wait::Forever)?;
    }

    let serial =
        (0..ELEMENTS).map(|index| (0..processes).map(|rank| value(rank, index)).sum::<f32>());
    ensure!(
        serial.flat_map(f32::to_ne_bytes).eq(total[0].iter().copied()),
        "rank {rank} has the wrong sum"
    );
    for Branch { mut process, sender, source: _source, .. } in branches {
        sender.close()?;
        process.wait()?.success().then_some(()).context("a child failed")?;
    }
    if rank == 0 {
        println!("{processes} processes agree with the serial sum of {ELEMENTS} elements");
    }
    Ok(())
}
