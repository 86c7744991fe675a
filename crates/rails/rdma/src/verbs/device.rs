//! An open device, with one protection domain and one completion queue.

use super::library::{self, Verbs};
use super::{Window, check, non_null};
use ibverbs::ibv_wc;
use ibverbs_sys::*;
use std::ffi::CStr;
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The device's flags for the two kinds of type 2 window.
const WINDOW_FLAGS: u32 = 1 << 23 | 1 << 24;

/// A pointer is null only while the device is being opened.
pub struct Device {
    pub(super) verbs: &'static Verbs,
    context: *mut ibv_context,
    pub(super) domain: *mut ibv_pd,
    channel: *mut ibv_comp_channel,
    pub(super) completions: *mut ibv_cq,
    /// The most requests in one queue, and the most completions that the completion queue holds.
    pub depth: usize,
    pub capacity: usize,
    pub(super) windows: AtomicBool,
    /// Whether a frame has arrived through a window.
    pub has_used_window: AtomicBool,
}

// SAFETY: libibverbs may be called from any thread, and locks its own objects.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// What an asynchronous event means for links.
pub enum AsyncEvent {
    /// The port of this number has gone down.
    Port(u8),
    /// The queue pair that was made with this serial number has failed.
    Queue(u32),
    /// Nothing on the device works any more.
    Fatal,
    Other,
}

impl Device {
    /// Opens the device `name`, with room for `completions` if it allows so many.
    pub fn open(name: &str, completions: usize) -> io::Result<Arc<Self>> {
        let verbs = library::load()?;
        let mut this = Self {
            verbs,
            context: open_context(verbs, name)?,
            domain: null_mut(),
            channel: null_mut(),
            completions: null_mut(),
            depth: 0,
            capacity: 0,
            windows: AtomicBool::new(false),
            has_used_window: AtomicBool::new(false),
        };
        let mut limits = ibv_device_attr::default();
        // SAFETY: each call gets objects that earlier ones made, and `drop` frees what has been.
        unsafe {
            check((verbs.ibv_query_device)(this.context, &mut limits))?;
            this.depth = limits.max_qp_wr as usize;
            this.capacity = completions.min(limits.max_cqe as usize);
            this.domain = non_null((verbs.ibv_alloc_pd)(this.context))?.as_ptr();
            this.channel = non_null((verbs.ibv_create_comp_channel)(this.context))?.as_ptr();
            let size = this.capacity as i32;
            let queue = (verbs.ibv_create_cq)(this.context, size, null_mut(), this.channel, 0);
            this.completions = non_null(queue)?.as_ptr();
            // A child that held the device open would keep this process's queue pairs answering.
            allrail_fork::keep_from_children(&BorrowedFd::borrow_raw((*this.context).cmd_fd));
        }
        for descriptor in this.descriptors() {
            allrail_fork::keep_from_children(&descriptor);
            rustix::io::ioctl_fionbio(descriptor, true)?;
        }
        allrail_fork::keep_rdma_mappings_from_children();
        let this = Arc::new(this);
        // The library fills in a stub for a driver that has no windows, so only an attempt tells.
        let has_windows = limits.device_cap_flags & WINDOW_FLAGS != 0 && Window::new(&this).is_ok();
        this.windows.store(has_windows, Relaxed);
        Ok(this)
    }

    /// Whether the device has type 2 memory windows, and has not turned out to be unable to bind them.
    pub fn has_windows(&self) -> bool {
        self.windows.load(Relaxed)
    }

    /// The verbs that the device's driver provides.
    pub(super) fn table(&self) -> &ibv_context_ops {
        // SAFETY: the context is open, and its table never changes.
        unsafe { &(*self.context).ops }
    }

    /// The descriptors that become readable for completions, and for asynchronous events.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: both stay open until `drop`.
        unsafe {
            [(*self.channel).fd, (*self.context).async_fd].map(|fd| BorrowedFd::borrow_raw(fd))
        }
    }

    pub fn port(&self, number: u8) -> io::Result<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the older structure that this fills is the start of the newer.
        check(unsafe {
            (self.verbs.ibv_query_port)(self.context, number, (&raw mut port).cast())
        })?;
        Ok(port)
    }

    /// Adds completions to `found`, up to its capacity.
    #[inline]
    pub fn poll(&self, found: &mut Vec<ibv_wc>) -> io::Result<()> {
        let poll = self.table().poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        let room = found.spare_capacity_mut();
        // SAFETY: it writes at most as many as there is room for, and says how many.
        unsafe {
            let count = poll(self.completions, room.len() as i32, room.as_mut_ptr().cast());
            let count =
                usize::try_from(count).map_err(|_| io::Error::other("polling has failed"))?;
            found.set_len(found.len() + count);
        }
        Ok(())
    }

    /// Acknowledges an earlier notification, and asks for one at the next completion.
    pub fn notify(&self) -> io::Result<()> {
        let mut queue = null_mut();
        let mut context = null_mut();
        let ask = self.table().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the channel and the queue are open, and the channel does not block.
        unsafe {
            if (self.verbs.ibv_get_cq_event)(self.channel, &mut queue, &mut context) == 0 {
                (self.verbs.ibv_ack_cq_events)(queue, 1);
            }
            check(ask(self.completions, 0))
        }
    }

    /// The next asynchronous event, if one waits.
    pub fn next_event(&self) -> Option<AsyncEvent> {
        let mut event = ibv_async_event::default();
        // SAFETY: the event's type tells which member is set, and its object cannot be destroyed
        // before the event is acknowledged.
        unsafe {
            check((self.verbs.ibv_get_async_event)(self.context, &mut event)).ok()?;
            let meaning = match event.event_type {
                IBV_EVENT_PORT_ERR => AsyncEvent::Port(event.element.port_num as u8),
                IBV_EVENT_QP_FATAL | IBV_EVENT_QP_REQ_ERR | IBV_EVENT_QP_ACCESS_ERR => {
                    AsyncEvent::Queue((*event.element.qp).qp_context.addr() as u32)
                }
                IBV_EVENT_CQ_ERR | IBV_EVENT_DEVICE_FATAL => AsyncEvent::Fatal,
                _ => AsyncEvent::Other,
            };
            (self.verbs.ibv_ack_async_event)(&mut event);
            Some(meaning)
        }
    }

    /// Returns the library's error text if the completion reports a failure.
    #[inline]
    pub fn check(&self, completion: &ibv_wc) -> io::Result<()> {
        let Some((status, _)) = completion.error() else { return Ok(()) };
        if status == ibv_wc_status::IBV_WC_MW_BIND_ERR && !self.has_used_window.load(Relaxed) {
            // Every new link would fail alike. A later failure proves less: Soft-RoCE has them when
            // it sends packets again.
            self.windows.store(false, Relaxed);
        }
        // SAFETY: it returns a static string for any number.
        let words = unsafe { CStr::from_ptr((self.verbs.ibv_wc_status_str)(status)) };
        Err(io::Error::other(words.to_string_lossy()))
    }
}

fn open_context(verbs: &Verbs, name: &str) -> io::Result<*mut ibv_context> {
    let missing =
        || io::Error::other("libibverbs does not list it: check its providers and /dev/infiniband");
    let mut count = 0;
    // SAFETY: the list has `count` devices, and an open one outlasts it.
    unsafe {
        let list =
            non_null((verbs.ibv_get_device_list)(&mut count)).map_err(|_| missing())?.as_ptr();
        let is_it = |&&device: &&_| {
            CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
        };
        let device = std::slice::from_raw_parts(list, count as usize).iter().find(is_it);
        let context = device
            .ok_or_else(missing)
            .and_then(|&device| non_null((verbs.ibv_open_device)(device)));
        (verbs.ibv_free_device_list)(list);
        Ok(context?.as_ptr())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: every object that was made on the device holds an `Arc` of it, so all have been freed.
        unsafe {
            if !self.completions.is_null() {
                (self.verbs.ibv_destroy_cq)(self.completions);
            }
            if !self.channel.is_null() {
                (self.verbs.ibv_destroy_comp_channel)(self.channel);
            }
            if !self.domain.is_null() {
                (self.verbs.ibv_dealloc_pd)(self.domain);
            }
            (self.verbs.ibv_close_device)(self.context);
        }
    }
}
