//! Compares the declarations of NVIDIA's driver with its header: the library's, and the stand-in's.

#[path = "../../src/os/cuda/abi.rs"]
#[allow(dead_code, unused_imports, reason = "only the declarations matter here")]
mod abi;

use std::{env, mem::offset_of};

use abi::*;

/// In place of the library's, which loads the functions, this lists their signatures.
macro_rules! functions {
    ($table:ident { $($name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        pub const FUNCTIONS: &[(&str, &str, &[&str])] = &[$((stringify!($name), stringify!($result), &[$(stringify!($argument)),*])),*];
    };
}
use functions;
struct Library;

fn c_type(rust: &str) -> String {
    match (rust.strip_prefix("*mut "), rust.strip_prefix("*const ")) {
        (Some(target), _) => format!("{} *", c_type(target)),
        (_, Some(target)) => format!("{} const *", c_type(target)),
        _ => match rust {
            "usize" => "size_t".into(),
            "c_ulonglong" => "unsigned long long".into(),
            _ => rust.replace("c_u", "unsigned ").replace("c_", ""),
        },
    }
}

#[test]
fn the_declarations_agree_with_the_header() {
    let include = env::var("CUDA_INCLUDE").expect("CUDA_INCLUDE names no folder with cuda.h");
    let exact = "==";
    let layouts = facts! { "";
        exact CUipcMemHandle { reserved }
        exact CUmemAccessDesc { flags }
        exact CUDA_MEMCPY2D { WidthInBytes, Height }
    };
    macro_rules! of_sides {
        ($($field:ident),*) => {
            [$(
                format!("offsetof(CUDA_MEMCPY2D, src{}) == {}", stringify!($field), offset_of!(CUDA_MEMCPY2D, src.$field)),
                format!("offsetof(CUDA_MEMCPY2D, dst{}) == {}", stringify!($field), offset_of!(CUDA_MEMCPY2D, dst.$field)),
            )*]
        };
    }
    macro_rules! sizes {
        ($($name:ident),*) => { [$(format!("sizeof({}) == {}", stringify!($name), size_of::<$name>())),*] };
    }
    let location = [("type", offset_of!(CUmemAccessDesc, kind)), ("id", offset_of!(CUmemAccessDesc, id))];
    let signatures = FUNCTIONS.iter().map(|(name, result, arguments)| {
        let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
        format!("__builtin_types_compatible_p(__typeof__({name}), {result}({}))", arguments.join(", "))
    });
    // A name that the header redirects to a newer version would have that one's signature here, and the old one's in the driver.
    let current: String = FUNCTIONS
        .iter()
        .map(|(name, ..)| {
            format!(
                "_Static_assert(sizeof TEXT({name}) == sizeof \"{name}\", \"{name} has a newer version\");\n"
            )
        })
        .collect();
    let facts = (layouts.into_iter().chain(signatures))
        .chain(of_sides!(XInBytes, Y, MemoryType, Host, Device, Array, Pitch))
        .chain(location.map(|(field, at)| format!("offsetof(CUmemAccessDesc, location.{field}) == {at}")))
        .chain(sizes!(CUresult, CUdevice, CUdeviceptr, CUcontext, CUstream, CUevent, CUpointer_attribute))
        .chain(sizes!(CUmemAllocationHandleType, CUmemGenericAllocationHandle));
    let stand_in = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/device/stand_in.c");
    let source = format!(
        "#include \"{stand_in}\"\n#define QUOTE(name) #name\n#define TEXT(name) QUOTE(name)\n{current}"
    );
    crate::header::check(&["-I", &include, "-DWITH_HEADER", "-w"], &source, facts, CONSTANTS);
}
