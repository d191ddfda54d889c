//! What a new VM starts from.

use std::sync::Weak;

use super::templates::OfferedTemplate;

pub enum VmSource {
    /// One revision of a template. Weak, so that a template that was rebuilt or removed is closed.
    Template(Weak<OfferedTemplate>),
    /// A snapshot's id.
    Snapshot(String),
}

impl PartialEq for VmSource {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Template(one), Self::Template(other)) => one.ptr_eq(other),
            (Self::Snapshot(one), Self::Snapshot(other)) => one == other,
            _ => false,
        }
    }
}
