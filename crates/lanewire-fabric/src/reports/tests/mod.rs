mod check;
mod diff;
mod map;
mod reach;
