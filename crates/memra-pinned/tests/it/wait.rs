mod allocations;
mod atomics;
mod gate;
mod hosts;
mod line;
mod plans;
mod tickets;
