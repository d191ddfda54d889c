//! Where packages come from.

use std::fs;

use spacelet_image::Error;
use spacelet_image::recipe::{HostConfig, Manager, PackageSources, Recipe};

use crate::{assert_error, assignments};

fn find(recipe: &str, host: &HostConfig) -> Result<PackageSources, Error> {
    let recipe = Recipe::from_toml(recipe.as_bytes(), "recipe.toml")?;
    PackageSources::new(&recipe.indexes, host, &|name| match name {
        "inside.test" => ["10.1.2.3", "fd00::1", "169.254.0.9"]
            .map(|text| text.parse().unwrap())
            .into(),
        _ => Vec::new(),
    })
}

fn pip_variables(sources: &PackageSources) -> Vec<String> {
    let mut all = assignments(&sources.env);
    all.retain(|text| text.starts_with("PIP_"));
    all
}

fn logins(sources: &PackageSources) -> Vec<String> {
    sources
        .logins
        .iter()
        .map(|login| format!("{} {}", login.url, login.authorization))
        .collect()
}

#[test]
fn apt_may_reach_a_named_mirror_by_either_scheme() {
    let mut host = HostConfig::default();
    host.variables
        .insert("SPACELET_DEBIAN_MIRROR".into(), "http://m.test:83/".into());
    let found = find("index.apt = 'https://me:password@r.test'", &host).unwrap();
    assert_eq!(found.rules, ["r.test:80", "r.test:443", "m.test:83"]);
    assert_eq!(logins(&found), ["https://r.test Basic bWU6cGFzc3dvcmQ="]);
    assert!(found.env.is_empty() && found.fingerprint.is_empty());
}

#[test]
fn pip_takes_the_recipe_then_variables_then_its_config() {
    let mut host = HostConfig::default();
    let found = find("pip = 'a'", &host).unwrap();
    assert!(found.rules.is_empty() && found.env.is_empty());

    host.pip_config = "global.index-url='https://me:password@inside.test/simple'
install.extra-index-url='\\nhttp://b.test:81/x\\nfile:///wheels'\ndownload.index-url='https://no.test'".into();
    let found = find("pip = 'a'", &host).unwrap();
    assert_eq!(
        found.rules,
        [
            "10.1.2.3:443",
            "[fd00::1]:443",
            "inside.test:443",
            "b.test:81"
        ]
    );
    assert_eq!(
        pip_variables(&found),
        [
            "PIP_INDEX_URL=https://inside.test/simple",
            "PIP_EXTRA_INDEX_URL=http://b.test:81/x",
            "PIP_TRUSTED_HOST=b.test:81",
        ]
    );
    assert_eq!(
        found.fingerprint,
        "pip main https://inside.test/simple\npip extra http://b.test:81/x\n"
    );
    assert_eq!(
        logins(&found),
        ["https://inside.test/ Basic bWU6cGFzc3dvcmQ="]
    );
    assert!(!format!("{found:?} {:?}", found.env).contains("password"));

    host.variables
        .insert("PIP_INDEX_URL".into(), "https://variable.test".into());
    assert_eq!(
        find("pip = 'a'", &host).unwrap().rules,
        ["variable.test:443", "b.test:81"]
    );
    assert_eq!(
        find("pip = 'a'\nindex.pip = 'https://10.0.0.1'", &host)
            .unwrap()
            .rules,
        ["10.0.0.1:443"]
    );
}

#[test]
fn an_index_on_this_machine_gets_a_name() {
    let recipe = "pip = 'a'\nindex.pip = ['http://LocalHost:81/s', 'http://127.0.0.1:82', 'http://[::1]:83']";
    let found = find(recipe, &HostConfig::default()).unwrap();
    assert_eq!(
        found.rules,
        [
            "host-index.test:81",
            "host-index.test:82",
            "host-index-2.test:83"
        ]
    );
    assert_eq!(
        assignments(&found.resolve),
        ["host-index.test=127.0.0.1", "host-index-2.test=::1"]
    );
    assert_eq!(
        pip_variables(&found),
        [
            "PIP_INDEX_URL=http://host-index.test:81/s",
            "PIP_EXTRA_INDEX_URL=http://host-index.test:82 http://host-index-2.test:83",
            "PIP_TRUSTED_HOST=host-index.test:81 host-index.test:82 host-index-2.test:83",
        ]
    );
}

#[test]
fn the_proxy_gets_the_tokens_of_npms_registries_and_no_others() {
    let mut host = HostConfig {
        npm_config: r#"{"registry": "https://a.test/npm", "@team:registry": "http://localhost:81/", "ca": null}"#.into(),
        npmrc: "//a.test/npm/:_authToken=${TOKEN}\n//a.test/other/:_authToken=no\n//b.test/:_authToken=no
; //a.test/:_auth=no\n//localhost:81/:_auth = \"dGVzdA==\"".into(),
        ..HostConfig::default()
    };
    host.variables.insert("TOKEN".into(), "t0ken".into());
    let found = find("npm = 'a'", &host).unwrap();
    assert_eq!(
        found.npmrc,
        "@team:registry=\"http://host-index.test:81/\"\n"
    );
    assert_eq!(
        logins(&found),
        [
            "http://host-index.test:81/ Basic dGVzdA==",
            "https://a.test/npm Bearer t0ken"
        ]
    );
    assert!(found.env.is_empty(), "a mere default is not passed on");
    host.npmrc += "\nregistry = https://a.test/npm";
    assert_eq!(
        assignments(&find("npm = 'a'", &host).unwrap().env),
        ["npm_config_registry=https://a.test/npm"]
    );
    assert_eq!(found.rules, ["host-index.test:81"]);

    let named = find("npm = 'a'\nindex.npm = 'https://c.test'", &host).unwrap();
    assert_eq!(
        assignments(&named.env),
        ["npm_config_registry=https://c.test"]
    );
}

#[test]
fn certificates_come_without_the_keys_beside_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ca.pem");
    let certificate = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n";
    let mut host = HostConfig {
        pip_config: format!("global.cert='{}'", path.display()),
        ..HostConfig::default()
    };
    host.variables
        .insert("SSL_CERT_FILE".into(), path.display().to_string());
    assert_error(find("pip = 'a'", &host), "cannot read the certificates in");
    fs::write(
        &path,
        format!("-----BEGIN KEY-----\nREVG\n-----END KEY-----\n{certificate}"),
    )
    .unwrap();
    assert_eq!(
        find("pip = 'a'", &host).unwrap().roots_pem,
        certificate.as_bytes()
    );
}

#[test]
fn a_command_depends_on_every_index_and_a_package_step_on_its_own() {
    let text = "index = { apt = 'http://a.test', pip = 'http://p.test' }";
    let found = find(text, &HostConfig::default()).unwrap();
    let pip = "pip main http://p.test\n";
    let managers = [None, Some(Manager::Pip), Some(Manager::Apt)];
    assert_eq!(
        managers.map(|manager| found.fingerprint_for(manager)),
        [pip, pip, ""]
    );
}

#[test]
fn a_steps_title_holds_no_password() {
    let (steps, _) = crate::plan_toml("pip = 'git+https://me:s@cret@a.test/r@v1'").unwrap();
    assert_eq!(steps[0].title, "pip git+https://***@a.test/r@v1 (line 1)");
}
