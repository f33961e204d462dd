//! The engine with a tiny seeded model, through its library and its command line.

mod cli;
mod engine;
mod hub;
mod model;
mod text;
