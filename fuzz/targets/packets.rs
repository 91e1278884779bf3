#![no_main]

lanewire_fuzz::target!(library::packets::check, library::packets::seeds);
