use std::fs;

use spacelet_store::{MANIFEST, json};

use super::{DataFolder, first_key, wait_until};
use crate::core::{DEFAULT_TAG, FIRST_KEY_ID, TemplateRecord};

#[tokio::test]
async fn a_template_that_was_found_keeps_its_disks_until_it_is_dropped() {
    let folder = DataFolder::new();
    let mut record: TemplateRecord =
        json::decode(include_bytes!("../golden/template-v1.json")).unwrap();
    record.key = FIRST_KEY_ID.into();
    record.id = crate::core::template_id(&first_key(&folder.open("")), &record.name);
    let build_id = &record.tags[DEFAULT_TAG].id;
    let disks = folder.0.path().join("template-disks").join(build_id);
    fs::create_dir_all(&disks).unwrap();
    fs::write(disks.join(MANIFEST), "").unwrap();
    let id = record.id.clone();
    folder.records("owned-templates").put(&id, record).unwrap();

    let server = folder.open("");
    let key = first_key(&server);
    let found = server.templates.find(&key, "mine").unwrap();
    server.templates.owned.remove(&key, "mine").await.unwrap();
    assert!(server.templates.find(&key, "mine").is_none());
    found.builder().check().unwrap();
    drop(found);
    wait_until(|| !disks.exists()).await;
}
