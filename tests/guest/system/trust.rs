//! Programs with their own ideas of root certificates trust the proxy, and keep the public roots.

use super::engines;
use crate::network::internet::{Internet, SITE};
use crate::network::web::Web;
use crate::support::*;

/// Node's own releases use the roots that are compiled in. With this flag, so does Debian's.
#[test]
fn a_node_with_its_own_roots_trusts_the_proxy_even_under_sudo() {
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let script = r#"
        code="require('https').get('https://site.test', (reply) => reply.pipe(process.stdout))
            .on('error', (error) => console.log('refused'))"
        sudo node --use-bundled-ca -e "$code"
        env -u NODE_EXTRA_CA_CERTS node --use-bundled-ca -e "$code""#;
    let sandbox = internet.sandbox(web.inspected());
    assert_eq!(stdout(&sandbox, bash(script)), "hello\nrefused\n");
}

#[test]
fn curl_go_and_java_in_an_image_with_no_bundle_trust_the_proxy_and_the_public_roots() {
    const PUBLIC_ROOT: &str = "ISRG Root X1";
    let internet = Internet::new();
    let web = Web::hello(&internet, SITE);
    let sandbox = internet.sandbox_of(engines(), web.inspected());
    // Podman is written in Go.
    let script = r#"curl -sS https://site.test/curl
        sudo podman login --username name --password word site.test
        openssl crl2pkcs7 -nocrl -certfile "$SSL_CERT_FILE" | openssl pkcs7 -print_certs -noout"#;
    let output = stdout(&sandbox, bash(script));
    assert!(output.starts_with("hello\nLogin Succeeded!\n"), "{output}");
    assert!(output.contains(PUBLIC_ROOT), "{output}");

    let output = stdout(&sandbox, bash("java -cp /opt Fetch https://site.test/java"));
    assert!(output.starts_with("hello\n"), "{output}");
    assert!(output.contains(PUBLIC_ROOT), "{output}");
    let requests = web.requests().join("\n");
    for path in ["/curl", "/v2/", "/java"] {
        assert!(requests.contains(path), "{requests}");
    }
}
