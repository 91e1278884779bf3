//! The library's version, and contexts.

use std::ffi::c_char;

use crate::{
    abi::*,
    boundary::{answer, given, name_field, quietly, refused, status, status_of, text_at, write_to},
    config::Config,
    request::{HEADER_LEN, UserArea},
};

pub struct Context {
    pub inner: lanewire::Context,
    pub user_area: UserArea,
    pub has_streams: bool,
    name: String,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_version(major: *mut u32, minor: *mut u32, release: *mut u32) {
    for (out, number) in [(major, UCP_API_MAJOR), (minor, UCP_API_MINOR), (release, 0)] {
        // SAFETY: the crate's contract.
        unsafe { out.write(number) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_lib_query(attributes: *mut ucp_lib_attr_t) -> i8 {
    // SAFETY: the crate's contract.
    unsafe {
        answer!(attributes { max_thread_level if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL: UCS_THREAD_MODE_MULTI })
    };
    UCS_OK
}

/// Any version is accepted, as the masks say which fields a caller knows.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_init_version(
    _major: u32,
    _minor: u32,
    params: *const ucp_params_t,
    config: Option<&Config>,
    out: *mut *mut Context,
) -> i8 {
    // SAFETY: the crate's contract.
    status(|| unsafe {
        let features = given!(params.features if UCP_PARAM_FIELD_FEATURES).ok_or(UCS_ERR_INVALID_PARAM)?;
        if features & UCP_FEATURE_EXPORTED_MEMH != 0 {
            return Err(refused(UCS_ERR_UNSUPPORTED, "UCP_FEATURE_EXPORTED_MEMH is not offered"));
        }
        let user_area = UserArea {
            len: given!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            init: given!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            cleanup: given!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        };
        let name = given!(params.name if UCP_PARAM_FIELD_NAME)
            .and_then(|name| text_at(name))
            .unwrap_or("lanewire".into());
        lanewire::raw::detect_device_memory();
        let config = config.cloned().unwrap_or_else(|| Config::read(None));
        let inner = config.builder().build().map_err(|error| {
            lanewire_ffi::print(&format_args!("{error}{}", config.origins()));
            status_of(&error)
        })?;
        out.write(Box::into_raw(Box::new(Context {
            inner,
            user_area,
            has_streams: features & UCP_FEATURE_STREAM != 0,
            name,
        })));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: Option<Box<Context>>) {
    quietly(|| drop(context));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_query(context: &Context, attributes: *mut ucp_context_attr_t) -> i8 {
    let has_driver = u64::from(lanewire::raw::detect_device_memory());
    let on_devices = has_driver << UCS_MEMORY_TYPE_CUDA | has_driver << UCS_MEMORY_TYPE_CUDA_MANAGED;
    // SAFETY: the crate's contract.
    unsafe {
        answer!(attributes {
            request_size if UCP_ATTR_FIELD_REQUEST_SIZE: HEADER_LEN,
            thread_mode if UCP_ATTR_FIELD_THREAD_MODE: UCS_THREAD_MODE_MULTI,
            memory_types if UCP_ATTR_FIELD_MEMORY_TYPES: 1 << UCS_MEMORY_TYPE_HOST | on_devices,
            name if UCP_ATTR_FIELD_NAME: name_field(&context.name),
            device_counter_size if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE: 0,
        });
    }
    UCS_OK
}

/// Open MPI and UCXX parse the lines of the resources.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_print_info(context: &Context, stream: *mut libc::FILE) {
    quietly(|| {
        let line = |(index, resource): (usize, &lanewire::Resource)| {
            format!("#      resource {index:<2} :  md 0  dev {index:<2} flags -- {}\n", resource.name)
        };
        let lines: String = context.inner.resources().iter().enumerate().map(line).collect();
        // SAFETY: the crate's contract.
        unsafe {
            write_to(
                stream,
                &format!("#\n# UCP context on Lanewire {}\n#\n{lines}#\n", env!("CARGO_PKG_VERSION")),
            )
        }
    });
}
