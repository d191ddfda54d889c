use std::fs;
use std::sync::Arc;

use super::{DataFolder, FIRST_SECRET, add_key, code, first_key, wait_until};
use crate::Code;
use crate::core::{Server, TokenScope};

/// A folder with a second key, which owns the sandbox `owned` and a snapshot.
/// Returns the key's id and secret.
async fn folder_with_owner() -> (DataFolder, String, String) {
    let folder = DataFolder::new();
    let (key, secret) = add_key(&folder.open("")).await;
    folder.store_sandbox("owned", key.id(), |_| {});
    folder.store_snapshot("snapshot", key.id());
    (folder, key.id().into(), secret)
}

#[tokio::test]
async fn a_key_survives_a_reopen_and_its_secret_is_not_stored() {
    let (folder, id, secret) = folder_with_owner().await;
    let server = folder.open("");
    assert_eq!(server.keys.authenticate(&secret).unwrap().id(), id);
    assert_eq!(
        code(server.keys.authenticate("wrong")),
        Some(Code::Unauthorized)
    );
    let stored = fs::read_to_string(folder.0.path().join(format!("keys/{id}.json"))).unwrap();
    assert!(!stored.contains(&secret));

    let first_page = server.keys.list("", 1);
    assert!(first_page[0].1.is_first());
    assert_eq!(server.keys.list(&first_page[0].0, 10)[0].1.id(), id);
}

#[tokio::test]
async fn a_key_needs_a_profile_that_the_config_has() {
    let folder = DataFolder::new();
    let server = folder.open("");
    let added = server
        .keys
        .add("tests".into(), "unknown".into(), false)
        .await;
    assert_eq!(code(added), Some(Code::NotFound));
    assert_eq!(server.keys.list("", 10).len(), 1);
}

#[tokio::test]
async fn the_first_key_is_made_once_and_changes_only_at_a_start() {
    let folder = DataFolder::new();
    let settings = folder.settings("").unwrap();
    let generated = settings.ensure_first_key(None).unwrap().unwrap();
    assert_eq!(settings.ensure_first_key(None).unwrap(), None);
    assert_eq!(
        code(settings.ensure_first_key(Some("short".into()))),
        Some(Code::Invalid)
    );
    drop(settings);

    let server = folder.open("");
    assert_eq!(
        code(server.keys.authenticate(&generated)),
        Some(Code::Unauthorized)
    );
    let first = first_key(&server);
    assert_eq!(code(server.revoke_key(&first).await), Some(Code::Conflict));
    assert_eq!(code(server.rotate_key(&first).await), Some(Code::Conflict));
    assert_eq!(code(server.purge_key(&first).await), Some(Code::Conflict));
    assert!(server.keys.authenticate(FIRST_SECRET).is_ok());

    let (_, other_secret) = add_key(&server).await;
    drop(server);
    let promoted = folder
        .settings("")
        .unwrap()
        .ensure_first_key(Some(other_secret));
    assert_eq!(code(promoted), Some(Code::Invalid));
}

#[tokio::test]
async fn revoking_ends_access_for_good_and_deletes_nothing() {
    let (folder, id, secret) = folder_with_owner().await;
    let mut server = folder.open("");
    let key = server.keys.get(&id).unwrap();
    let token = server
        .sandboxes
        .find(&key, "owned")
        .unwrap()
        .record()
        .tokens
        .ports;
    server.revoke_key(&key).await.unwrap();
    for _ in ["before a reopen", "after it"] {
        assert_eq!(
            code(server.keys.authenticate(&secret)),
            Some(Code::Unauthorized)
        );
        let by_token = server
            .sandboxes
            .find_by_token("owned", Some(&token), TokenScope::Ports);
        assert_eq!(code(by_token), Some(Code::Unauthorized));
        assert_eq!(server.sandboxes.list(&key).len(), 1);
        assert_eq!(server.snapshots.list(&key).len(), 1);
        drop(server);
        server = folder.open("");
    }
}

#[tokio::test]
async fn rotating_replaces_the_secret_and_the_tokens_even_of_a_revoked_key() {
    for is_revoked in [false, true] {
        let (folder, id, old_secret) = folder_with_owner().await;
        let server = folder.open("");
        let key = server.keys.get(&id).unwrap();
        let old_token = server
            .sandboxes
            .find(&key, "owned")
            .unwrap()
            .record()
            .tokens
            .ports;
        if is_revoked {
            server.revoke_key(&key).await.unwrap();
        }
        let new_secret = server.rotate_key(&key).await.unwrap();
        drop(server);

        let server = folder.open("");
        assert_eq!(
            code(server.keys.authenticate(&old_secret)),
            Some(Code::Unauthorized)
        );
        let key = server.keys.authenticate(&new_secret).unwrap();
        let entry = server.sandboxes.find(&key, "owned").unwrap();
        assert_eq!(entry.scope_of(&old_token), None);
        assert_eq!(
            entry.scope_of(&entry.record().tokens.ports),
            Some(TokenScope::Ports)
        );
    }
}

#[tokio::test]
async fn purging_deletes_a_key_with_all_that_it_owns_and_nothing_else() {
    let (folder, id, _) = folder_with_owner().await;
    folder.store_sandbox("unrelated", "first", |_| {});
    let server = folder.open("");
    let key = server.keys.get(&id).unwrap();
    server.purge_key(&key).await.unwrap();
    assert_eq!(code(server.rotate_key(&key).await), Some(Code::NotFound));
    drop(server);

    let server = folder.open("");
    assert_eq!(code(server.keys.get(&id)), Some(Code::NotFound));
    assert!(server.snapshots.list(&key).is_empty());
    assert_eq!(folder.stored_sandbox_ids(), ["unrelated"]);
}

#[tokio::test]
async fn each_key_has_its_own_rate_limit() {
    let folder = DataFolder::new();
    let server = folder.open("profiles.default.requests_per_second = 1");
    let (_, other_secret) = add_key(&server).await;
    assert!(server.keys.authenticate(FIRST_SECRET).is_ok());
    assert!((0..100).any(|_| code(server.keys.authenticate(FIRST_SECRET)) == Some(Code::Busy)));
    assert!(server.keys.authenticate(&other_secret).is_ok());
}

#[tokio::test]
async fn usage_and_being_an_admin_survive_a_reopen_but_not_a_purge() {
    let folder = DataFolder::new();
    let server = folder.open("");
    let (key, _) = add_key(&server).await;
    server.set_admin(&key, true).await.unwrap();
    key.usage.count_run();
    server.keys.store_usage().await;
    drop(server);

    let server = folder.open("");
    let key = server.keys.get(key.id()).unwrap();
    assert!(key.is_admin());
    assert_eq!(key.usage.totals().runs, 1);
    key.usage.count_run();
    server.purge_key(&key).await.unwrap();
    server.keys.store_usage().await;
    assert_eq!(
        fs::read_dir(folder.0.path().join("usage")).unwrap().count(),
        0
    );
}

#[tokio::test]
async fn a_webhook_survives_a_reopen_but_not_a_revocation() {
    // Without a ceiling that allows it, nothing is looked up or dialled.
    let folder = DataFolder::new();
    let ceiling = folder.0.path().join("ceiling.toml");
    let config = format!("profiles.default.ceiling = {ceiling:?}");
    fs::write(&ceiling, "allow = ['hooks.test']").unwrap();
    let server = folder.open(&config);
    let (key, _) = add_key(&server).await;
    let add = |url: &str| server.webhooks.add(key.clone(), url.into());
    assert_eq!(code(add("https://other.test").await), Some(Code::Forbidden));
    let id = add("https://hooks.test").await.unwrap().record.id.clone();
    let other_key = first_key(&server);
    assert_eq!(
        code(server.webhooks.remove(&other_key, &id).await),
        Some(Code::NotFound)
    );
    drop(server);

    fs::write(&ceiling, "").unwrap();
    let server = folder.open(&config);
    let key = server.keys.get(key.id()).unwrap();
    let webhook = server.webhooks.list(&key).pop().unwrap();
    wait_until(|| webhook.last_error().is_some()).await;
    assert!(
        webhook
            .last_error()
            .unwrap()
            .starts_with("hooks.test:443: no rule"),
        "{:?}",
        webhook.last_error()
    );
    server.revoke_key(&key).await.unwrap();
    assert!(server.webhooks.list(&key).is_empty());
    assert_eq!(
        fs::read_dir(folder.0.path().join("webhooks"))
            .unwrap()
            .count(),
        0
    );
}

#[tokio::test]
async fn replacing_the_first_key_deletes_only_its_webhooks() {
    let folder = DataFolder::new();
    let ceiling = folder.0.path().join("ceiling.toml");
    let config = format!("profiles.default.ceiling = {ceiling:?}");
    fs::write(&ceiling, "allow = ['hooks.test']").unwrap();
    let server = folder.open(&config);
    let (other, _) = add_key(&server).await;
    for key in [first_key(&server), other.clone()] {
        let url = "https://hooks.test".into();
        server.webhooks.add(key, url).await.unwrap();
    }
    drop(server);

    // Now nothing is looked up or dialled.
    fs::write(&ceiling, "").unwrap();
    let counts = |server: Arc<Server>| {
        [&first_key(&server), &other].map(|key| server.webhooks.list(key).len())
    };
    assert_eq!(counts(folder.open(&config)), [1, 1]);
    let secret = Some("another-secret-for-the-first-key".into());
    crate::core::first_key::ensure_first_key(folder.0.path(), secret).unwrap();
    assert_eq!(counts(folder.open(&config)), [0, 1]);
}
