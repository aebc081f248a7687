//! The two processes of a benchmark, and their cores.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const LISTENING: &str = "listening on ";

/// The cores for the leader and the follower: the first two that the process started with, or its
/// only one twice.
pub fn cores() -> [usize; 2] {
    static CORES: OnceLock<[usize; 2]> = OnceLock::new();
    *CORES.get_or_init(|| {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let first = cores.next().unwrap_or(0);
        [first, cores.next().unwrap_or(first)]
    })
}

/// Pins this thread, and those that it starts.
pub fn pin(core: usize) -> Result<()> {
    cores();
    ensure!(core < CpuSet::MAX_CPU, "there is no core {core}");
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).with_context(|| format!("cannot pin to core {core}"))
}

/// Tells the user, or a [`Follower`]'s parent, where this process listens.
pub fn announce(address: impl Display) {
    eprintln!("{LISTENING}{address}");
}

/// Another run of this program, which is killed if it is dropped unfinished.
#[derive(Debug)]
pub struct Follower {
    child: Child,
    errors: BufReader<ChildStderr>,
    /// What it announced.
    pub address: String,
}

impl Follower {
    /// Starts it with `arguments` and `--core`, and waits for it to [`announce`] itself.
    pub fn start(arguments: &[&str]) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(arguments).args(["--core", &cores()[1].to_string()]);
        let mut child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let errors = BufReader::new(child.stderr.take().expect("it is piped"));
        let mut follower = Self { child, errors, address: String::new() };
        let mut said = String::new();
        for line in (&mut follower.errors).lines() {
            let line = line?;
            if let Some(address) = line.strip_prefix(LISTENING) {
                follower.address = address.into();
                return Ok(follower);
            }
            said += line.trim_start_matches("ringwire: ");
        }
        bail!("{said}")
    }

    /// Waits for it to succeed.
    pub fn finish(mut self) -> Result<()> {
        let mut said = String::new();
        self.errors.read_to_string(&mut said)?;
        ensure!(self.child.wait()?.success(), "the other process failed: {}", said.trim());
        Ok(())
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        // Neither does anything to a child that has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
