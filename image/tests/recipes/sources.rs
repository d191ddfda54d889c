//! Where packages come from.

use std::fs;
use std::path::Path;

use spacelet_image::cache::Cache;
use spacelet_image::recipe::{HostConfig, Manager, PackageSources, Recipe, Settings};
use spacelet_image::tree::Tree;
use spacelet_image::{BASE, Error, ROOT_DISK};

use crate::{assert_error, assignments};

fn find(recipe: &str, host: &HostConfig) -> Result<PackageSources, Error> {
    let recipe = Recipe::from_toml(recipe.as_bytes(), "recipe.toml")?;
    let (steps, _) = recipe.plan(&Settings::default())?;
    PackageSources::from_config(&recipe.indexes, &steps, host, &|name| match name {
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

fn with_default_pip() -> HostConfig {
    HostConfig {
        pip_defaults: "https://default.test/simple files.test\n".into(),
        ..HostConfig::default()
    }
}

#[test]
fn apt_may_reach_the_enabled_sources() {
    let one_line = "deb [arch=amd64 signed-by=/k] http://a.test/debian stable main # note
# deb http://off.test/ stable main
deb file:/srv/repo ./
deb-src https://me:password@b.test:8443/debian stable main";
    let stanzas = "Types: deb\nURIs: http://off.test/\nEnabled: no\n
Types: deb\n# note\nuris: http://c.test/\n http://d.test:81/\nSigned-By:\n http://off.test/";
    let mut host = HostConfig {
        apt_sources: vec![
            one_line.into(),
            stanzas.into(),
            "http://e.test:82/\tpriority:1".into(),
        ],
        ..HostConfig::default()
    };
    host.variables
        .insert("SPACELET_DEBIAN_MIRROR".into(), "http://m.test:83/".into());
    let found = find("apt = 'a'", &host).unwrap();
    assert_eq!(
        found.rules.join(" "),
        "m.test:83 a.test:80 a.test:443 b.test:8443 c.test:80 c.test:443 d.test:81 e.test:82"
    );
    assert!(found.env.is_empty() && !found.fingerprint.contains("password"));
    assert_eq!(
        find("apt = 'a'\nindex.apt = 'http://r.test:1'", &host)
            .unwrap()
            .rules,
        ["r.test:1"]
    );
}

#[test]
fn pip_takes_the_recipe_then_variables_then_its_config_then_its_default() {
    let mut host = with_default_pip();
    assert_eq!(
        find("pip = 'a'", &host).unwrap().rules,
        ["default.test:443", "files.test:443"]
    );

    assert!(find("pip = 'a'", &host).unwrap().env.is_empty());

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
            "PIP_INDEX_URL=https://me:password@inside.test/simple",
            "PIP_EXTRA_INDEX_URL=http://b.test:81/x",
            "PIP_TRUSTED_HOST=b.test:81",
        ]
    );
    assert_eq!(
        found.fingerprint,
        "pip https://inside.test/simple\npip http://b.test:81/x\n"
    );
    assert!(!format!("{found:?}").contains("password"));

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
fn npm_gets_the_tokens_of_its_registries_and_no_others() {
    let mut host = HostConfig {
        npm_config: r#"{"registry": "https://a.test/npm", "@team:registry": "http://localhost:81/", "ca": null}"#.into(),
        npmrc: "//a.test/npm/:_authToken=${TOKEN}\n//a.test/other/:_authToken=no\n//b.test/:_authToken=no
; //a.test/:_auth=no\n//localhost:81/:_auth = \"dGVzdA==\"".into(),
        ..HostConfig::default()
    };
    host.variables.insert("TOKEN".into(), "t0ken".into());
    let found = find("npm = 'a'", &host).unwrap();
    assert_eq!(
        Vec::from_iter(found.npmrc.lines()),
        [
            r#"@team:registry="http://host-index.test:81/""#,
            r#"//host-index.test:81/:_auth="dGVzdA==""#,
            r#"//a.test/npm/:_authToken="t0ken""#,
        ]
    );
    assert!(found.env.is_empty(), "a mere default is not passed on");
    host.npmrc += "\nregistry = https://a.test/npm";
    assert_eq!(
        assignments(&find("npm = 'a'", &host).unwrap().env),
        ["npm_config_registry=https://a.test/npm"]
    );
    assert_eq!(found.rules, ["host-index.test:81", "a.test:443"]);

    let named = find("npm = 'a'\nindex.npm = 'https://c.test'", &host).unwrap();
    assert_eq!(
        assignments(&named.env),
        ["npm_config_registry=https://c.test"]
    );
}

#[test]
fn only_the_managers_in_use_count() {
    let rules = |recipe| find(recipe, &with_default_pip()).unwrap().rules.len();
    assert_eq!(rules("run = 'set -o pipefail; echo python3-pip'"), 0);
    assert_eq!(rules("run = 'cd /a&&/v/bin/pip3 install a'"), 2);
    assert_eq!(rules("run = 'apt-get update; npm ci'"), 0);
    assert_error(
        find("npm = 'a'", &with_default_pip()),
        "name one in the recipe, as npm = \"URL\" under [index]",
    );
}

#[test]
fn certificates_come_without_the_keys_beside_them() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("ca.pem");
    let certificate = "-----BEGIN CERTIFICATE-----\nQUJD\n-----END CERTIFICATE-----\n";
    let mut host = with_default_pip();
    host.pip_config = format!("global.cert='{}'", path.display());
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
    let fingerprints = |steps: &str| {
        let text = format!("{steps}\nindex = {{ apt = 'http://a.test', pip = 'http://p.test' }}");
        let recipe = Recipe::from_toml(text.as_bytes(), "recipe.toml").unwrap();
        let (steps, _) = recipe.plan(&Settings::default()).unwrap();
        let found = find(&text, &HostConfig::default()).unwrap();
        Vec::from_iter(steps.iter().map(|step| found.fingerprint_for(step)))
    };
    let pip = "pip http://p.test\n";
    assert_eq!(
        fingerprints("run = ['./install', 'pip install a']"),
        [pip, pip]
    );
    assert_eq!(fingerprints("run = './install'"), [pip]);
    assert_eq!(fingerprints("apt = 'a'\npip = 'a'"), ["", pip]);
}

#[test]
fn apt_may_reach_the_sources_of_a_built_in_template() {
    let folder = tempfile::tempdir().unwrap();
    let cache = Cache::new(folder.path());
    let sources = "deb http://main.test/debian stable main
deb http://security.test/debian-security stable-security main";
    let pack = |entry: &Path| {
        let mut tree = Tree::new(Default::default());
        tree.write(Path::new("/etc/apt/sources.list"), sources.into())?;
        tree.pack(&entry.join(ROOT_DISK), &|_| {})
    };
    cache.get_or_build(&BASE.key(), &|_| {}, pack).unwrap();
    let host = HostConfig::gather([Manager::Apt], &cache);
    let rules = find("apt = 'a'", &host).unwrap().rules;
    for rule in ["main.test:80", "security.test:80"] {
        assert!(rules.iter().any(|found| found == rule), "{rules:?}");
    }
}

#[test]
fn a_steps_title_holds_no_password() {
    let (steps, _) = crate::plan_toml("pip = 'git+https://me:s@cret@a.test/r@v1'").unwrap();
    assert_eq!(steps[0].title, "pip git+https://***@a.test/r@v1 (line 1)");
}
