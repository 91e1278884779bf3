//! What a program can ask about an endpoint.

use std::{collections::BTreeSet, ffi::CString, sync::Mutex};

use lanewire::Resource;

use super::Endpoint;
use crate::{
    abi::*,
    boundary::{Outcome, answer, given, name_field, printed, quietly, socket_storage, status, write_to},
};

impl Endpoint {
    /// The resources of its lanes, the best first. Before it is connected, those that are expected.
    fn resources(&self) -> Outcome<Vec<Resource>> {
        self.worker().with(|state| {
            let lanes = state.inner.explain(self.id().peer).map_err(printed)?.lanes;
            let resources = state.inner.context().resources();
            Ok(lanes
                .iter()
                .filter_map(|lane| resources.iter().find(|resource| resource.name == lane.local))
                .cloned()
                .collect())
        })
    }
}

/// A copy of a name that lives as long as the process.
fn interned(name: &str) -> *const std::ffi::c_char {
    static NAMES: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let (mut names, name) = (
        NAMES.lock().unwrap_or_else(std::sync::PoisonError::into_inner),
        CString::new(name).unwrap_or_default(),
    );
    names.insert(name.clone());
    names.get(&name).map_or(std::ptr::null(), |name| name.as_ptr())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(endpoint: &Endpoint, attributes: *mut ucp_ep_attr_t) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        let _lock = endpoint.worker().lock();
        if let Some(ucp_transports_t { entries, num_entries, entry_size }) =
            given!(attributes.transports if UCP_EP_ATTR_FIELD_TRANSPORTS)
        {
            let resources = endpoint.resources()?;
            for (at, resource) in resources.iter().take(num_entries as usize).enumerate() {
                let entry = ucp_transport_entry_t {
                    transport_name: interned(resource.transport),
                    device_name: interned(&resource.device),
                };
                let len = entry_size.min(size_of_val(&entry));
                entries.byte_add(at * entry_size).cast::<u8>().copy_from((&raw const entry).cast(), len);
            }
            (*attributes).transports.num_entries = num_entries.min(resources.len() as u32);
        }
        let settings = endpoint.settings.borrow();
        let socket = |side: usize| {
            settings.sockets.map(|sockets| socket_storage(sockets[side])).ok_or(UCS_ERR_NOT_CONNECTED)
        };
        answer!(attributes {
            name if UCP_EP_ATTR_FIELD_NAME: name_field(settings.name.as_ref().unwrap_or(&format!("{endpoint:p}"))),
            local_sockaddr if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR: socket(0)?,
            remote_sockaddr if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR: socket(1)?,
            user_data if UCP_EP_ATTR_FIELD_USER_DATA: settings.user_data,
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    params: *const ucp_ep_evaluate_perf_param_t,
    attributes: *mut ucp_ep_evaluate_perf_attr_t,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        let len = given!(params.message_size if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE)
            .ok_or(UCS_ERR_INVALID_PARAM)?;
        let best = endpoint.resources()?.into_iter().next().ok_or(UCS_ERR_UNREACHABLE)?;
        answer!(attributes { estimated_time if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME: best.latency.as_secs_f64() + len as f64 / best.bandwidth as f64 });
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: *mut libc::FILE) {
    quietly(|| {
        let explanation = endpoint.worker().with(|state| state.inner.explain(endpoint.id().peer));
        let text = explanation.map_or_else(|error| error.to_string(), |explanation| explanation.to_string());
        let lines: String = text.lines().map(|line| format!("#   {line}\n")).collect();
        // SAFETY: the crate's contract.
        unsafe { write_to(stream, &format!("#\n# UCP endpoint on Lanewire\n#\n{lines}#\n")) }
    });
}
