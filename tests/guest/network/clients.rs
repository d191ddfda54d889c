//! Ordinary HTTP clients work as they are, with no proxy variable.

use spacelet_vmm::proxy::InspectOptions;

use super::internet::{Internet, SITE};
use super::web::Web;
use crate::support::*;

#[test]
fn curl_passes_through_and_sees_the_real_certificate() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let code = r#"
        for name in $(compgen -e); do [[ ${name,,} != *_proxy ]] || echo "$name is set"; done
        cat >site.pem
        curl -sS --cacert site.pem http://site.test/plain https://site.test/secure"#;
    let program = bash(code).input(web.certificate_pem.as_str());
    let sandbox = internet.sandbox(web.allowed());
    assert_eq!(stdout(&sandbox, program), "hello\nhello\n");
    assert_eq!(
        web.requests(),
        ["GET /plain HTTP/1.1", "GET /secure HTTP/2.0"]
    );
    assert_eq!(internet.log().queries, [SITE.name; 2]);
}

#[test]
fn curl_speaks_http2_under_inspection_and_is_held_to_its_paths() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let mut policy = web.allowed();
    let reading = InspectOptions::default().methods(["GET"]).paths(["/open"]);
    policy.inspect(SITE.name, reading).unwrap();
    policy.trust(&web.certificate_pem).unwrap();
    let code = r"curl -sS -w '%{http_version} %{http_code}\n' https://site.test/{open,shut}";
    assert_eq!(
        stdout(&internet.sandbox(policy), bash(code)),
        "hello\n2 200\nSpacelet denied site.test:443: \"GET /shut\" is outside the allowed \
         methods and paths\n2 403\n"
    );
    assert_eq!(web.requests(), ["GET /open HTTP/2.0"]);
}

// Only a warm interpreter was started with `SPACELET_CHANNEL`.

#[test]
fn urllib_in_the_warm_python_trusts_the_proxy() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let code = "
from urllib.request import urlopen
print(b'SPACELET_CHANNEL=' in open('/proc/self/environ', 'rb').read())
print(urlopen('https://site.test/python').read())";
    let sandbox = internet.sandbox(web.inspected());
    assert_eq!(stdout(&sandbox, python(code)), "True\nb'hello\\n'\n");
    assert_eq!(web.requests(), ["GET /python HTTP/1.1"]);
}

#[test]
fn fetch_in_the_warm_node_trusts_the_proxy() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let code = "
        console.log(require('fs').readFileSync('/proc/self/environ').includes('SPACELET_CHANNEL='));
        fetch('https://site.test/node').then((reply) => reply.text()).then(console.log);";
    let sandbox = internet.sandbox(web.inspected());
    assert_eq!(stdout(&sandbox, javascript(code)), "true\nhello\n\n");
    assert_eq!(web.requests(), ["GET /node HTTP/1.1"]);
}

#[test]
fn clients_with_their_own_bundle_find_the_authority_in_the_environment() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    // requests reads the first in place of certifi's bundle, and httpx the second.
    let code = "
import http.client, os, ssl
for bundle in {os.environ['REQUESTS_CA_BUNDLE'], os.environ['SSL_CERT_FILE']}:
    context = ssl.create_default_context(cafile=bundle)
    assert context.cert_store_stats()['x509_ca'] > 1, 'the public roots are gone'
    connection = http.client.HTTPSConnection('site.test', context=context)
    connection.request('GET', '/bundle')
    assert connection.getresponse().read() == b'hello\\n'";
    stdout(&internet.sandbox(web.inspected()), python(code));
    assert_eq!(web.requests()[0], "GET /bundle HTTP/1.1");
}
