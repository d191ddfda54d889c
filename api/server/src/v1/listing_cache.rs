//! Caches the rest of each folder that is being paged through, so that the guest lists it only once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::http::streaming::text_bytes;
use crate::sync::lock;
use spacelet_vmm::FileInfo;
use tokio::task::AbortHandle;

/// Beyond any of these limits a listing is dropped, and its next page lists the folder again.
const TIME_TO_LIVE: Duration = Duration::from_secs(60);
const MAX_LISTINGS: usize = 1024;
const MAX_BYTES: usize = 256 << 20;

/// The cache key: the request for a listing's next page.
#[derive(Clone, PartialEq)]
pub struct NextPage {
    pub sandbox: String,
    pub user: Option<String>,
    pub path: String,
    pub after: String,
}

/// A folder's entries, in the order of their names.
pub struct Listing {
    pub entries: VecDeque<FileInfo>,
    /// The memory that the entries took before any page was removed.
    bytes: usize,
}

#[derive(Clone, Default)]
pub struct ListingCache(Arc<Mutex<VecDeque<CachedListing>>>);

struct CachedListing {
    page: NextPage,
    listing: Listing,
    expiry: AbortHandle,
}

impl Listing {
    pub fn new(entries: Vec<FileInfo>) -> Self {
        let size = |info| size_of::<FileInfo>() + text_bytes(info);
        Self {
            bytes: entries.iter().map(size).sum(),
            entries: entries.into(),
        }
    }
}

impl ListingCache {
    pub fn take(&self, page: &NextPage) -> Option<Listing> {
        let mut all = lock(&self.0);
        let index = all.iter().position(|cached| cached.page == *page)?;
        let cached = all.remove(index)?;
        cached.expiry.abort();
        Some(cached.listing)
    }

    /// Evicts the oldest listings if the cache is full.
    pub fn insert(&self, page: NextPage, listing: Listing) {
        self.take(&page);
        let expiry = tokio::spawn(expire(Arc::downgrade(&self.0), page.clone())).abort_handle();
        let mut all = lock(&self.0);
        all.push_back(CachedListing {
            page,
            listing,
            expiry,
        });
        let mut bytes: usize = all.iter().map(|cached| cached.listing.bytes).sum();
        while (bytes > MAX_BYTES || all.len() > MAX_LISTINGS)
            && let Some(oldest) = all.pop_front()
        {
            bytes -= oldest.listing.bytes;
            oldest.expiry.abort();
        }
    }
}

async fn expire(all: Weak<Mutex<VecDeque<CachedListing>>>, page: NextPage) {
    tokio::time::sleep(TIME_TO_LIVE).await;
    if let Some(all) = all.upgrade() {
        ListingCache(all).take(&page);
    }
}
