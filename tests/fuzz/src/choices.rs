//! An input, read as a series of choices.

/// Past its end every number is zero, so the first option should be the well-behaved one.
pub struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `max` bytes.
    pub fn bytes(&mut self, max: usize) -> &'a [u8] {
        self.0.split_off(..max.min(self.0.len())).unwrap()
    }

    pub fn byte(&mut self) -> u8 {
        self.number(1) as u8
    }

    /// A little-endian number of up to eight bytes.
    pub fn number(&mut self, width: usize) -> u64 {
        let bytes = self.bytes(width);
        let mut padded = [0; 8];
        padded[..bytes.len()].copy_from_slice(bytes);
        u64::from_le_bytes(padded)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.number(if limit <= 256 { 1 } else { 3 }) as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// True for one byte value in 32.
    pub fn rarely(&mut self) -> bool {
        self.byte() >= 248
    }

    /// Usually one of `usual`, and otherwise any number of `width` bytes.
    pub fn mostly(&mut self, usual: &[u64], width: usize) -> u64 {
        match self.byte() {
            248.. => self.number(width),
            index => usual[usize::from(index) % usual.len()],
        }
    }
}

/// Seeds for a harness whose every input is a valid series of choices.
pub fn random_seeds() -> Vec<Vec<u8>> {
    Vec::from_iter((0..32).map(|seed| crate::host::random_bytes(seed, 16 + 16 * seed as usize)))
}
