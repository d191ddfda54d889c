//! A malicious guest ends at most its own sandbox.

mod bare;
mod limits;
mod neighbours;
mod rings;
