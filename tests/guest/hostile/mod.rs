//! A guest that does its worst ends at most its own sandbox.

mod bare;
mod limits;
mod neighbours;
mod rings;
