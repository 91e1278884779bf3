#![no_main]

lanewire_fuzz::target!(library::frames::check, library::frames::seeds);
