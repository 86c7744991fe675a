//! A reliable queue pair, and the requests that it takes.

use super::{Device, Region, Window, check, non_null};
use allrail_proto::QueuePairRecord;
use allrail_rail::Span;
use ibverbs::ibv_access_flags as Access;
use ibverbs_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use ibverbs_sys::ibv_wr_opcode::*;
use ibverbs_sys::{ibv_qp_attr_mask as Mask, ibv_send_flags as Flags, *};
use std::io;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::time::Duration;

/// A device does not report how much it can send inline, so these sizes are tried in turn.
const INLINE_BYTES: [u32; 3] = [220, 64, 0];

/// A rail's quality of service and retransmission settings.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    /// The traffic class in the IP or global route header.
    pub traffic_class: u8,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// A packet is sent again after 4.096 µs times two to this power.
    pub timeout: u8,
    /// How often a packet is sent again, up to 7.
    pub retries: u8,
}

impl Quality {
    /// How long a device tries to deliver a packet.
    pub fn retry_time(self) -> Duration {
        Duration::from_nanos(4096 << self.timeout) * (u32::from(self.retries) + 1)
    }
}

/// What a request on the send queue does.
pub enum WorkRequest<'a> {
    /// Sends these bytes, with immediate data, into the peer's next receive.
    Send(ibv_sge, u32),
    /// Writes these bytes to this address and key. With immediate data, the write also uses up a receive.
    Write(ibv_sge, u64, u32, Option<u32>),
    /// Lets the peer write to this part of a region, under a new key.
    Bind(&'a mut Window, &'a Region, Span),
    Invalidate(&'a Window),
}

/// Requests that are to be posted together.
#[derive(Default)]
pub struct WorkBatch {
    sends: Vec<(ibv_send_wr, ibv_sge)>,
    receives: Vec<(ibv_recv_wr, ibv_sge)>,
}

// SAFETY: its pointers are used only in `QueuePair::post`, under that function's contract.
unsafe impl Send for WorkBatch {}

impl WorkBatch {
    #[inline]
    pub fn receive(&mut self, id: u64, room: ibv_sge) {
        self.receives.push((ibv_recv_wr { wr_id: id, num_sge: 1, ..Default::default() }, room));
    }

    #[inline]
    pub fn push(&mut self, id: u64, action: WorkRequest<'_>) {
        let mut request = ibv_send_wr { wr_id: id, ..Default::default() };
        let mut bytes = ibv_sge::default();
        match action {
            WorkRequest::Send(source, number) => {
                request.opcode = IBV_WR_SEND_WITH_IMM;
                request.__bindgen_anon_1.imm_data = number;
                bytes = source;
            }
            WorkRequest::Write(source, address, key, number) => {
                request.opcode =
                    if number.is_some() { IBV_WR_RDMA_WRITE_WITH_IMM } else { IBV_WR_RDMA_WRITE };
                request.__bindgen_anon_1.imm_data = number.unwrap_or(0);
                request.wr.rdma.remote_addr = address;
                request.wr.rdma.rkey = key;
                bytes = source;
            }
            WorkRequest::Bind(window, region, part) => {
                // Only a key's low byte is the user's to choose.
                window.key = window.key & !0xff | window.key.wrapping_add(1) & 0xff;
                let ibv_sge { addr, length, .. } = region.part(part);
                request.opcode = IBV_WR_BIND_MW;
                request.__bindgen_anon_2.bind_mw.mw = window.raw.as_ptr();
                request.__bindgen_anon_2.bind_mw.rkey = window.key;
                request.__bindgen_anon_2.bind_mw.bind_info = ibv_mw_bind_info {
                    mr: region.raw.as_ptr(),
                    addr,
                    length: length.into(),
                    mw_access_flags: Access::IBV_ACCESS_REMOTE_WRITE.0,
                };
            }
            WorkRequest::Invalidate(window) => {
                request.opcode = IBV_WR_LOCAL_INV;
                request.__bindgen_anon_1.invalidate_rkey = window.key;
            }
        }
        // To some devices a length of zero means two gibibytes.
        request.num_sge = (bytes.length > 0).into();
        self.sends.push((request, bytes));
    }

    /// Asks for a completion of the latest request on the send queue.
    #[inline]
    pub fn signal(&mut self) {
        if let Some((request, _)) = self.sends.last_mut() {
            request.send_flags |= Flags::IBV_SEND_SIGNALED.0;
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.sends.len() + self.receives.len()
    }
}

/// A queue pair. Once it is dropped, the device touches no memory for it.
pub struct QueuePair {
    pub device: Arc<Device>,
    raw: NonNull<ibv_qp>,
    inline_bytes: u32,
}

// SAFETY: only its owner uses it.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Creates a pair on `port`, with the partition key at `pkey_index`. Its queues each hold `depth`
    /// requests, and its events carry `serial`.
    pub fn new(
        device: &Arc<Device>,
        (port, pkey_index): (u8, u16),
        depth: u32,
        serial: u32,
    ) -> io::Result<Self> {
        let attempt = |max_inline_data| {
            let mut attributes = ibv_qp_init_attr {
                qp_context: std::ptr::without_provenance_mut(serial as usize),
                send_cq: device.completions,
                recv_cq: device.completions,
                cap: ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr: depth,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the domain and the completion queue are open while `device` is held.
            let raw =
                non_null(unsafe { (device.verbs.ibv_create_qp)(device.domain, &mut attributes) })?;
            io::Result::Ok(Self {
                device: device.clone(),
                raw,
                inline_bytes: attributes.cap.max_inline_data,
            })
        };
        let [most, fewer @ ..] = INLINE_BYTES;
        let this = fewer
            .into_iter()
            .fold(attempt(most), |outcome, bytes| outcome.or_else(|_| attempt(bytes)))?;
        let attributes = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: port,
            pkey_index,
            qp_access_flags: Access::IBV_ACCESS_REMOTE_WRITE.0,
            ..Default::default()
        };
        this.modify(
            attributes,
            Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
        )?;
        Ok(this)
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: Mask) -> io::Result<()> {
        let mask = (mask | Mask::IBV_QP_STATE).0 as i32;
        // SAFETY: the pair exists.
        check(unsafe {
            (self.device.verbs.ibv_modify_qp)(self.raw.as_ptr(), &mut attributes, mask)
        })
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair exists.
        unsafe { self.raw.as_ref() }.qp_num
    }

    /// Makes the pair ready to receive and send. On RoCE this waits for the peer's Ethernet address.
    pub fn connect(
        &self,
        (port, gid_index): (u8, u8),
        own: &QueuePairRecord,
        theirs: &QueuePairRecord,
        quality: Quality,
    ) -> io::Result<()> {
        let raw = theirs.gid[..].try_into().map_err(|_| io::ErrorKind::InvalidInput)?;
        let route = ibv_global_route {
            dgid: ibv_gid { raw },
            sgid_index: gid_index,
            hop_limit: 64,
            traffic_class: quality.traffic_class,
            flow_label: 0,
        };
        let mut attributes = ibv_qp_attr {
            qp_state: IBV_QPS_RTR,
            path_mtu: own.mtu.min(theirs.mtu).clamp(256, 4096).ilog2() - 7,
            dest_qp_num: theirs.number,
            rq_psn: theirs.first_packet,
            sq_psn: own.first_packet,
            ah_attr: ibv_ah_attr {
                grh: route,
                dlid: theirs.lid as u16,
                sl: quality.service_level,
                is_global: (own.global || theirs.global).into(),
                port_num: port,
                ..Default::default()
            },
            max_dest_rd_atomic: 1,
            max_rd_atomic: 1,
            timeout: quality.timeout,
            retry_cnt: quality.retries,
            // Credit ensures that a receive is posted. If a busy device still says "receiver not
            // ready", this retries without end, and the link's watchdog decides when to give up.
            rnr_retry: 7,
            min_rnr_timer: 12,
            ..Default::default()
        };
        let route =
            Mask::IBV_QP_AV | Mask::IBV_QP_PATH_MTU | Mask::IBV_QP_DEST_QPN | Mask::IBV_QP_RQ_PSN;
        self.modify(
            attributes,
            route | Mask::IBV_QP_MAX_DEST_RD_ATOMIC | Mask::IBV_QP_MIN_RNR_TIMER,
        )?;
        attributes.qp_state = IBV_QPS_RTS;
        let retries = Mask::IBV_QP_TIMEOUT | Mask::IBV_QP_RETRY_CNT | Mask::IBV_QP_RNR_RETRY;
        self.modify(attributes, retries | Mask::IBV_QP_SQ_PSN | Mask::IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Moves the pair to the error state, so that its windows can be freed.
    pub fn halt(&self) {
        let _ = self.modify(ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() }, Mask(0));
    }

    /// Posts all of `work`, with one call for the receives and then one for the rest.
    ///
    /// # Safety
    /// The memory, regions and windows of each request must last until it has completed or the pair
    /// is halted, and the queues must have room.
    #[inline]
    pub unsafe fn post(&mut self, work: &mut WorkBatch) -> io::Result<()> {
        let ibv_context_ops { post_recv: Some(receive), post_send: Some(send), .. } =
            *self.device.table()
        else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let mut first_receive = null_mut();
        for (request, room) in work.receives.iter_mut().rev() {
            request.sg_list = room;
            request.next = first_receive;
            first_receive = request;
        }
        let mut first_send = null_mut();
        for (request, bytes) in work.sends.iter_mut().rev() {
            if request.opcode == IBV_WR_SEND_WITH_IMM
                && (1..=self.inline_bytes).contains(&bytes.length)
            {
                request.send_flags |= Flags::IBV_SEND_INLINE.0;
            }
            request.sg_list = bytes;
            request.next = first_send;
            first_send = request;
        }
        // SAFETY: the caller's promise. The lists stay where they are until both calls have returned.
        unsafe {
            if !first_receive.is_null() {
                check(receive(self.raw.as_ptr(), first_receive, &mut null_mut()))?;
            }
            if !first_send.is_null() {
                let mut refused: *mut ibv_send_wr = null_mut();
                check(send(self.raw.as_ptr(), first_send, &mut refused)).inspect_err(|_| {
                    if refused.as_ref().is_some_and(|request| {
                        [IBV_WR_BIND_MW, IBV_WR_LOCAL_INV].contains(&request.opcode)
                    }) {
                        self.device.windows.store(false, std::sync::atomic::Ordering::Relaxed);
                    }
                })?;
            }
            // The driver reads a window's previous key from this field, but does not update it
            // after a bind.
            for (request, _) in
                work.sends.iter().filter(|(request, _)| request.opcode == IBV_WR_BIND_MW)
            {
                let bind = request.__bindgen_anon_2.bind_mw;
                (*bind.mw).rkey = bind.rkey;
            }
        }
        work.receives.clear();
        work.sends.clear();
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: the pair exists, and is not used again.
        unsafe { (self.device.verbs.ibv_destroy_qp)(self.raw.as_ptr()) };
    }
}
