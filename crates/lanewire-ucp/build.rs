//! Gives the library UCX's name, so that a program which has it preloaded never loads the real one. It stays mapped once
//! it is loaded, as a program may leave a service thread running in it.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libucp.so.0,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
