//! Sandboxes that are restored ahead of their request.

use std::collections::HashSet;
use std::time::Duration;

use spacelet_vmm::{Error, Language, Template};

use crate::support::{javascript, python, stdout};

#[test]
fn each_pooled_sandbox_is_fresh_and_used_once() {
    let builder = Template::builder("base").pool(Language::Python, 2);
    let template = builder.open().unwrap();
    let program = "import os, time
print(os.path.exists('mark'), time.time() > 1.7e9, os.urandom(16).hex())
os.mknod('mark')";
    let mut randoms = HashSet::new();
    for _ in 0..3 {
        template.wait_for_pools();
        let sandbox = template.start().unwrap();
        assert_eq!(sandbox.timings().unwrap().restore, Duration::ZERO);
        let printed = stdout(&sandbox, python(program));
        assert!(randoms.insert(printed.strip_prefix("False True ").unwrap().to_owned()));
    }

    let other = template.sandbox().language(Language::JavaScript);
    let other = other.start().unwrap();
    assert_ne!(other.timings().unwrap().restore, Duration::ZERO);
    // The language is only a hint.
    assert_eq!(stdout(&other, python("print(1)")), "1\n");
    let pooled = template.start().unwrap();
    assert_eq!(stdout(&pooled, javascript("console.log(2)")), "2\n");

    template.resize_pool(Some(Language::Python), 0).unwrap();
    template.resize_pool(None, 1).unwrap();
    template.wait_for_pools();
    assert_eq!(template.pooled_count(), 1);
    let unnamed = template.start().unwrap();
    assert_eq!(unnamed.timings().unwrap().restore, Duration::ZERO);
    let error = unnamed.to_template().unwrap().resize_pool(None, 1);
    assert!(matches!(error, Err(Error::Invalid { .. })), "{error:?}");
}

#[test]
fn a_pool_past_the_limit_is_refused() {
    let builder = Template::builder("base").pool(Language::Python, 1025);
    let error = builder.open().unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }), "{error}");
    assert!(error.to_string().contains("at most 1024"), "{error}");
}
