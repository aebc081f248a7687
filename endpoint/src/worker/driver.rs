//! A worker as its own thread sees it.

use std::cell::{Cell, RefCell, RefMut};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use ringwire_sync::{Driver, Interrupted, set_thread_driver};

use super::Core;
use super::mailbox::Mailbox;
use crate::Error;

pub(super) const BUDGET: usize = 64;

pub(super) struct ThreadWorker {
    core: RefCell<Core>,
    mailbox: Arc<Mailbox>,
    waker: Waker,
    idle_drives: Cell<u32>,
}

/// Shuts the worker down when it is replaced, or when its thread ends or calls `exit`.
struct Installed(Rc<ThreadWorker>);

thread_local! {
    static INSTALLED: RefCell<Option<Installed>> = const { RefCell::new(None) };
}

impl ThreadWorker {
    pub(super) fn install(mailbox: Arc<Mailbox>) -> Result<Rc<Self>, Error> {
        if INSTALLED.with_borrow(Option::is_some) {
            return Err(Error::Setting("this thread has a worker already; use its handle".into()));
        }
        let (core, waker) = (RefCell::new(Core::new(mailbox.clone())), mailbox.clone().into());
        let worker = Rc::new(Self { core, mailbox, waker, idle_drives: Cell::new(0) });
        INSTALLED.set(Some(Installed(worker.clone())));
        set_thread_driver(Some(worker.clone()));
        Ok(worker)
    }

    pub(super) fn uninstall() {
        drop(INSTALLED.try_with(RefCell::take));
    }

    pub(super) fn mailbox(&self) -> &Arc<Mailbox> {
        &self.mailbox
    }

    pub(super) fn core(&self) -> Result<RefMut<'_, Core>, Interrupted> {
        self.core.try_borrow_mut().map_err(|_| Interrupted::WouldDeadlock)
    }
}

impl Drop for Installed {
    fn drop(&mut self) {
        // Busy only if code that the worker runs has ended the process.
        if let Ok(mut core) = self.0.core() {
            core.shut_down();
        }
        set_thread_driver(None);
    }
}

impl Driver for ThreadWorker {
    fn drive(&self) -> Result<bool, Interrupted> {
        let mut core = self.core()?;
        let idle = self.idle_drives.get();
        // A thread that spins would feel even a look at the clock.
        let worked = match idle % 32 {
            0 => core.poll(BUDGET),
            _ => core.is_urgent() && core.poll_again(BUDGET),
        };
        self.idle_drives.set(if worked { 0 } else { idle.wrapping_add(1) });
        Ok(worked)
    }

    fn waker(&self) -> &Waker {
        &self.waker
    }

    fn park(&self, timeout: Option<Duration>) {
        if let Ok(mut core) = self.core() {
            core.park(timeout);
            self.idle_drives.set(0);
        }
    }
}
