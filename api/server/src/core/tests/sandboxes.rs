use std::time::Duration;

use jiff::Timestamp;

use super::{DataFolder, add_key, code, first_key, wait_until};
use crate::Code;
use crate::core::records::SaveStatus;
use crate::core::{
    OnTimeout, RestoreScope, ResumeOptions, SandboxRecord, SandboxSpec, SandboxState, SnapshotSpec,
    TokenScope,
};

const HOUR: Duration = Duration::from_secs(3600);

/// Has a record be in `state` since `hours` ago, with a retention in hours.
fn aged(state: SandboxState, hours: u32, retention: Option<u64>) -> impl Fn(&mut SandboxRecord) {
    move |record| {
        record.state = state;
        record.state_since = Timestamp::now() - HOUR * hours;
        record.lifetime.retention_ms = retention.map(|hours| hours * 3_600_000);
    }
}

/// Creation checks the quota before it looks for the template, and so never starts a VM for this.
fn spec_without_template() -> SandboxSpec {
    SandboxSpec {
        template: Some("no-such-template".into()),
        ..SandboxSpec::default()
    }
}

#[tokio::test]
async fn changes_to_a_paused_sandbox_survive_a_reopen() {
    let folder = DataFolder::new();
    folder.store_sandbox("kept", "first", |_| {});
    folder.store_sandbox("removed", "first", |_| {});
    folder.store_snapshot("snapshot", "first");
    let server = folder.open("");
    let key = first_key(&server);
    let sandboxes = server.sandboxes.clone();
    let entry = sandboxes.find(&key, "kept").unwrap();
    sandboxes.set_timeout(&entry, HOUR).await.unwrap();
    sandboxes
        .set_retention(&entry, Some(2 * HOUR))
        .await
        .unwrap();
    assert_eq!(
        code(sandboxes.set_timeout(&entry, 25 * HOUR).await),
        Some(Code::Invalid)
    );
    assert!(
        !sandboxes
            .pause(&entry, RestoreScope::Everything)
            .await
            .unwrap()
    );
    sandboxes
        .remove(&sandboxes.find(&key, "removed").unwrap())
        .await
        .unwrap();
    drop(server);

    let server = folder.open("");
    let record = server.sandboxes.find(&key, "kept").unwrap().record();
    assert_eq!(record, entry.record());
    assert_eq!(record.lifetime.timeout_ms, 3_600_000);
    assert_eq!(record.expires_at(), Some(record.state_since + 2 * HOUR));
    assert_eq!(
        code(server.sandboxes.find(&key, "removed")),
        Some(Code::NotFound)
    );
    assert_eq!(
        server.snapshots.find(&key, "prepared").unwrap().id,
        "snapshot"
    );
}

#[tokio::test]
async fn a_sandbox_that_ran_when_the_server_was_killed_is_lost() {
    let folder = DataFolder::new();
    folder.store_sandbox("ran", "first", aged(SandboxState::Running, 0, None));
    let server = folder.open("");
    let entry = server.sandboxes.find(&first_key(&server), "ran").unwrap();
    let problem = server.sandboxes.lease(&entry).await.err().unwrap();
    assert_eq!(
        problem.detail,
        "the sandbox ran is lost: the server was killed while it ran"
    );
    let resumed = server
        .sandboxes
        .resume(&entry, ResumeOptions::default())
        .await;
    assert_eq!(code(resumed), Some(Code::Lost));
    let stored = folder.records("sandboxes").load::<SandboxRecord>().unwrap();
    assert_eq!(stored[0].state, SandboxState::Lost);
}

#[tokio::test]
async fn a_key_finds_only_its_own_and_a_token_opens_only_its_scope() {
    let folder = DataFolder::new();
    folder.store_sandbox("owned", "first", |_| {});
    folder.store_sandbox("orphan", "missing-key", |_| {});
    folder.store_snapshot("snapshot", "first");
    let server = folder.open("");
    let (other, _) = add_key(&server).await;
    assert_eq!(
        code(server.sandboxes.find(&other, "owned")),
        Some(Code::NotFound)
    );
    assert_eq!(
        code(server.snapshots.find(&other, "snapshot")),
        Some(Code::NotFound)
    );
    assert_eq!(server.sandboxes.all().len(), 1);
    assert_eq!(folder.stored_sandbox_ids(), ["orphan", "owned"]);

    let token = server.sandboxes.all()[0].record().tokens.contexts;
    let find = |scope| code(server.sandboxes.find_by_token("owned", Some(&token), scope));
    assert_eq!(find(TokenScope::Ports), None);
    assert_eq!(find(TokenScope::Everything), Some(Code::Unauthorized));
}

#[tokio::test]
async fn paused_and_lost_sandboxes_are_removed_when_they_expire() {
    use SandboxState::{Lost, Paused};
    let folder = DataFolder::new();
    folder.store_sandbox("expired-paused", "first", aged(Paused, 2, Some(1)));
    folder.store_sandbox("expired-lost", "first", aged(Lost, 2, Some(1)));
    folder.store_sandbox("expired-lost-after-a-day", "first", aged(Lost, 25, None));
    folder.store_sandbox("lost", "first", aged(Lost, 23, None));
    folder.store_sandbox("paused", "first", aged(Paused, 2, Some(3)));
    folder.store_sandbox("paused-forever", "first", aged(Paused, 1000, None));
    folder.store_sandbox("paused-for-shutdown", "first", |record| {
        aged(Paused, 2, Some(1))(record);
        record.resumes_at_start = true;
    });
    let server = folder.open("");
    wait_until(|| server.sandboxes.all().len() <= 4).await;
    assert_eq!(
        folder.stored_sandbox_ids(),
        ["lost", "paused", "paused-for-shutdown", "paused-forever"]
    );
}

#[test]
fn a_lost_sandbox_with_data_that_its_owner_wanted_does_not_expire_after_a_day() {
    for (has_save, has_final_disk, on_timeout, expires) in [
        (true, false, OnTimeout::Remove, false),
        (false, true, OnTimeout::Pause, false),
        (false, true, OnTimeout::Remove, true),
        (false, false, OnTimeout::Pause, true),
    ] {
        let mut record: SandboxRecord =
            serde_json::from_str(include_str!("../golden/sandbox-v1.json")).unwrap();
        aged(SandboxState::Lost, 25, None)(&mut record);
        record.lifetime.idle_timeout_ms = None;
        record.lifetime.on_timeout = on_timeout;
        record.saves = SaveStatus {
            has_save,
            has_final_disk,
            saved_at: None,
        };
        assert_eq!(record.is_expired(), expires, "{:?}", record.saves);
    }
}

#[tokio::test]
async fn the_sandbox_quota_evicts_the_oldest_lost_sandbox_and_never_a_paused_one() {
    let folder = DataFolder::new();
    folder.store_sandbox("paused", "first", |_| {});
    folder.store_sandbox("lost-older", "first", aged(SandboxState::Lost, 0, None));
    folder.store_sandbox("lost-newer", "first", aged(SandboxState::Lost, 0, None));

    let server = folder.open("profiles.default.sandboxes = 1");
    let created = server
        .sandboxes
        .create(&first_key(&server), spec_without_template())
        .await;
    assert_eq!(code(created), Some(Code::Busy));
    assert_eq!(folder.stored_sandbox_ids().len(), 3);
    drop(server);

    let server = folder.open("profiles.default.sandboxes = 3");
    let created = server
        .sandboxes
        .create(&first_key(&server), spec_without_template())
        .await;
    assert_eq!(code(created), Some(Code::NotFound));
    assert_eq!(folder.stored_sandbox_ids(), ["lost-newer", "paused"]);
}

#[tokio::test]
async fn the_snapshot_quota_refuses_before_the_sandbox_is_resumed() {
    let folder = DataFolder::new();
    folder.store_sandbox("paused", "first", |_| {});
    folder.store_snapshot("snapshot", "first");
    let server = folder.open("profiles.default.snapshots = 1");
    let entry = server
        .sandboxes
        .find(&first_key(&server), "paused")
        .unwrap();
    let taken = server
        .sandboxes
        .take_snapshot(&entry, SnapshotSpec::default())
        .await;
    assert_eq!(code(taken), Some(Code::Busy));
}

#[tokio::test]
async fn only_one_server_uses_a_data_folder_at_a_time() {
    let folder = DataFolder::new();
    let _server = folder.open("");
    let problem = folder.settings("").err().unwrap();
    assert!(
        problem.detail.starts_with("another server is using"),
        "{problem}"
    );
}
