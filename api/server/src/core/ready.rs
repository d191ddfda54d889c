//! Keeps sandboxes restored ahead of their requests, as many as recent demand calls for.
//!
//! A ready sandbox belongs to no key and holds no permit. It only takes room that the limits leave
//! free, and is discarded when an admitted VM needs that room.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use spacelet_vmm::Language;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::admission::{Admission, Room};
use super::demand::Demand;
use super::rewound::RewoundSandboxes;
use super::templates::OfferedTemplate;
use super::vm_source::VmSource;
use crate::sync::lock;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub struct ReadySandboxes {
    max_count: usize,
    admission: Arc<Admission>,
    /// The one with the latest start is last.
    pools: Mutex<Vec<PoolDemand>>,
}

struct PoolDemand {
    template: Weak<OfferedTemplate>,
    language: Option<Language>,
    demand: Demand,
}

impl ReadySandboxes {
    pub fn new(max_count: u32, admission: Arc<Admission>) -> Arc<Self> {
        Arc::new(Self {
            max_count: max_count as usize,
            admission,
            pools: Mutex::default(),
        })
    }

    /// Counts an admitted start, whose first program is in `language`.
    pub fn count_start(&self, source: &VmSource, language: Option<Language>) {
        let VmSource::Template(template) = source else {
            return;
        };
        let mut pools = lock(&self.pools);
        let known = pools
            .iter()
            .position(|pool| pool.template.ptr_eq(template) && pool.language == language);
        let mut demand = known.map_or_else(Demand::default, |index| pools.remove(index).demand);
        demand.count_start(Instant::now());
        pools.push(PoolDemand {
            template: template.clone(),
            language,
            demand,
        });
    }

    /// Keeps the pools' sizes in step with the demand and the room that `rewound` leaves free.
    pub async fn maintain(self: Arc<Self>, rewound: Arc<RewoundSandboxes>) {
        loop {
            _ = timeout(CHECK_INTERVAL, self.admission.room_taken.notified()).await;
            let mut room = self.admission.free_room();
            let evicted = rewound.evict(Instant::now(), &mut room);
            if !evicted.is_empty() {
                spawn_blocking(move || drop(evicted));
            }
            self.resize_pools(room);
        }
    }

    fn resize_pools(&self, room: Room) {
        let now = Instant::now();
        let mut wanted = Vec::new();
        lock(&self.pools).retain_mut(|pool| {
            let Some(template) = pool.template.upgrade() else {
                return false;
            };
            let count = pool.demand.peak(now);
            wanted.push((template, pool.language, count));
            count > 0
        });
        wanted.reverse();
        let requests = wanted
            .iter()
            .map(|(template, _, count)| (*count, template.size().memory));
        let sizes = share(&Vec::from_iter(requests), self.max_count, room);
        for ((template, language, _), size) in wanted.iter().zip(sizes) {
            if let Err(problem) = template.keep_ready(*language, size) {
                tracing::warn!(error = problem.detail, "cannot keep sandboxes ready");
            }
        }
    }
}

/// Gives each request one VM in turn, while `max_count` and `room` last. A request is a count of
/// VMs, and the memory of each.
fn share(requests: &[(usize, u64)], max_count: usize, mut room: Room) -> Vec<usize> {
    room.count = room.count.min(max_count);
    let mut sizes = vec![0; requests.len()];
    for _ in 0..room.count {
        for (size, &(count, memory)) in sizes.iter_mut().zip(requests) {
            if *size < count && room.take(memory) {
                *size += 1;
            }
        }
    }
    sizes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_share_the_limit_and_the_free_room() {
        let sizes = |max_count, count, memory| {
            share(&[(9, 4), (1, 1), (9, 1)], max_count, Room { count, memory })
        };
        assert_eq!(sizes(99, 99, 99), [9, 1, 9]);
        assert_eq!(sizes(6, 99, 99), [3, 1, 2]);
        assert_eq!(sizes(6, 2, 99), [1, 1, 0]);
        assert_eq!(sizes(6, 99, 3), [0, 1, 2]);
        assert_eq!(sizes(0, 99, 99), [0, 0, 0]);
    }
}
