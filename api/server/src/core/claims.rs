//! Counts the users of something, such as the sandboxes, snapshots and runs that mount a volume.

use tokio::sync::watch;

#[derive(Default)]
pub struct ClaimCounter(watch::Sender<()>);

/// Keeps it in use until it is dropped.
#[derive(Clone)]
pub struct Claim {
    _receiver: watch::Receiver<()>,
}

impl ClaimCounter {
    pub fn claim(&self) -> Claim {
        Claim {
            _receiver: self.0.subscribe(),
        }
    }

    pub fn is_claimed(&self) -> bool {
        !self.0.is_closed()
    }

    pub async fn until_unclaimed(&self) {
        self.0.closed().await;
    }
}
