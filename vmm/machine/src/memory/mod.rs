//! Guest RAM, and the means to make a restored guest's first page faults cheap.

mod dense;
mod file;
mod growth;
mod huge;
mod layers;
pub mod page_map;
mod prefault;
mod ram;
pub mod sparse;
mod working_set;

pub use self::dense::host_has_huge_pages;
pub(crate) use self::dense::reserve_dense;
pub use self::file::memory_file;
pub use self::growth::Growth;
pub use self::huge::share_huge_pages;
pub use self::ram::Ram;
pub use self::working_set::WorkingSet;
