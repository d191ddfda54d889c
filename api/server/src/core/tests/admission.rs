use futures_util::FutureExt;

use super::{DataFolder, add_key, code, first_key};
use crate::core::admission::{StartKind, VmPermit};
use crate::core::{Key, Server, VmSize};
use crate::{Code, Result};

/// It reserves 1 GiB of disk: its disk, and its memory for a pause.
const SIZE: VmSize = VmSize {
    cpus: 1,
    memory: 256 << 20,
    disk: 768 << 20,
};

async fn admit(server: &Server, key: &Key) -> Result<VmPermit> {
    server.admission.admit_one(key, SIZE, StartKind::New).await
}

#[tokio::test]
async fn a_request_queues_at_each_limit_and_a_full_queue_refuses() {
    for limit in [
        "running = 1, disk = '9G'",
        "memory = '300M', disk = '9G'",
        "disk = '1500M'",
    ] {
        let folder = DataFolder::new();
        let server = folder.open(&format!("limits = {{ queue = 1, {limit} }}"));
        let key = first_key(&server);
        let running = admit(&server, &key).await.unwrap();
        let mut queued = Box::pin(admit(&server, &key));
        assert!(queued.as_mut().now_or_never().is_none(), "{limit}");
        assert_eq!(server.admission.waiting(), 1);
        assert_eq!(code(admit(&server, &key).await), Some(Code::Busy));

        drop(running);
        drop(queued.await.unwrap());
        let admission = &server.admission;
        assert_eq!((admission.running(), admission.waiting()), (0, 0));
        assert_eq!(
            (
                admission.reserved_memory_bytes(),
                admission.disk.total().reserved
            ),
            (0, 0)
        );
    }
}

#[tokio::test]
async fn a_queued_request_times_out_or_is_refused_at_shutdown() {
    let folder = DataFolder::new();
    let server = folder.open("limits = { running = 1, disk = '9G', queue_wait = '20ms' }");
    let key = first_key(&server);
    let _running = admit(&server, &key).await.unwrap();
    let problem = admit(&server, &key).await.err().unwrap();
    assert_eq!(
        problem.detail,
        "the server is full, and no room came in time"
    );

    let mut queued = Box::pin(admit(&server, &key));
    assert!(queued.as_mut().now_or_never().is_none());
    assert_eq!(server.sandboxes.shut_down().await, 0);
    assert_eq!(code(queued.await), Some(Code::Unavailable));
}

#[tokio::test]
async fn a_request_that_can_never_fit_is_forbidden_at_once() {
    for limit in [
        "running = 2, disk = '9G'",
        "memory = '600M', disk = '9G'",
        "disk = '2G'",
    ] {
        let folder = DataFolder::new();
        let server = folder.open(&format!("limits = {{ {limit} }}"));
        let key = first_key(&server);
        let three = server.admission.admit(&key, 3, SIZE, StartKind::New);
        assert_eq!(
            code(three.now_or_never().unwrap()),
            Some(Code::Forbidden),
            "{limit}"
        );
        assert_eq!(server.admission.running(), 0);
    }
}

#[tokio::test]
async fn a_key_at_its_quota_does_not_hold_up_another_key() {
    for quota in ["running = 1", "disk = '1G'"] {
        let folder = DataFolder::new();
        let server = folder.open(&format!(
            "limits = {{ disk = '9G', queue = 0 }}\nprofiles.default.{quota}"
        ));
        let key = first_key(&server);
        let _running = admit(&server, &key).await.unwrap();
        assert_eq!(
            code(admit(&server, &key).await),
            Some(Code::Busy),
            "{quota}"
        );
        assert!(admit(&server, &add_key(&server).await.0).await.is_ok());
    }
}

#[tokio::test]
async fn saves_count_against_the_disk_except_for_their_own_resume_or_after_a_restart() {
    let folder = DataFolder::new();
    let server = folder.open("limits.disk = '9G'\nprofiles.default.disk = '1G'");
    let key = first_key(&server);
    let saved_bytes = 1 << 20;
    server
        .admission
        .disk
        .set_save(key.id(), "paused", [("memory".into(), saved_bytes)].into());
    let problem = admit(&server, &key).await.err().unwrap();
    assert_eq!(problem.code, Code::Busy);
    assert!(
        problem.detail.contains("`disk` in its profile"),
        "{problem}"
    );
    for kind in [StartKind::Resume { saved_bytes }, StartKind::AfterRestart] {
        assert!(server.admission.admit_one(&key, SIZE, kind).await.is_ok());
    }
}
