//! The calls that libfabric's headers define inline, as dispatches through an object's tables.

use std::ffi::{c_int, c_void};

use crate::*;

macro_rules! calls {
    ($($name:ident($object:ident: $kind:ty $(, $argument:ident: $type:ty)*) -> $result:ty
        = $table:ident.$entry:ident;)*) => {$(
        #[doc = concat!("libfabric's `", stringify!($name), "`.")]
        ///
        /// # Safety
        ///
        /// The object is open, and the arguments are as the man page demands.
        #[inline]
        #[allow(clippy::too_many_arguments)]
        pub unsafe fn $name($object: *mut $kind $(, $argument: $type)*) -> $result {
            // SAFETY: an open object's tables are valid; the caller vouches for the rest.
            unsafe {
                match (*(*$object).$table).$entry {
                    Some(call) => call($object.cast() $(, $argument)*),
                    None => -FI_ENOSYS as $result,
                }
            }
        }
    )*};
}

calls! {
    fi_close(object: fid) -> c_int = ops.close;
    fi_bind(object: fid, other: *mut fid, flags: u64) -> c_int = ops.bind;
    fi_control(object: fid, command: c_int, argument: *mut c_void) -> c_int = ops.control;

    fi_domain(fabric: fid_fabric, info: *mut fi_info, domain: *mut *mut fid_domain,
        context: *mut c_void) -> c_int = ops.domain;
    fi_passive_ep(fabric: fid_fabric, info: *mut fi_info, pep: *mut *mut fid_pep,
        context: *mut c_void) -> c_int = ops.passive_ep;
    fi_eq_open(fabric: fid_fabric, attr: *mut fi_eq_attr, eq: *mut *mut fid_eq,
        context: *mut c_void) -> c_int = ops.eq_open;
    fi_wait_open(fabric: fid_fabric, attr: *mut fi_wait_attr, set: *mut *mut fid_wait)
        -> c_int = ops.wait_open;
    fi_trywait(fabric: fid_fabric, queues: *mut *mut fid, count: c_int) -> c_int = ops.trywait;
    fi_wait(set: fid_wait, timeout_ms: c_int) -> c_int = ops.wait;

    fi_cq_open(domain: fid_domain, attr: *mut fi_cq_attr, cq: *mut *mut fid_cq,
        context: *mut c_void) -> c_int = ops.cq_open;
    fi_endpoint(domain: fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep,
        context: *mut c_void) -> c_int = ops.endpoint;
    fi_srx_context(domain: fid_domain, attr: *mut fi_rx_attr, ep: *mut *mut fid_ep,
        context: *mut c_void) -> c_int = ops.srx_ctx;
    fi_av_open(domain: fid_domain, attr: *mut fi_av_attr, av: *mut *mut fid_av,
        context: *mut c_void) -> c_int = ops.av_open;
    fi_av_insert(av: fid_av, names: *const c_void, count: usize, targets: *mut fi_addr_t,
        flags: u64, context: *mut c_void) -> c_int = ops.insert;
    fi_av_remove(av: fid_av, targets: *mut fi_addr_t, count: usize, flags: u64)
        -> c_int = ops.remove;
    fi_mr_reg(domain: fid_domain, buf: *const c_void, len: usize, access: u64, offset: u64,
        key: u64, flags: u64, mr: *mut *mut fid_mr, context: *mut c_void) -> c_int = mr.reg;

    fi_eq_read(eq: fid_eq, event: *mut u32, buf: *mut c_void, len: usize, flags: u64)
        -> isize = ops.read;
    fi_eq_readerr(eq: fid_eq, entry: *mut fi_eq_err_entry, flags: u64) -> isize = ops.readerr;
    fi_cq_read(cq: fid_cq, buf: *mut c_void, count: usize) -> isize = ops.read;
    fi_cq_readerr(cq: fid_cq, entry: *mut fi_cq_err_entry, flags: u64) -> isize = ops.readerr;

    fi_listen(pep: fid_pep) -> c_int = cm.listen;
    fi_reject(pep: fid_pep, request: fid_t, data: *const c_void, len: usize) -> c_int = cm.reject;
    fi_pep_getname(pep: fid_pep, address: *mut c_void, len: *mut usize) -> c_int = cm.getname;
    fi_getname(ep: fid_ep, address: *mut c_void, len: *mut usize) -> c_int = cm.getname;
    fi_getpeer(ep: fid_ep, address: *mut c_void, len: *mut usize) -> c_int = cm.getpeer;
    fi_connect(ep: fid_ep, address: *const c_void, data: *const c_void, len: usize)
        -> c_int = cm.connect;
    fi_accept(ep: fid_ep, data: *const c_void, len: usize) -> c_int = cm.accept;
    fi_join(ep: fid_ep, group: *const c_void, flags: u64, mc: *mut *mut fid_mc,
        context: *mut c_void) -> c_int = cm.join;
    fi_getopt(ep: fid_ep, level: c_int, name: c_int, value: *mut c_void, len: *mut usize)
        -> c_int = ops.getopt;
    fi_pep_getopt(pep: fid_pep, level: c_int, name: c_int, value: *mut c_void, len: *mut usize)
        -> c_int = ops.getopt;

    fi_recv(ep: fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, source: fi_addr_t,
        context: *mut c_void) -> isize = msg.recv;
    fi_send(ep: fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, target: fi_addr_t,
        context: *mut c_void) -> isize = msg.send;
    fi_inject(ep: fid_ep, buf: *const c_void, len: usize, target: fi_addr_t) -> isize = msg.inject;
    fi_senddata(ep: fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
        target: fi_addr_t, context: *mut c_void) -> isize = msg.senddata;
    fi_read(ep: fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, source: fi_addr_t,
        address: u64, key: u64, context: *mut c_void) -> isize = rma.read;
    fi_write(ep: fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, target: fi_addr_t,
        address: u64, key: u64, context: *mut c_void) -> isize = rma.write;
    fi_writedata(ep: fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
        target: fi_addr_t, address: u64, key: u64, context: *mut c_void) -> isize = rma.writedata;
}
