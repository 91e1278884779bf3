//! `fi_getinfo`: what the provider offers, narrowed to what the caller asks for.

use std::{
    ffi::{CStr, c_char, c_int},
    fmt, ptr,
};

use lanewire::Address;

use crate::{
    abi::*,
    address_vector::{self, Name},
    boundary::{Out, Outcome, list, require, status},
    version,
};

/// The name of the provider, its fabric and its domain.
pub const NAME: &CStr = c"lanewire";
pub const INJECT_SIZE: usize = 4096;
/// The `iov_limit` of both directions.
pub const MAX_PIECES: usize = 8;
/// Atomic operations up to this many bytes can fetch, and execute in order.
pub const MAX_ATOMIC_SIZE: usize = 8192;
pub const MAX_ERROR_TEXT: usize = 1024;
/// The limit reported for queue sizes and object counts. Queues grow as needed and objects are limited only
/// by memory and descriptors, but libfabric needs a number.
const NOMINAL_LIMIT: usize = 1 << 16;

const MESSAGES: u64 = FI_MSG | FI_TAGGED;
const ONE_SIDED: u64 = FI_RMA | FI_ATOMIC;
const MESSAGE_ROLES: u64 = FI_SEND | FI_RECV;
const ONE_SIDED_ROLES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
const RECEIVE_EXTRAS: u64 = FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE;
const COMM_SCOPE: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const TRANSMIT_CAPABILITIES: u64 = MESSAGES | ONE_SIDED | FI_SEND | FI_READ | FI_WRITE | FI_HMEM;
const RECEIVE_CAPABILITIES: u64 =
    MESSAGES | ONE_SIDED | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | RECEIVE_EXTRAS | FI_HMEM;
const CAPABILITIES: u64 = TRANSMIT_CAPABILITIES | RECEIVE_CAPABILITIES | COMM_SCOPE | FI_REMOTE_CQ_DATA;

const ORDER: u64 =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
pub const TRANSMIT_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_DELIVERY_COMPLETE
    | FI_MATCH_COMPLETE;
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// The wildcard source address: the endpoint chooses its own name, as a socket does for port 0.
const ANY_NAME: Name = [0; Address::SHORT_LEN];

/// An internal flag of libfabric, with which a utility provider looks for a core provider to layer on. This
/// provider needs no such layer, so it does not answer.
const CORE_PROVIDERS_ONLY: u64 = 1 << 59;

/// An `fi_info` with the attributes that it points to. In hints, 0 means unspecified.
#[derive(Default)]
pub struct Description {
    pub info: fi_info,
    pub transmit: fi_tx_attr,
    pub receive: fi_rx_attr,
    pub endpoint: fi_ep_attr,
    domain: fi_domain_attr,
    fabric: fi_fabric_attr,
}

pub unsafe extern "C" fn getinfo(
    api_version: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: Option<&fi_info>,
    out: Out<'_, *mut fi_info>,
) -> c_int {
    status(|| {
        let out = out.ok_or(FI_EINVAL)?;
        require(flags & CORE_PROVIDERS_ONLY == 0, FI_ENODATA)?;
        // A wrong `LANEWIRE_LOG` is reported when a domain opens.
        let _ = lanewire_ffi::start_logging();
        // Before 1.5, the modes of memory registration meant something else. Intel MPI lists the providers with version 0.
        let only_lists = api_version == 0 && hints.is_none();
        demand(api_version >= version(1, 5) || only_lists, "version", "it must be 1.5 or later")?;
        // SAFETY: the crate's contract.
        let (wanted, peer) = unsafe {
            let wanted = hints.map_or_else(Description::of_no_hints, |hints| Description::read(hints));
            let is_ours = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
            demand(is_ours(wanted.fabric.name), "fabric_attr.name", "it must be `lanewire`")?;
            demand(is_ours(wanted.domain.name), "domain_attr.name", "it must be `lanewire`")?;
            let peer = find_peer(node, service, flags, &wanted.info)?;
            (wanted, peer)
        };
        out.write(wanted.answer()?.allocate(peer.map(|peer| peer.to_short()))?);
        Ok(())
    })
}

/// The destination address that the caller names, if any. A worker's address holds a random secret, so the
/// caller can neither choose a source address nor resolve a host name.
///
/// # Safety
/// The texts and the addresses in the hints must be null or valid.
unsafe fn find_peer(
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: &fi_info,
) -> Outcome<Option<Address>> {
    // SAFETY: the caller guarantees that the address is valid.
    let source = unsafe { list(hints.src_addr, hints.src_addrlen, usize::MAX)? };
    let own_name = "an endpoint chooses its own name";
    demand(source.is_empty() || source == ANY_NAME, "src_addr", own_name)?;
    demand(node.is_null() || flags & FI_SOURCE == 0, "node", own_name)?;
    demand(service.is_null(), "service", "an address has no service")?;
    // SAFETY: the caller guarantees that both are valid.
    let peer = unsafe {
        match (node.is_null(), hints.dest_addr.is_null()) {
            (true, true) => return Ok(None),
            (true, false) => Address::from_bytes(list(hints.dest_addr, hints.dest_addrlen, usize::MAX)?).ok(),
            (false, _) => address_vector::parse(node),
        }
    };
    demand(peer.is_some(), "node or dest_addr", "it is not an endpoint's name").map(|()| peer)
}

/// Logs why the provider does not answer, as libfabric only says that it has found no provider.
#[cold]
fn refuse<T>(hint: &str, why: fmt::Arguments<'_>) -> Outcome<T> {
    tracing::info!("fi_getinfo: refused the hint {hint}: {why}");
    Err(FI_ENODATA)
}

fn demand(is_met: bool, hint: &str, why: &str) -> Outcome {
    if is_met { Ok(()) } else { refuse(hint, format_args!("{why}")) }
}

/// Returns `offer`, unless more is wanted.
fn at_least(hint: &str, wanted: usize, offer: usize) -> Outcome<usize> {
    if wanted <= offer { Ok(offer) } else { refuse(hint, format_args!("{wanted} is more than {offer}")) }
}

/// Returns `wanted`, unless it has bits that `offer` lacks.
fn among(hint: &str, wanted: u64, offer: u64) -> Outcome<u64> {
    match wanted & !offer {
        0 => Ok(wanted),
        lacking => refuse(hint, format_args!("the bits {lacking:#x} are not offered")),
    }
}

fn or<T: Default + PartialEq>(wanted: T, usual: T) -> T {
    if wanted == T::default() { usual } else { wanted }
}

impl Description {
    /// # Safety
    /// Each pointer to attributes must be null or valid.
    pub unsafe fn read(info: &fi_info) -> Self {
        // SAFETY: the caller guarantees that the pointers are valid.
        unsafe {
            Self {
                info: *info,
                transmit: info.tx_attr.as_ref().copied().unwrap_or_default(),
                receive: info.rx_attr.as_ref().copied().unwrap_or_default(),
                endpoint: info.ep_attr.as_ref().copied().unwrap_or_default(),
                domain: info.domain_attr.as_ref().copied().unwrap_or(Self::of_no_hints().domain),
                fabric: info.fabric_attr.as_ref().copied().unwrap_or_default(),
            }
        }
    }

    fn of_no_hints() -> Self {
        Self { domain: fi_domain_attr { mr_mode: !0, ..Default::default() }, ..Default::default() }
    }

    /// What the provider gives for these hints.
    pub fn answer(&self) -> Outcome<Self> {
        demand(self.info.addr_format == 0, "addr_format", "it must be FI_FORMAT_UNSPEC")?;
        demand(self.info.handle.is_null(), "handle", "there are no connected endpoints")?;
        let caps = self.capabilities()?;
        Ok(Self {
            info: fi_info { caps, ..Default::default() },
            transmit: self.answer_transmit(caps)?,
            receive: self.answer_receive(caps)?,
            endpoint: self.answer_endpoint()?,
            domain: self.answer_domain(caps)?,
            fabric: fi_fabric_attr { fabric: self.fabric.fabric, ..Default::default() },
        })
    }

    fn capabilities(&self) -> Outcome<u64> {
        let wants_devices = (self.info.caps | self.transmit.caps | self.receive.caps) & FI_HMEM != 0;
        demand(
            !wants_devices || lanewire::raw::detect_device_memory(),
            "caps",
            "FI_HMEM needs NVIDIA's driver",
        )?;
        // Keys are random so that they cannot be guessed. RMA and atomics therefore need `FI_MR_PROV_KEY`.
        let takes_keys = self.domain.mr_mode & FI_MR_PROV_KEY != 0;
        let kinds = if takes_keys { MESSAGES | ONE_SIDED } else { MESSAGES };
        let mut caps = or(among("caps", self.info.caps, CAPABILITIES)?, RECEIVE_EXTRAS);
        caps |= or(among("caps, without FI_MR_PROV_KEY", caps & (MESSAGES | ONE_SIDED), kinds)?, kinds);
        for (kind, roles) in [(MESSAGES, MESSAGE_ROLES), (ONE_SIDED, ONE_SIDED_ROLES)] {
            if caps & kind != 0 {
                caps |= or(caps & roles, roles);
            }
        }
        Ok(caps | COMM_SCOPE)
    }

    fn answer_transmit(&self, caps: u64) -> Outcome<fi_tx_attr> {
        let wanted = &self.transmit;
        among("tx_attr.caps", wanted.caps, CAPABILITIES)?;
        among("tx_attr.msg_order", wanted.msg_order, ORDER)?;
        among("tx_attr.comp_order", wanted.comp_order, 0)?;
        Ok(fi_tx_attr {
            caps: or(wanted.caps, caps) & TRANSMIT_CAPABILITIES,
            op_flags: among("tx_attr.op_flags", wanted.op_flags, TRANSMIT_FLAGS)?,
            msg_order: ORDER,
            inject_size: at_least("tx_attr.inject_size", wanted.inject_size, INJECT_SIZE)?,
            size: or(
                at_least("tx_attr.size", wanted.size, NOMINAL_LIMIT).map(|_| wanted.size)?,
                NOMINAL_LIMIT,
            ),
            iov_limit: at_least("tx_attr.iov_limit", wanted.iov_limit, MAX_PIECES)?,
            rma_iov_limit: at_least("tx_attr.rma_iov_limit", wanted.rma_iov_limit, 1)?,
            ..Default::default()
        })
    }

    fn answer_receive(&self, caps: u64) -> Outcome<fi_rx_attr> {
        let wanted = &self.receive;
        among("rx_attr.caps", wanted.caps, CAPABILITIES)?;
        among("rx_attr.msg_order", wanted.msg_order, ORDER)?;
        among("rx_attr.comp_order", wanted.comp_order, 0)?;
        Ok(fi_rx_attr {
            caps: or(wanted.caps, caps) & RECEIVE_CAPABILITIES,
            op_flags: among("rx_attr.op_flags", wanted.op_flags, RECEIVE_FLAGS)?,
            msg_order: ORDER,
            size: or(
                at_least("rx_attr.size", wanted.size, NOMINAL_LIMIT).map(|_| wanted.size)?,
                NOMINAL_LIMIT,
            ),
            iov_limit: at_least("rx_attr.iov_limit", wanted.iov_limit, MAX_PIECES)?,
            ..Default::default()
        })
    }

    fn answer_endpoint(&self) -> Outcome<fi_ep_attr> {
        let wanted = &self.endpoint;
        demand(or(wanted.r#type, FI_EP_RDM) == FI_EP_RDM, "ep_attr.type", "it must be FI_EP_RDM")?;
        demand(wanted.protocol == 0, "ep_attr.protocol", "it must be FI_PROTO_UNSPEC")?;
        Ok(fi_ep_attr {
            r#type: FI_EP_RDM,
            protocol_version: 1,
            max_msg_size: at_least("ep_attr.max_msg_size", wanted.max_msg_size, isize::MAX as usize)?,
            max_order_raw_size: at_least(
                "ep_attr.max_order_raw_size",
                wanted.max_order_raw_size,
                MAX_ATOMIC_SIZE,
            )?,
            max_order_war_size: at_least(
                "ep_attr.max_order_war_size",
                wanted.max_order_war_size,
                MAX_ATOMIC_SIZE,
            )?,
            max_order_waw_size: at_least(
                "ep_attr.max_order_waw_size",
                wanted.max_order_waw_size,
                MAX_ATOMIC_SIZE,
            )?,
            // Alternating bits say that each of the 64 can be masked on its own.
            mem_tag_format: or(wanted.mem_tag_format, 0xaaaa_aaaa_aaaa_aaaa),
            tx_ctx_cnt: at_least("ep_attr.tx_ctx_cnt", wanted.tx_ctx_cnt, 1)?,
            rx_ctx_cnt: at_least("ep_attr.rx_ctx_cnt", wanted.rx_ctx_cnt, 1)?,
            auth_key_size: at_least("ep_attr.auth_key_size", wanted.auth_key_size, 0)?,
            ..Default::default()
        })
    }

    fn answer_domain(&self, caps: u64) -> Outcome<fi_domain_attr> {
        let wanted = &self.domain;
        // The service thread moves data, but only a call on a queue or a counter reports it.
        let is_manual = wanted.data_progress != FI_PROGRESS_AUTO;
        demand(is_manual, "domain_attr.data_progress", "FI_PROGRESS_AUTO is not offered")?;
        demand(wanted.threading <= FI_THREAD_ENDPOINT, "domain_attr.threading", "the model is unknown")?;
        demand(wanted.av_type <= FI_AV_TABLE, "domain_attr.av_type", "the type is unknown")?;
        let modes = if caps & ONE_SIDED == 0 { 0 } else { FI_MR_PROV_KEY | FI_MR_ALLOCATED };
        Ok(fi_domain_attr {
            domain: wanted.domain,
            threading: or(wanted.threading, FI_THREAD_SAFE),
            control_progress: or(wanted.control_progress, FI_PROGRESS_AUTO),
            data_progress: FI_PROGRESS_MANUAL,
            resource_mgmt: or(wanted.resource_mgmt, FI_RM_ENABLED),
            av_type: wanted.av_type,
            mr_mode: wanted.mr_mode & modes,
            mr_key_size: size_of::<u64>(),
            cq_data_size: at_least("domain_attr.cq_data_size", wanted.cq_data_size, size_of::<u64>())?,
            cq_cnt: at_least("domain_attr.cq_cnt", wanted.cq_cnt, NOMINAL_LIMIT)?,
            ep_cnt: at_least("domain_attr.ep_cnt", wanted.ep_cnt, NOMINAL_LIMIT)?,
            tx_ctx_cnt: at_least("domain_attr.tx_ctx_cnt", wanted.tx_ctx_cnt, NOMINAL_LIMIT)?,
            rx_ctx_cnt: at_least("domain_attr.rx_ctx_cnt", wanted.rx_ctx_cnt, NOMINAL_LIMIT)?,
            max_ep_tx_ctx: at_least("domain_attr.max_ep_tx_ctx", wanted.max_ep_tx_ctx, 1)?,
            max_ep_rx_ctx: at_least("domain_attr.max_ep_rx_ctx", wanted.max_ep_rx_ctx, 1)?,
            max_ep_stx_ctx: at_least("domain_attr.max_ep_stx_ctx", wanted.max_ep_stx_ctx, 0)?,
            max_ep_srx_ctx: at_least("domain_attr.max_ep_srx_ctx", wanted.max_ep_srx_ctx, 0)?,
            cntr_cnt: at_least("domain_attr.cntr_cnt", wanted.cntr_cnt, NOMINAL_LIMIT)?,
            mr_iov_limit: at_least("domain_attr.mr_iov_limit", wanted.mr_iov_limit, 1)?,
            caps: among("domain_attr.caps", wanted.caps, COMM_SCOPE)? | COMM_SCOPE,
            auth_key_size: at_least("domain_attr.auth_key_size", wanted.auth_key_size, 0)?,
            max_err_data: MAX_ERROR_TEXT,
            mr_cnt: at_least("domain_attr.mr_cnt", wanted.mr_cnt, NOMINAL_LIMIT)?,
            ..Default::default()
        })
    }

    /// Builds the `fi_info` to return. Each part is allocated separately, because libfabric passes each to
    /// `free`.
    fn allocate(self, peer: Option<Name>) -> Outcome<*mut fi_info> {
        let mut parts = Parts(Vec::new());
        let name = |parts: &mut Parts| parts.copy(NAME.to_bytes()).map(<*mut u8>::cast);
        let domain = fi_domain_attr { name: name(&mut parts)?, ..self.domain };
        let fabric = fi_fabric_attr { name: name(&mut parts)?, ..self.fabric };
        let info = fi_info {
            src_addrlen: ANY_NAME.len(),
            src_addr: parts.copy(&ANY_NAME)?,
            dest_addrlen: peer.map_or(0, |peer| peer.len()),
            dest_addr: peer.map_or(Ok(ptr::null_mut()), |peer| parts.copy(&peer))?,
            tx_attr: parts.copy(&[self.transmit])?,
            rx_attr: parts.copy(&[self.receive])?,
            ep_attr: parts.copy(&[self.endpoint])?,
            domain_attr: parts.copy(&[domain])?,
            fabric_attr: parts.copy(&[fabric])?,
            ..self.info
        };
        parts.copy(&[info]).inspect(|_| parts.0.clear())
    }
}

/// Blocks from `calloc`, which are freed unless the list is cleared.
struct Parts(Vec<*mut libc::c_void>);

impl Parts {
    fn copy<T: Copy>(&mut self, values: &[T]) -> Outcome<*mut T> {
        /// Zeroed padding. It terminates a string, and covers the fields that a newer libfabric has appended.
        const SPARE: usize = 256;
        // SAFETY: a block from `calloc` is aligned for any of these types, and is checked before it is
        // written.
        unsafe {
            let block = libc::calloc(1, size_of_val(values) + SPARE);
            require(!block.is_null(), FI_ENOMEM)?;
            self.0.push(block);
            ptr::copy_nonoverlapping(values.as_ptr(), block.cast(), values.len());
            Ok(block.cast())
        }
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        // SAFETY: nothing else has these blocks.
        self.0.iter().for_each(|&block| unsafe { libc::free(block) });
    }
}
