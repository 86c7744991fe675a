//! Loads libibverbs when it is first needed, so that one build runs on hosts with and without it.

use ibverbs_sys::*;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::sync::OnceLock;

macro_rules! verbs {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The library's functions. The rest are reached through a device's own table.
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            library: libloading::Library,
        }

        // Checks each type against the bindings, without making the linker look for the symbol.
        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = $name;)*

        fn open() -> Result<Verbs, libloading::Error> {
            // SAFETY: the library's initialisers are harmless, and the types are checked above.
            unsafe {
                let library = libloading::Library::new("libibverbs.so.1")?;
                Ok(Verbs { $($name: *library.get(stringify!($name).as_bytes())?,)* library })
            }
        }
    };
}

verbs! {
    ibv_fork_init: fn() -> c_int;
    ibv_get_device_list: fn(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list: fn(*mut *mut ibv_device);
    ibv_get_device_name: fn(*mut ibv_device) -> *const c_char;
    ibv_open_device: fn(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device: fn(*mut ibv_context) -> c_int;
    ibv_query_device: fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port: fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    ibv_get_async_event: fn(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event: fn(*mut ibv_async_event);
    ibv_alloc_pd: fn(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd: fn(*mut ibv_pd) -> c_int;
    ibv_create_comp_channel: fn(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel: fn(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq: fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq: fn(*mut ibv_cq) -> c_int;
    ibv_get_cq_event: fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events: fn(*mut ibv_cq, c_uint);
    ibv_reg_mr: fn(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr: fn(*mut ibv_mr) -> c_int;
    ibv_create_qp: fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp: fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp: fn(*mut ibv_qp) -> c_int;
    ibv_wc_status_str: fn(ibv_wc_status::Type) -> *const c_char;
}

/// The library, which is never unloaded.
pub fn load() -> io::Result<&'static Verbs> {
    static VERBS: OnceLock<Result<Verbs, String>> = OnceLock::new();
    let load = || open().inspect(guard_forks).map_err(|cause| cause.to_string());
    VERBS.get_or_init(load).as_ref().map_err(|cause| {
        io::Error::other(format!("libibverbs cannot be loaded ({cause}): install rdma-core"))
    })
}

/// Before Linux 5.12 a fork could leave a device writing to the child's copy of a page. On such
/// kernels, this makes the library keep registered pages from children.
fn guard_forks(verbs: &Verbs) {
    const UNNEEDED: c_int = 2;
    // SAFETY: neither takes an argument. The second fails, harmlessly, once memory is registered.
    unsafe {
        let status =
            verbs.library.get::<unsafe extern "C" fn() -> c_int>(b"ibv_is_fork_initialized");
        if !status.is_ok_and(|status| status() == UNNEEDED) {
            (verbs.ibv_fork_init)();
        }
    }
}
