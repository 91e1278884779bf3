//! Regions, puts, gets, atomics, counters, layouts and plans. The pair's sender is the initiator.

mod atomics;
mod counters;
mod fixture;
mod keys;
mod layouts;
mod order;
mod plans;
mod raw;
mod transfers;
