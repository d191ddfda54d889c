//! Real clients in real guests, against servers that the tests start on loopback.
//!
//! A guest's `connect()` succeeds before the verdict, so the tests look at what the servers saw.

pub mod internet;
pub mod web;

mod bulk;
mod clients;
mod copies;
mod git;
mod inbound;
mod refusals;
#[cfg(feature = "slow")]
mod slow;
mod streams;
