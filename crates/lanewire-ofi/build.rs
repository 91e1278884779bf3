//! Keeps the provider mapped once it is loaded: libfabric unloads it at exit, when a program that has left a
//! domain open still has a service thread running in it.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
