//! Guest RAM, and the means to make a restored guest's first page faults cheap.

mod baseline;
mod file;
mod huge_page;
mod layers;
mod page_map;
mod prefault;
mod private_huge;
mod ram;
mod restored;
mod save;
mod shared_huge;
mod working_set;
mod zero_fill;

pub use self::baseline::MemoryBaseline;
pub use self::file::{memory_file, seal, sealable_file};
pub use self::huge_page::host_has_huge_pages;
pub(crate) use self::page_map::Access;
pub use self::page_map::PageMap;
pub(crate) use self::private_huge::reserve_huge_pages;
pub use self::ram::Ram;
pub use self::restored::RestoredMemory;
pub(crate) use self::save::save;
pub use self::shared_huge::share_huge_pages;
pub use self::working_set::WorkingSet;
pub(crate) use self::zero_fill::ZeroFillFile;
