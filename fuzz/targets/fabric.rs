#![no_main]

lanewire_fuzz::target!(fabric::check, fabric::seeds);
