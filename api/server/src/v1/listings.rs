//! The rest of each folder that is being paged through, so that the guest lists it only once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use spacelet_vmm::{FileInfo, FileKind};
use tokio::task::AbortHandle;

use crate::lock;

/// Past any of these, the next page lists the folder again.
const LIFETIME: Duration = Duration::from_secs(60);
const MAX_LISTINGS: usize = 1024;
const MAX_BYTES: usize = 256 << 20;

/// The one request that a listing will answer.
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
    /// The memory that it took when it was whole.
    bytes: usize,
}

#[derive(Default)]
pub struct Listings(Arc<Mutex<VecDeque<Waiting>>>);

struct Waiting {
    page: NextPage,
    listing: Listing,
    expiry: AbortHandle,
}

impl Listing {
    pub fn new(entries: Vec<FileInfo>) -> Self {
        let size = |info: &FileInfo| {
            let target = match &info.kind {
                FileKind::Link(target) => target.as_os_str().len(),
                _ => 0,
            };
            let text = info.path.as_os_str().len() + info.owner.len() + info.group.len();
            size_of::<FileInfo>() + text + target
        };
        Self {
            bytes: entries.iter().map(size).sum(),
            entries: entries.into(),
        }
    }
}

impl Listings {
    pub fn take(&self, page: &NextPage) -> Option<Listing> {
        let mut all = lock(&self.0);
        let index = all.iter().position(|waiting| waiting.page == *page)?;
        let waiting = all.remove(index)?;
        waiting.expiry.abort();
        Some(waiting.listing)
    }

    /// The oldest listings give way to it.
    pub fn keep(&self, page: NextPage, listing: Listing) {
        self.take(&page);
        let expiry = tokio::spawn(expire(Arc::downgrade(&self.0), page.clone())).abort_handle();
        let mut all = lock(&self.0);
        all.push_back(Waiting {
            page,
            listing,
            expiry,
        });
        let mut bytes: usize = all.iter().map(|waiting| waiting.listing.bytes).sum();
        while (bytes > MAX_BYTES || all.len() > MAX_LISTINGS)
            && let Some(oldest) = all.pop_front()
        {
            bytes -= oldest.listing.bytes;
            oldest.expiry.abort();
        }
    }
}

async fn expire(all: Weak<Mutex<VecDeque<Waiting>>>, page: NextPage) {
    tokio::time::sleep(LIFETIME).await;
    if let Some(all) = all.upgrade() {
        Listings(all).take(&page);
    }
}
