#![no_main]

lanewire_fuzz::target!(library::keys::check, library::keys::seeds);
