#![no_main]

lanewire_fuzz::target!(library::addresses::check, library::addresses::seeds);
