//! An input, read as a series of choices.

/// Past its end every number is zero, so the first option should be the well-behaved one.
pub struct Choices<'a>(pub &'a [u8]);

impl<'a> Choices<'a> {
    pub fn is_spent(&self) -> bool {
        self.0.is_empty()
    }

    /// Up to `most` bytes.
    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        self.0.split_off(..most.min(self.0.len())).unwrap()
    }

    pub fn byte(&mut self) -> u8 {
        self.number(1) as u8
    }

    pub fn number(&mut self, width: usize) -> u64 {
        let bytes = self.bytes(width).iter().rev();
        bytes.fold(0, |value, &byte| value << 8 | u64::from(byte))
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

    /// Mostly one of `usual`, and else any number of `width` bytes.
    pub fn mostly(&mut self, usual: &[u64], width: usize) -> u64 {
        match self.byte() {
            248.. => self.number(width),
            index => usual[usize::from(index) % usual.len()],
        }
    }
}

/// Seeds for a harness whose every input is a valid series of choices.
pub fn random_seeds() -> Vec<Vec<u8>> {
    Vec::from_iter((0..32).map(|seed| crate::host::noise(seed, 16 + 16 * seed as usize)))
}
