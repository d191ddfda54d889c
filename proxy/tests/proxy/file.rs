//! The policy file, and explained verdicts.

use spacelet_proxy::Policy;

use crate::support::{assert_contains, policy};

const SAMPLE: &str = "# Café\nallow = ['*.a.test', 'db.test:5432', '*:22']\ndeny = ['x.a.test']\n\
    [hosts]\n'db.test' = '10.0.0.5'\n[[inspect]]\nhost = 'api.a.test'\nmethods = ['GET']\n";

const VERDICTS: [(&str, &str); 8] = [
    (
        "w.a.test:443",
        r#"allow w.a.test:443: the rule "*.a.test" allows it"#,
    ),
    (
        "https://API.a.test/",
        r#"allow api.a.test:443: the rule "*.a.test" allows it, inspected"#,
    ),
    (
        "db.test:5432",
        r#"allow db.test:5432: the rule "db.test:5432" allows it, mapped to 10.0.0.5"#,
    ),
    (
        "x.a.test:443",
        r#"deny x.a.test:443: the rule "x.a.test" denies it"#,
    ),
    (
        "x.a.test:22",
        r#"deny x.a.test:22: the rule "x.a.test" denies it"#,
    ),
    (
        "a.test",
        "deny a.test:443: no rule allows it; to allow it, add --allow a.test",
    ),
    (
        "w.a.test:81",
        "deny w.a.test:81: no rule allows it; to allow it, add --allow w.a.test:81",
    ),
    (
        "[::1]:22",
        "deny [::1]:22: it leads to a loopback address, which no rule names; to allow it, add --allow '[::1]:22'",
    ),
];

fn from_bytes(bytes: &[u8]) -> Result<Policy, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Policy::from_file(&file).map_err(|error| error.to_string())
}

#[test]
fn each_verdict_is_explained_and_its_flag_allows_the_destination() {
    for (destination, expected) in VERDICTS {
        let mut policy = policy(SAMPLE);
        let verdict = policy.check(destination).unwrap();
        assert_eq!(verdict.to_string(), expected);
        if let Some(flag) = verdict.flag {
            policy
                .allow(flag.trim_start_matches("--allow ").trim_matches('\''))
                .unwrap();
            assert!(policy.check(destination).unwrap().allowed);
        }
    }
    for destination in ["*.a.test:443", "a.test:1-2", "10.0.0.0/8:80", ""] {
        assert!(policy(SAMPLE).check(destination).is_err(), "{destination}");
    }
}

#[test]
fn encoding_case_and_spelling_do_not_change_a_files_meaning() {
    let marked = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    for bytes in [
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into_bytes(),
        SAMPLE.to_uppercase().into_bytes(),
        SAMPLE.replace(".test", ".test.").into_bytes(),
        SAMPLE
            .replace("'*.a.test'", "'https://*.a.test/'")
            .replace("['x.a.test']", "'https://x.a.test/'")
            .into_bytes(),
        SAMPLE
            .replace("'db.test'", "db.test")
            .replace("[[inspect]]", "[inspect]")
            .into_bytes(),
    ] {
        let policy = from_bytes(&bytes).unwrap();
        for (destination, expected) in VERDICTS {
            let verdict = policy.check(destination).unwrap();
            assert_eq!(verdict.allowed, expected.starts_with("allow"), "{verdict}");
            assert_eq!(
                verdict.reason.contains("inspected"),
                expected.contains("inspected")
            );
        }
    }
}

#[test]
fn a_single_value_counts_as_a_list_of_one() {
    let single = "allow = 'a.test'\ndeny = 'b.test'\nhosts.a.test = '10.0.0.1'\n\
        inspect = { host = 'a.test', methods = 'GET', paths = '/v1' }\n\
        [secret]\nhost = 'a.test'\nenv = 'PATH'";
    let lists = "allow = ['a.test']\ndeny = ['b.test']\nhosts.'a.test' = ['10.0.0.1']\n\
        inspect = [{ host = 'a.test', methods = ['GET'], paths = ['/v1'] }]\n\
        [[secret]]\nhost = 'a.test'\nenv = 'PATH'";
    assert_eq!(
        format!("{:?}", policy(single)),
        format!("{:?}", policy(lists))
    );
}

#[test]
fn all_spellings_of_a_mapped_name_add_addresses() {
    let toml = "allow = ['db.test']\n[hosts]\n'DB.test' = '10.0.0.1'\ndb.test = '10.0.0.2'\n'db.test' = '10.0.0.3'";
    assert_contains(
        &policy(toml).check("db.test").unwrap().reason,
        "mapped to 10.0.0.1, mapped to 10.0.0.2, mapped to 10.0.0.3",
    );
}

#[test]
fn mistakes_are_refused_with_their_line_and_cause() {
    for (toml, line, cause) in [
        (
            "\nalow = []",
            2,
            "\"alow\" is unknown here; the keys are allow, deny",
        ),
        ("allow = []\nAllow = []", 1, "given twice"),
        (
            "allow = [\n'a.test',\n'0x7f.1',\n]",
            3,
            "\"0x7f.1\" is no plain IPv4 address",
        ),
        ("allow = [“a.test”]", 1, "retype its curly quotes"),
        ("allow\u{a0}= []", 1, "special spaces"),
        ("allow = [80]", 1, "takes text in quotes"),
        ("\n\nallow = [a.test]", 3, "not valid TOML"),
        (
            "[hosts]\ndeny = ['10.0.0.1']",
            2,
            "belongs above the first [table]",
        ),
        (
            "[hosts]\n'a.test' = 'b.test'",
            2,
            "is no plain IPv4 or IPv6 address",
        ),
        ("[limits]\nconnections = 0", 2, "whole number from 1"),
        ("[limits]\nallow = []", 2, "is unknown here"),
        ("[limits]\nsecret = 'x'", 2, "\"secret\" is unknown here"),
        (
            "[limits]\nidle_seconds = '9'",
            2,
            "\"idle_seconds\" must be a whole number from 1",
        ),
        (
            "[limits]\nconnections = 4294967296",
            2,
            "\"connections\" must be a whole number from 1",
        ),
        ("\nLimits = []", 2, "\"Limits\" must be a table"),
        (
            "[[upstream]]\nurl = 'a.test:1'",
            1,
            "\"upstream\" must be a table",
        ),
        ("inspect = [\n['a.test']]", 2, "\"inspect\" must be a table"),
        (
            "hosts = [['a.test', ['10.0.0.1']]]",
            1,
            "\"hosts\" must be a table",
        ),
        (
            "[hosts]\ndb.a = '10.0.0.1'\ndb.test = []",
            3,
            "\"test\" is empty",
        ),
        (
            "[[inspect]]\nhost = 'a.test'\n[[inspect]]",
            3,
            "\"inspect\" needs a host",
        ),
        (
            "[[inspect]]\nhost = 'a.test'\nmethods = [\n'GET',\n'*']",
            5,
            "is no HTTP method",
        ),
        (
            "[[secret]]\nhost = ['a.test']",
            2,
            "\"host\" takes text in quotes",
        ),
        (
            "[upstream]\nresolves_names = true",
            1,
            "\"upstream\" needs a url",
        ),
        (
            "[upstream]\nurl = 'a.test:1'\nresolves_names = 'yes'",
            3,
            "\"resolves_names\" must be true or false",
        ),
        (
            "[upstream]\nuri = 'a.test:1'",
            2,
            "\"uri\" is unknown here; the keys are url, resolves_names",
        ),
        ("\n[[inspect]]\npaths = ['/']", 2, "needs a host"),
        ("[[inspect]]\nhost = 'a.test'\nmethods = []", 3, "is empty"),
        (
            "[[inspect]]\nhost = 'a.test'\npaths = ['/v1/*']",
            3,
            "is no path prefix",
        ),
        ("[[secret]]\nhost = 'a.test'", 1, "needs either env or file"),
        (
            "[[secret]]\nhost = '*.a.test'\nenv = 'PATH'",
            1,
            "one named host",
        ),
        (
            "[[secret]]\nhost = 'a.test'\nenv = 'PATH'\nheader = 'Host'",
            1,
            "can't carry a secret",
        ),
        (
            "[[secret]]\nhost = 'a.test'\nfile = 'no-such-file'",
            3,
            "can't read",
        ),
        ("roots = ['/dev/null']", 1, "PEM certificates"),
        (
            "[upstream]\nurl = 'http://a.test'",
            2,
            "write http://HOST:PORT",
        ),
    ] {
        let error = from_bytes(toml.as_bytes()).unwrap_err();
        assert!(
            error.starts_with(&format!("line {line}: ")) && !error.contains('\n'),
            "{error}"
        );
        assert_contains(&error, cause);
    }
    assert_contains(
        &from_bytes(b"\n# caf\xe9").unwrap_err(),
        "line 2 is not UTF-8",
    );
    assert_contains(
        &from_bytes(b"\xff\xfe#\0#").unwrap_err(),
        "UTF-16 is damaged",
    );
    assert_contains(
        &Policy::from_file("/dev/zero").unwrap_err().to_string(),
        "larger than 4 MiB",
    );
}
