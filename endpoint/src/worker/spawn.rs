//! Workers on threads of their own, and seeing them out when the process exits.

use std::sync::{Arc, Mutex, Once, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use ringwire_sync::{Backoff, Driver};
use rustix::process::{Pid, getpid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::driver::{BUDGET, ThreadWorker};
use super::mailbox::Mailbox;
use super::{Core, Parking, Worker, WorkerConfig, WorkerHandle};
use crate::{Error, lock_std as lock};

/// Stops a spawned worker when the last handle goes.
pub(super) struct Running(Arc<Mailbox>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.post(Box::new(Core::request_stop));
    }
}

struct Spawned {
    thread: JoinHandle<()>,
    mailbox: std::sync::Weak<Mailbox>,
    /// A forked child inherits this list, but not the threads.
    process: Pid,
}

static SPAWNED: Mutex<Vec<Spawned>> = Mutex::new(Vec::new());

pub(super) fn default_worker() -> Result<WorkerHandle, Error> {
    static DEFAULT: Mutex<Option<(Pid, WorkerHandle)>> = Mutex::new(None);
    let mut default = lock(&DEFAULT);
    match &*default {
        Some((process, worker)) if *process == getpid() => Ok(worker.clone()),
        _ => Ok(default.insert((getpid(), spawn(&WorkerConfig::default())?)).1.clone()),
    }
}

pub(super) fn spawn(config: &WorkerConfig) -> Result<WorkerHandle, Error> {
    let (mailbox, config) = (Mailbox::new()?, config.clone());
    let (report, started) = mpsc::sync_channel(1);
    let run = {
        let mailbox = mailbox.clone();
        move || match pin(config.core, &mailbox).and_then(|()| ThreadWorker::install(mailbox)) {
            Ok(worker) => {
                drop(report);
                run(&Worker(worker), config.parking);
            }
            Err(error) => drop(report.send(error)),
        }
    };
    let thread =
        thread::Builder::new().name("ringwire".into()).spawn(run).map_err(Error::os("clone"))?;
    if let Ok(error) = started.recv() {
        return Err(error);
    }
    join_at_exit(Spawned { thread, mailbox: Arc::downgrade(&mailbox), process: getpid() });
    Ok(WorkerHandle::new(mailbox.clone(), Some(Running(mailbox))))
}

fn pin(core: Option<usize>, mailbox: &Mailbox) -> Result<(), Error> {
    let Some(core) = core else {
        // The process's cores, not those of whichever pinned thread came first.
        let _ = sched_getaffinity(Some(getpid())).and_then(|cores| sched_setaffinity(None, &cores));
        return Ok(());
    };
    let mut cores = CpuSet::new();
    if core < CpuSet::MAX_CPU {
        cores.set(core);
    }
    sched_setaffinity(None, &cores).map_err(|_| {
        Error::Setting(format!(
            "a worker cannot be pinned to core {core}; choose one that `lscpu` lists"
        ))
    })?;
    let (mut core, mut node) = (0u32, 0u32);
    #[allow(unsafe_code)]
    // SAFETY: it stores one number through each pointer.
    unsafe {
        libc::syscall(libc::SYS_getcpu, &mut core, &mut node, 0usize)
    };
    mailbox.node.get_or_init(|| node);
    Ok(())
}

fn run(Worker(worker): &Worker, parking: Parking) {
    let patience = match parking {
        Parking::After(patience) => patience,
        Parking::AtOnce => Duration::ZERO,
        Parking::Never => Duration::MAX,
    };
    let mut backoff = Backoff::new(patience);
    loop {
        let mut core = worker.core().expect("only this loop borrows the core");
        if core.stop_requested() {
            return;
        } else if core.poll_everything(BUDGET) {
            backoff = Backoff::new(patience);
        } else if patience.is_zero() || !backoff.snooze() {
            drop(core);
            worker.park(None);
        }
    }
}

/// Dropped senders linger on their workers, and libfabric's destructor must not run under one.
fn join_at_exit(spawned: Spawned) {
    extern "C" fn join_all() {
        let mut spawned = std::mem::take(&mut *lock(&SPAWNED));
        spawned.retain(|it| it.process == getpid());
        for mailbox in spawned.iter().filter_map(|it| it.mailbox.upgrade()) {
            mailbox.post(Box::new(Core::request_stop));
        }
        for Spawned { thread, .. } in spawned {
            // A worker cannot join itself; that is the one way in which this can fail or panic.
            if !is_this_thread(&thread) {
                let _ = thread.join();
            }
        }
    }
    static REGISTERED: Once = Once::new();
    #[allow(unsafe_code)]
    // SAFETY: the handler is a plain function that does not unwind.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(join_all) });
    let mut all = lock(&SPAWNED);
    all.retain(|it| !it.thread.is_finished());
    all.push(spawned);
}

/// Unlike `thread::current`, this works after thread-locals have been destroyed.
fn is_this_thread(thread: &JoinHandle<()>) -> bool {
    use std::os::unix::thread::JoinHandleExt;
    #[allow(unsafe_code)]
    // SAFETY: it has no preconditions.
    let this = unsafe { libc::pthread_self() };
    thread.as_pthread_t() == this
}
