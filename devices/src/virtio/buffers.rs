//! Scattered memory, handled as one run of bytes.

use std::ops::Range;

use vm_memory::VolatileSlice;

/// Slices of memory in order, so that no device depends on where a driver splits its descriptors.
///
/// virtio-queue's `Reader` and `Writer` do the same, but don't expose their slices, which
/// costs a copy on the way to or from a file or socket.
#[derive(Default)]
pub struct Buffers<'a> {
    pub(super) slices: Vec<VolatileSlice<'a>>,
    len: usize,
}

impl<'a> Buffers<'a> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, slice: VolatileSlice<'a>) {
        if !slice.is_empty() {
            self.len += slice.len();
            self.slices.push(slice);
        }
    }

    /// Appends the bytes of `other` that lie in `range`.
    pub fn push_part(&mut self, other: &Self, range: Range<usize>) {
        let mut start = 0;
        for slice in &other.slices {
            let from = range.start.saturating_sub(start);
            let to = range.end.saturating_sub(start).min(slice.len());
            if let Ok(part) = slice.subslice(from, to.saturating_sub(from)) {
                self.push(part);
            }
            start += slice.len();
        }
    }

    /// The bytes that lie in `range`.
    pub fn part(&self, range: Range<usize>) -> Self {
        let mut part = Self::default();
        part.push_part(self, range);
        part
    }

    /// The bytes from `start` on.
    pub fn after(&self, start: usize) -> Self {
        self.part(start..self.len)
    }

    /// A copy of the first `N` bytes, which the guest can't change while they are checked.
    pub fn header<const N: usize>(&self) -> Option<[u8; N]> {
        let mut header = [0; N];
        if self.copy_to(&mut header) == N {
            Some(header)
        } else {
            None
        }
    }

    /// Copies as many of the first bytes as fit, and returns how many.
    pub fn copy_to(&self, bytes: &mut [u8]) -> usize {
        let mut copied = 0;
        for slice in &self.slices {
            copied += slice.copy_to(&mut bytes[copied..]);
        }
        copied
    }

    /// Overwrites the first bytes with as many of `bytes` as fit.
    pub fn copy_from(&self, mut bytes: &[u8]) {
        for slice in &self.slices {
            let (head, rest) = bytes.split_at(slice.len().min(bytes.len()));
            slice.copy_from(head);
            bytes = rest;
        }
    }
}

impl<'a> From<&'a mut [u8]> for Buffers<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        let mut buffers = Self::default();
        buffers.push(bytes.into());
        buffers
    }
}
