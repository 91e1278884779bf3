mod check;
mod counters;
mod diff;
mod grouping;
mod map;
mod reach;
