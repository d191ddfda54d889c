//! The synthetic address that stands for each name that a program has looked up.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;

/// 198.18.0.0/15 is set aside for benchmarks, so no real server has such an address.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const ADDRESS_COUNT: u32 = (1 << 17) - 2;
/// Far fewer than there are addresses, so that a forgotten name's address is not reused soon.
const MAX_NAMES: usize = 16_384;

#[derive(Default)]
pub struct Names {
    numbers: HashMap<Arc<str>, u32>,
    /// Oldest first, with consecutive numbers from `oldest`.
    order: VecDeque<Arc<str>>,
    oldest: u32,
}

impl Names {
    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let number = self
            .numbers
            .get(name)
            .copied()
            .unwrap_or_else(|| self.add(name.into()));
        Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + number)
    }

    pub fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        let number = address
            .to_bits()
            .checked_sub(FIRST_ADDRESS.to_bits())
            .filter(|&number| number < ADDRESS_COUNT)?;
        let age = (number + ADDRESS_COUNT - self.oldest) % ADDRESS_COUNT;
        self.order.get(age as usize).map(|name| &**name)
    }

    fn add(&mut self, name: Arc<str>) -> u32 {
        if self.order.len() == MAX_NAMES
            && let Some(forgotten) = self.order.pop_front()
        {
            self.numbers.remove(&forgotten);
            self.oldest = (self.oldest + 1) % ADDRESS_COUNT;
        }
        let number = (self.oldest + self.order.len() as u32) % ADDRESS_COUNT;
        self.order.push_back(name.clone());
        self.numbers.insert(name, number);
        number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_address_until_they_are_forgotten() {
        let mut names = Names::default();
        let first = names.address_of("first.test");
        assert_eq!(
            (first, names.address_of("first.test")),
            (FIRST_ADDRESS, FIRST_ADDRESS)
        );
        assert_eq!(names.name_of(Ipv4Addr::new(192, 0, 2, 1)), None);
        for index in 1..=ADDRESS_COUNT + 10 {
            let name = format!("n{index}.test");
            let address = names.address_of(&name);
            assert_eq!(names.name_of(address), Some(&*name));
            assert!(matches!(address.octets(), [198, 18 | 19, ..]));
            if index as usize == MAX_NAMES {
                assert_eq!(names.name_of(first), None);
            }
        }
        assert_eq!(names.numbers.len(), MAX_NAMES);
    }
}
