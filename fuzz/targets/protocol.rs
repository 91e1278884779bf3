#![no_main]

// Every sequence of bytes is a script, so it needs no seeds.
lanewire_fuzz::target!(library::check_protocol, Vec::new);
