//! The functions of `fi_msg` and `fi_tagged`. Each converts its arguments and calls the `send` or the
//! `receive` module.

use std::ffi::c_void;

use super::{
    Endpoint,
    receive::TagMatch,
    send::{Message, check_flags, data_if_flagged},
};
use crate::{
    abi::*,
    boundary::{list, require, table},
    info::MAX_PIECES,
    memory::region_of,
};

/// That of a region, which is optional. Only the calls that take one buffer use it.
pub type Descriptor = *mut c_void;
/// The program's context of an operation, which its completion returns.
pub type Context = *mut c_void;

pub const TAGGED_TABLE: &fi_ops_tagged = table!(fi_ops_tagged {
    recv: tagged_receive,
    recvv: tagged_receive_list,
    recvmsg: tagged_receive_message,
    send: tagged_send,
    sendv: tagged_send_list,
    sendmsg: tagged_send_message,
    inject: tagged_inject,
    senddata: tagged_send_data,
    injectdata: tagged_inject_data
});

pub const UNTAGGED_TABLE: &fi_ops_msg = table!(fi_ops_msg {
    recv: receive,
    recvv: receive_list,
    recvmsg: receive_message,
    send: send,
    sendv: send_list,
    sendmsg: send_message,
    inject: inject,
    senddata: send_data,
    injectdata: inject_data
});

unsafe extern "C" fn tagged_receive(
    endpoint: &Endpoint,
    buffer: *mut u8,
    len: usize,
    descriptor: Descriptor,
    from: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(
        #[inline(always)]
        |state| unsafe {
            state.receive_tagged(
                TagMatch { from, tag, ignore },
                (&[iovec::new(buffer, len)], region_of(descriptor)),
                state.receive_flags,
                context,
            )
        },
    )
}

unsafe extern "C" fn tagged_receive_list(
    endpoint: &Endpoint,
    iovs: *const iovec,
    _: Descriptor,
    count: usize,
    from: u64,
    tag: u64,
    ignore: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.receive_tagged(
            TagMatch { from, tag, ignore },
            (list(iovs, count, MAX_PIECES)?, 0),
            state.receive_flags,
            context,
        )
    })
}

unsafe extern "C" fn tagged_receive_message(endpoint: &Endpoint, call: &fi_msg_tagged, flags: u64) -> isize {
    let wanted = TagMatch { from: call.addr, tag: call.tag, ignore: call.ignore };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        check_flags(flags)?;
        require(
            flags & FI_MULTI_RECV == 0 && flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) != FI_DISCARD,
            FI_EBADFLAGS,
        )?;
        if flags & FI_PEEK != 0 {
            return state.peek(wanted, flags, call.context);
        }
        let iovs = list(call.msg_iov, call.iov_count, MAX_PIECES)?;
        if flags & FI_CLAIM != 0 {
            return state.receive_claimed(iovs, flags, call.context);
        }
        state.receive_tagged(wanted, (iovs, 0), flags, call.context)
    })
}

unsafe extern "C" fn tagged_send(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    descriptor: Descriptor,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    let message = Message { to, tag: Some(tag), data: None };
    // SAFETY: the crate's contract.
    endpoint.start(
        #[inline(always)]
        |state| unsafe {
            state.send(
                message,
                (&[iovec::new(buffer, len)], region_of(descriptor)),
                state.transmit_flags,
                context,
            )
        },
    )
}

unsafe extern "C" fn tagged_send_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    descriptor: Descriptor,
    data: u64,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    let message = Message { to, tag: Some(tag), data: Some(data) };
    // SAFETY: the crate's contract.
    endpoint.start(
        #[inline(always)]
        |state| unsafe {
            state.send(
                message,
                (&[iovec::new(buffer, len)], region_of(descriptor)),
                state.transmit_flags,
                context,
            )
        },
    )
}

unsafe extern "C" fn tagged_send_list(
    endpoint: &Endpoint,
    iovs: *const iovec,
    _: Descriptor,
    count: usize,
    to: u64,
    tag: u64,
    context: Context,
) -> isize {
    let message = Message { to, tag: Some(tag), data: None };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.send(message, (list(iovs, count, MAX_PIECES)?, 0), state.transmit_flags, context)
    })
}

unsafe extern "C" fn tagged_send_message(endpoint: &Endpoint, call: &fi_msg_tagged, flags: u64) -> isize {
    let message = Message { to: call.addr, tag: Some(call.tag), data: data_if_flagged(call.data, flags) };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        check_flags(flags)?;
        state.send(message, (list(call.msg_iov, call.iov_count, MAX_PIECES)?, 0), flags, call.context)
    })
}

unsafe extern "C" fn tagged_inject(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    to: u64,
    tag: u64,
) -> isize {
    let message = Message { to, tag: Some(tag), data: None };
    // SAFETY: the crate's contract.
    endpoint.start(
        #[inline(always)]
        |state| unsafe { state.inject(message, &iovec::new(buffer, len)) },
    )
}

unsafe extern "C" fn tagged_inject_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    data: u64,
    to: u64,
    tag: u64,
) -> isize {
    let message = Message { to, tag: Some(tag), data: Some(data) };
    // SAFETY: the crate's contract.
    endpoint.start(
        #[inline(always)]
        |state| unsafe { state.inject(message, &iovec::new(buffer, len)) },
    )
}

unsafe extern "C" fn receive(
    endpoint: &Endpoint,
    buffer: *mut u8,
    len: usize,
    descriptor: Descriptor,
    from: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.receive_untagged(
            from,
            (&[iovec::new(buffer, len)], region_of(descriptor)),
            state.receive_flags,
            context,
        )
    })
}

unsafe extern "C" fn receive_list(
    endpoint: &Endpoint,
    iovs: *const iovec,
    _: Descriptor,
    count: usize,
    from: u64,
    context: Context,
) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.receive_untagged(from, (list(iovs, count, MAX_PIECES)?, 0), state.receive_flags, context)
    })
}

unsafe extern "C" fn receive_message(endpoint: &Endpoint, call: &fi_msg, flags: u64) -> isize {
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        check_flags(flags)?;
        require(flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) == 0, FI_EBADFLAGS)?;
        state.receive_untagged(
            call.addr,
            (list(call.msg_iov, call.iov_count, MAX_PIECES)?, 0),
            flags,
            call.context,
        )
    })
}

unsafe extern "C" fn send(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    descriptor: Descriptor,
    to: u64,
    context: Context,
) -> isize {
    let message = Message { to, tag: None, data: None };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.send(
            message,
            (&[iovec::new(buffer, len)], region_of(descriptor)),
            state.transmit_flags,
            context,
        )
    })
}

unsafe extern "C" fn send_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    descriptor: Descriptor,
    data: u64,
    to: u64,
    context: Context,
) -> isize {
    let message = Message { to, tag: None, data: Some(data) };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.send(
            message,
            (&[iovec::new(buffer, len)], region_of(descriptor)),
            state.transmit_flags,
            context,
        )
    })
}

unsafe extern "C" fn send_list(
    endpoint: &Endpoint,
    iovs: *const iovec,
    _: Descriptor,
    count: usize,
    to: u64,
    context: Context,
) -> isize {
    let message = Message { to, tag: None, data: None };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        state.send(message, (list(iovs, count, MAX_PIECES)?, 0), state.transmit_flags, context)
    })
}

unsafe extern "C" fn send_message(endpoint: &Endpoint, call: &fi_msg, flags: u64) -> isize {
    let message = Message { to: call.addr, tag: None, data: data_if_flagged(call.data, flags) };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe {
        check_flags(flags)?;
        state.send(message, (list(call.msg_iov, call.iov_count, MAX_PIECES)?, 0), flags, call.context)
    })
}

unsafe extern "C" fn inject(endpoint: &Endpoint, buffer: *const u8, len: usize, to: u64) -> isize {
    let message = Message { to, tag: None, data: None };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe { state.inject(message, &iovec::new(buffer, len)) })
}

unsafe extern "C" fn inject_data(
    endpoint: &Endpoint,
    buffer: *const u8,
    len: usize,
    data: u64,
    to: u64,
) -> isize {
    let message = Message { to, tag: None, data: Some(data) };
    // SAFETY: the crate's contract.
    endpoint.start(|state| unsafe { state.inject(message, &iovec::new(buffer, len)) })
}
