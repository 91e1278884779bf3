#![no_main]

lanewire_fuzz::target!(library::launchers::check, library::launchers::seeds);
