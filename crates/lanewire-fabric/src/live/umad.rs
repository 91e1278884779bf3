//! libibumad, loaded at run time so that nothing else needs it.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_int, c_long, c_uint, c_void},
    io, mem, ptr, slice,
    time::Duration,
};

use libloading::Library;

use super::exchange::{Arrival, DIRECTED_ROUTE, PACKET, Packet, Recipient, Wire};
use crate::{Error, Guid, Result, Text};

/// `umad_port_t`.
#[repr(C)]
struct UmadPort {
    device: [u8; 20],
    number: c_int,
    lid: c_uint,
    _lmc: c_uint,
    manager_lid: c_uint,
    manager_service_level: c_uint,
    _state_and_rate: [c_uint; 4],
    prefix: [u8; 8],
    _guid: u64,
    key_count: c_uint,
    keys: *const u16,
    link_layer: [u8; 20],
}

/// `struct umad_ca_pair`: the device and the port for subnet management, and those for general services.
#[repr(C)]
#[derive(Default)]
struct UmadPair {
    management_device: [u8; 20],
    management_port: c_int,
    general_device: [u8; 20],
    general_port: c_int,
}

/// `ib_mad_addr_t`, of which `umad_set_grh` reads the global route.
#[repr(C)]
#[derive(Default)]
struct UmadAddress {
    _local_route: [u32; 3],
    _is_global_and_gid_index: [u8; 2],
    _hop_limit_and_traffic_class: [u8; 2],
    gid: [[u8; 8]; 2],
    _flow_label_and_key_slot: [u32; 3],
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
            /// Missing from older releases, which know no adapters with separate management ports.
            find_pair: Option<unsafe extern "C" fn(*const c_char, u8, *mut UmadPair, c_uint) -> c_int>,
            _library: Library,
        }

        impl Functions {
            fn load() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: loading libibumad runs nothing but its constructors, which have no conditions. The
                // types are those of `umad.h` for this soname, and the pointers stay beside the library that
                // holds them.
                unsafe {
                    let library = Library::new("libibumad.so.3")?;
                    let find_pair = library.get(b"umad_get_smi_gsi_pair_by_ca_name").ok().map(|found| *found);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)+ find_pair, _library: library })
                }
            }
        }
    };
}

functions! {
    umad_init() -> c_int;
    umad_get_port(*const c_char, c_int, *mut UmadPort) -> c_int;
    umad_release_port(*mut UmadPort) -> c_int;
    umad_open_port(*const c_char, c_int) -> c_int;
    umad_close_port(c_int) -> c_int;
    umad_register(c_int, c_int, c_int, u8, *mut c_long) -> c_int;
    umad_get_mad(*mut c_void) -> *mut c_void;
    umad_status(*mut c_void) -> c_int;
    umad_set_addr(*mut c_void, c_int, c_int, c_int, c_int) -> c_int;
    umad_set_grh(*mut c_void, *mut UmadAddress) -> c_int;
    umad_set_pkey(*mut c_void, c_int) -> c_int;
    umad_send(c_int, c_int, *mut c_void, c_int, c_int, c_int) -> c_int;
    umad_recv(c_int, *mut c_void, *mut c_int, c_int) -> c_int;
}

/// Room for `ib_user_mad_t`, whose header has at most 64 bytes, and one packet.
const EMPTY: [u64; (64 + PACKET) / 8] = [0; (64 + PACKET) / 8];

/// This host's access to a subnet.
pub struct Umad {
    functions: Functions,
    /// The port for the administrator and for performance counters.
    pub general: HostPort,
    /// The port for directed routes, if it is another one. An adapter with several planes has a separate device
    /// for them.
    management: Option<HostPort>,
    /// Whether the last request took a directed route.
    is_routing: bool,
    /// Whether the port has turned out to need a global route header, as some virtual functions do.
    needs_global_route: bool,
}

/// A port of this host. It is opened on first use, since a user may be allowed only one port of a pair.
pub struct HostPort {
    device: CString,
    number: c_int,
    pub lid: u16,
    pub manager_lid: u16,
    manager_service_level: c_int,
    default_key_slot: c_int,
    prefix: [u8; 8],
    handle: Option<c_int>,
    /// The registered agent's id for each management class that has been used.
    agents: Vec<(u8, c_int)>,
}

fn text_of(field: &[u8]) -> Text {
    String::from_utf8_lossy(field.split(|&byte| byte == 0).next().unwrap_or(field)).as_ref().into()
}

fn system_error(code: c_int) -> io::Error {
    io::Error::from_raw_os_error(-code)
}

impl Umad {
    /// Without a device, or with port 0, the library picks the first port that is active.
    pub fn open(device: Option<&str>, port: u8) -> Result<Self> {
        let functions = Functions::load().map_err(|cause| {
            Error::Subnet(format!(
                "cannot load libibumad, which the package libibumad3 or libibumad has: {cause}"
            ))
        })?;
        let chosen = HostPort::find(&functions, device, port.into())?;
        let mut pair = UmadPair::default();
        let is_paired = functions.find_pair.is_some_and(|find_pair| {
            // SAFETY: the name ends in a zero, and `pair` has the layout that the function fills.
            unsafe { find_pair(chosen.device.as_ptr(), chosen.number as u8, &mut pair, 1) == 0 }
        });
        let [management, general] = [&pair.management_device, &pair.general_device].map(|name| text_of(name));
        let (general, management) = if is_paired && management != general {
            let find = |device: &Text, port| HostPort::find(&functions, Some(device.as_str()), port);
            (find(&general, pair.general_port)?, Some(find(&management, pair.management_port)?))
        } else {
            (chosen, None)
        };
        Ok(Self { functions, general, management, is_routing: false, needs_global_route: false })
    }

    /// The library, and the port that the last request belongs to.
    fn current(&mut self) -> (&Functions, &mut HostPort) {
        (&self.functions, self.management.as_mut().filter(|_| self.is_routing).unwrap_or(&mut self.general))
    }
}

impl HostPort {
    fn find(functions: &Functions, device: Option<&str>, port: c_int) -> Result<Self> {
        let missing = || {
            let on = device.map_or("this host".into(), |device| Text::from(device).to_string());
            let port = if port == 0 { String::new() } else { format!(" {port}") };
            Error::Subnet(format!(
                "{on} has no InfiniBand port{port}; `lanewire fabric ports` lists the ports"
            ))
        };
        let wanted = device.map(CString::new).transpose().map_err(|_| missing())?;
        // SAFETY: zeros are valid for each field. The name is null or ends in a zero. On success `keys`
        // points to `key_count` keys until the port is released, and they are copied before that.
        let (attributes, keys) = unsafe {
            let mut attributes: UmadPort = mem::zeroed();
            let name = wanted.as_ref().map_or(ptr::null(), |name| name.as_ptr());
            if (functions.umad_init)() < 0 || (functions.umad_get_port)(name, port, &mut attributes) < 0 {
                return Err(missing());
            }
            let keys = match attributes.keys.is_null() {
                true => vec![],
                false => slice::from_raw_parts(attributes.keys, attributes.key_count as usize).to_vec(),
            };
            (functions.umad_release_port)(&mut attributes);
            (attributes, keys)
        };
        let device = text_of(&attributes.device);
        let slot_of = |key| keys.iter().position(|&other| other == key);
        let found = Self {
            device: CString::new(device.as_str()).map_err(|_| missing())?,
            number: attributes.number,
            lid: attributes.lid as u16,
            manager_lid: attributes.manager_lid as u16,
            manager_service_level: attributes.manager_service_level as c_int,
            default_key_slot: slot_of(0xffff).or_else(|| slot_of(0x7fff)).unwrap_or(0) as c_int,
            prefix: attributes.prefix,
            handle: None,
            agents: vec![],
        };
        let name = found.name();
        if text_of(&attributes.link_layer).as_str() == "Ethernet" {
            return Err(Error::Subnet(format!("{name} is on Ethernet, which has no subnet to ask")));
        } else if crate::local::is_omni_path(device.as_str()) {
            return Err(Error::Subnet(format!(
                "{name} is on Omni-Path, whose management packets are not supported"
            )));
        }
        Ok(found)
    }

    pub fn name(&self) -> String {
        format!("{} port {}", text_of(self.device.as_bytes()), self.number)
    }

    fn handle(&mut self, functions: &Functions) -> Result<c_int> {
        // SAFETY: the name ends in a zero.
        let open = || unsafe { (functions.umad_open_port)(self.device.as_ptr(), self.number) };
        match self.handle.unwrap_or_else(open) {
            handle @ 0.. => Ok(*self.handle.insert(handle)),
            code => Err(Error::Subnet(format!(
                "cannot open {}: {}; it needs the module ib_umad and access to /dev/infiniband/umad*, usually as root",
                self.name(),
                system_error(code)
            ))),
        }
    }

    /// Registers the class on first use, since a virtual function may be allowed SA queries but not SMPs.
    fn agent(&mut self, functions: &Functions, class: u8, version: u8) -> Result<c_int> {
        if let Some(&(_, agent)) = self.agents.iter().find(|(other, _)| *other == class) {
            return Ok(agent);
        }
        let handle = self.handle(functions)?;
        // SAFETY: the handle is open, and a null mask asks for replies only.
        let agent =
            unsafe { (functions.umad_register)(handle, class.into(), version.into(), 0, ptr::null_mut()) };
        if agent < 0 {
            let hint = match (class, functions.find_pair) {
                (DIRECTED_ROUTE, None) => {
                    "; if the adapter has a separate management device, name that with --device, or update libibumad"
                }
                _ => "",
            };
            let failure = self.failure("send management packets of this class", agent);
            return Err(Error::Subnet(format!("{failure}{hint}")));
        }
        self.agents.push((class, agent));
        Ok(agent)
    }

    fn failure(&self, what: &str, code: c_int) -> Error {
        Error::Subnet(format!("{} cannot {what}: {}", self.name(), system_error(code)))
    }
}

fn milliseconds(time: Duration) -> c_int {
    // 0 would mean "expect no reply" or "do not wait".
    time.as_millis().clamp(1, 1_000_000) as c_int
}

impl Wire for Umad {
    fn send(&mut self, to: Recipient, packet: &Packet, timeout: Duration) -> Result<()> {
        const GENERAL_SERVICES_KEY: c_int = 0x8001_0000_u32 as c_int;
        /// The GUID at which the administrator of every subnet can be addressed.
        const ADMINISTRATOR: Guid = Guid(0x0200_0000_0000_0002);
        self.is_routing = to == Recipient::Route;
        let is_global = self.needs_global_route;
        let (functions, port) = self.current();
        let (handle, agent) = (port.handle(functions)?, port.agent(functions, packet[1], packet[2])?);
        let address = match to {
            Recipient::Route => None,
            Recipient::Administrator => Some((port.manager_lid, port.manager_service_level, ADMINISTRATOR)),
            Recipient::Port { lid, guid } => Some((lid, 0, guid)),
        };
        let send = |is_global: bool| {
            let mut buffer = EMPTY;
            let umad = buffer.as_mut_ptr().cast();
            // SAFETY: the handle is open, and the buffer is aligned and holds the header and the packet behind
            // it. `route` has the layout that `umad_set_grh` reads.
            unsafe {
                (functions.umad_get_mad)(umad).cast::<Packet>().write(*packet);
                if let Some((lid, service_level, guid)) = address {
                    (functions.umad_set_addr)(umad, lid.into(), 1, service_level, GENERAL_SERVICES_KEY);
                    (functions.umad_set_pkey)(umad, port.default_key_slot);
                    if is_global {
                        let mut route = UmadAddress {
                            gid: [port.prefix, guid.0.to_be_bytes()],
                            ..UmadAddress::default()
                        };
                        (functions.umad_set_grh)(umad, &mut route);
                    }
                } else {
                    (functions.umad_set_addr)(umad, 0xffff, 0, 0, 0);
                }
                (functions.umad_send)(handle, agent, umad, PACKET as c_int, milliseconds(timeout), 0)
            }
        };
        match send(is_global) {
            0.. => {}
            // Neither sysfs nor libibumad tells that a port needs a global route, but the kernel refuses an
            // address without one. It cannot be sent always, as not every administrator takes it.
            _ if address.is_some() && !is_global && send(true) >= 0 => self.needs_global_route = true,
            code => return Err(port.failure("send", code)),
        }
        Ok(())
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<Arrival>> {
        let (mut buffer, mut length) = (EMPTY, PACKET as c_int);
        let (functions, port) = self.current();
        let (umad, handle) = (buffer.as_mut_ptr().cast(), port.handle(functions)?);
        // SAFETY: as in `send`; the library writes at most the header and `length` bytes.
        let code = unsafe { (functions.umad_recv)(handle, umad, &mut length, milliseconds(wait)) };
        if code < 0 {
            use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
            // A signal is reported as EIO, with the real cause left in errno.
            let causes = [io::Error::last_os_error().kind(), system_error(code).kind()];
            let is_quiet = causes.iter().any(|cause| matches!(cause, TimedOut | Interrupted | WouldBlock));
            return if is_quiet { Ok(None) } else { Err(port.failure("receive", code)) };
        }
        // SAFETY: the buffer is initialised, and holds the header and the packet behind it.
        let (packet, status) = unsafe {
            ((functions.umad_get_mad)(umad).cast::<Packet>().read(), (functions.umad_status)(umad))
        };
        Ok(Some(Arrival { packet, is_returned: status != 0 }))
    }
}

impl Drop for Umad {
    fn drop(&mut self) {
        for handle in self.management.iter().chain([&self.general]).filter_map(|port| port.handle) {
            // SAFETY: the handle is open and is not used again. Closing it drops its agents.
            unsafe { (self.functions.umad_close_port)(handle) };
        }
    }
}
