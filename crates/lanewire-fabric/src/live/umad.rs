//! libibumad, loaded at run time so that nothing else needs it.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char, c_int, c_long, c_uint, c_void},
    io, mem, ptr, slice,
    time::Duration,
};

use libloading::Library;

use super::exchange::{ADMINISTRATION, Arrival, DIRECTED_ROUTE, PACKET, Packet, Wire};
use crate::{Error, Result, Text};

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
    _prefix_and_guid: [u64; 2],
    key_count: c_uint,
    keys: *const u16,
    link_layer: [u8; 20],
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)+
            _library: Library,
        }

        impl Functions {
            fn load() -> std::result::Result<Self, libloading::Error> {
                // SAFETY: loading libibumad runs nothing but its constructors, which have no conditions. The
                // types are those of `umad.h` for this soname, and the pointers stay beside the library that
                // holds them.
                unsafe {
                    let library = Library::new("libibumad.so.3")?;
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)+ _library: library })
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
    umad_set_pkey(*mut c_void, c_int) -> c_int;
    umad_send(c_int, c_int, *mut c_void, c_int, c_int, c_int) -> c_int;
    umad_recv(c_int, *mut c_void, *mut c_int, c_int) -> c_int;
}

/// Room for `ib_user_mad_t`, whose header has at most 64 bytes, and one packet.
const EMPTY: [u64; (64 + PACKET) / 8] = [0; (64 + PACKET) / 8];

/// An open port.
pub struct Umad {
    functions: Functions,
    handle: c_int,
    /// The registered agent's id for each management class that has been used.
    agents: Vec<(u8, c_int)>,
    pub name: String,
    pub lid: u16,
    pub manager_lid: u16,
    manager_service_level: c_int,
    default_key_slot: c_int,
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
            if (functions.umad_init)() < 0
                || (functions.umad_get_port)(name, port.into(), &mut attributes) < 0
            {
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
        let name = format!("{device} port {}", attributes.number);
        if text_of(&attributes.link_layer).as_str() == "Ethernet" {
            return Err(Error::Subnet(format!("{name} is on Ethernet, which has no subnet to ask")));
        } else if crate::local::is_omni_path(device.as_str()) {
            return Err(Error::Subnet(format!(
                "{name} is on Omni-Path, whose management packets are not supported"
            )));
        }
        let c_name = CString::new(device.as_str()).map_err(|_| missing())?;
        // SAFETY: the name ends in a zero.
        let handle = unsafe { (functions.umad_open_port)(c_name.as_ptr(), attributes.number) };
        if handle < 0 {
            return Err(Error::Subnet(format!(
                "cannot open {name}: {}; it needs the module ib_umad and access to /dev/infiniband/umad*, usually as root",
                system_error(handle)
            )));
        }
        let slot_of = |key| keys.iter().position(|&other| other == key);
        Ok(Self {
            functions,
            handle,
            agents: vec![],
            name,
            lid: attributes.lid as u16,
            manager_lid: attributes.manager_lid as u16,
            manager_service_level: attributes.manager_service_level as c_int,
            default_key_slot: slot_of(0xffff).or_else(|| slot_of(0x7fff)).unwrap_or(0) as c_int,
        })
    }

    /// Registers the class on first use, since a virtual function may be allowed SA queries but not SMPs.
    fn agent(&mut self, class: u8, version: u8) -> Result<c_int> {
        if let Some(&(_, agent)) = self.agents.iter().find(|(other, _)| *other == class) {
            return Ok(agent);
        }
        // SAFETY: the handle is open, and a null mask asks for replies only.
        let agent = unsafe {
            (self.functions.umad_register)(self.handle, class.into(), version.into(), 0, ptr::null_mut())
        };
        if agent < 0 {
            return Err(self.failure("send management packets of this class", agent));
        }
        self.agents.push((class, agent));
        Ok(agent)
    }

    fn failure(&self, what: &str, code: c_int) -> Error {
        Error::Subnet(format!("{} cannot {what}: {}", self.name, system_error(code)))
    }
}

fn milliseconds(time: Duration) -> c_int {
    // 0 would mean "expect no reply" or "do not wait".
    time.as_millis().clamp(1, 1_000_000) as c_int
}

impl Wire for Umad {
    fn send(&mut self, packet: &Packet, timeout: Duration) -> Result<()> {
        const GENERAL_SERVICES_KEY: c_int = 0x8001_0000_u32 as c_int;
        let agent = self.agent(packet[1], packet[2])?;
        let mut buffer = EMPTY;
        let (umad, functions) = (buffer.as_mut_ptr().cast(), &self.functions);
        // SAFETY: the handle is open, and the buffer is aligned and holds the header and the packet behind
        // it.
        let code = unsafe {
            (functions.umad_get_mad)(umad).cast::<Packet>().write(*packet);
            if packet[1] == ADMINISTRATION {
                (functions.umad_set_addr)(
                    umad,
                    self.manager_lid.into(),
                    1,
                    self.manager_service_level,
                    GENERAL_SERVICES_KEY,
                );
                (functions.umad_set_pkey)(umad, self.default_key_slot);
            } else {
                debug_assert_eq!(packet[1], DIRECTED_ROUTE);
                (functions.umad_set_addr)(umad, 0xffff, 0, 0, 0);
            }
            (functions.umad_send)(self.handle, agent, umad, PACKET as c_int, milliseconds(timeout), 0)
        };
        if code < 0 { Err(self.failure("send", code)) } else { Ok(()) }
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<Arrival>> {
        let (mut buffer, mut length) = (EMPTY, PACKET as c_int);
        let (umad, functions) = (buffer.as_mut_ptr().cast(), &self.functions);
        // SAFETY: as in `send`; the library writes at most the header and `length` bytes.
        let code = unsafe { (functions.umad_recv)(self.handle, umad, &mut length, milliseconds(wait)) };
        if code < 0 {
            use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
            // A signal is reported as EIO, with the real cause left in errno.
            let causes = [io::Error::last_os_error().kind(), system_error(code).kind()];
            let is_quiet = causes.iter().any(|cause| matches!(cause, TimedOut | Interrupted | WouldBlock));
            return if is_quiet { Ok(None) } else { Err(self.failure("receive", code)) };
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
        // SAFETY: the handle is open and is not used again. Closing it drops its agents.
        unsafe { (self.functions.umad_close_port)(self.handle) };
    }
}
