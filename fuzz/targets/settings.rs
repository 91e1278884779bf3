#![no_main]

lanewire_fuzz::target!(library::settings::check, library::settings::seeds);
