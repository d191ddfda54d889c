//! Recipes that install packages from the test's own indexes.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread;

use super::User;
use super::fixtures::run;
use crate::support::text;

/// Serves one package called `greeting` for each manager, and returns the port.
fn start_index(user: &User, managers: &[&str]) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let site = user.path("site");
    let port = listener.local_addr().unwrap().port();
    fs::create_dir(&site).unwrap();
    let publish = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/programs/publish.sh");
    for manager in managers {
        let url = format!("http://index.test:{port}");
        run(Command::new("bash")
            .arg(&publish)
            .args([manager, &*url])
            .current_dir(&site));
    }
    thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|client| serve_file(client, &site))
    });
    port
}

fn serve_file(mut client: TcpStream, site: &Path) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let has_login = head
        .iter()
        .any(|line| line.ends_with(": Basic bWU6cGFzc3dvcmQ="));
    let target = head.first().and_then(|line| line.split(' ').nth(1));
    let path = site.join(target.unwrap_or_default().trim_start_matches('/'));
    let (path, kind) = if path.is_dir() {
        (path.join("index.html"), "text/html")
    } else {
        (path, "application/octet-stream")
    };
    let (status, body) = match fs::read(&path) {
        Ok(_) if path.starts_with(site.join("simple")) && !has_login => ("401 Who", Vec::new()),
        Ok(body) => ("200 OK", body),
        Err(_) => ("404 No", Vec::new()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    _ = client.write_all(&[head.as_bytes(), &body].concat());
}

#[test]
fn a_wheel_is_installed_and_preloaded_and_runs_with_no_network() {
    let user = User::new();
    let port = start_index(&user, &["pip"]);
    user.write(
        "app/library/helper.py",
        "import random\nDRAWN = random.random()\n",
    );
    user.write("app/local.py", "print('imported')\n");
    user.write(
        "app/library/dice.js",
        "Math.random(); crypto.randomUUID(); require('crypto').randomInt(9); exports.roll = Math.random;\n",
    );
    let recipe = format!(
        r#"
        from = "base"
        pip = "greeting"
        env = {{ PYTHONPATH = "/opt/library" }}
        files = {{ library = "/opt/library", "local.py" = "/home/user/" }}
        run = "! env | grep -e passwor[d] -e bWU[6]"
        index.pip = "http://me:password@127.0.0.1:{port}/simple"
        preload = {{ python = ["greeting", "helper", "local"], node = "/opt/library/dice.js" }}
        "#
    );
    user.write("app/spacelet.toml", recipe);
    let stderr = user.build(&["greeter", "-f", "app/spacelet.toml", "--only-allowed"]);
    assert!(
        stderr.contains("step 1 of 4: pip greeting")
            && stderr.contains(&format!("reached host-index.test:{port}"))
            && stderr.contains("Successfully installed greeting-1.0"),
        "{stderr}"
    );

    // Importing it prints, unless that was done ahead.
    let code = "import os, greeting, helper, local; print(greeting.__file__.split('/')[1:3], os.environ['PYTHONPATH'], [name for name in os.environ if 'PIP' in name], os.getuid())";
    let printed = user.stdout_of(&["run", "--template", "greeter", "-c", code]);
    assert_eq!(text(&printed), "['usr', 'local'] /opt/library [] 1000\n");

    user.write("local.py", "print('replaced')\n");
    let flags = ["--file", "local.py", "-c", "import local"];
    let printed = user.stdout_of(&[&["run", "--template", "greeter"], &flags[..]].concat());
    assert_eq!(text(&printed), "replaced\n");

    let code = "const id = '/opt/library/dice.js'; console.log(id in require.cache, require(id).roll(), crypto.randomUUID(), require('crypto').randomInt(2 ** 47))";
    let [one, other] = [(); 2].map(|()| {
        text(&user.stdout_of(&["run", "--template", "greeter", "--lang", "js", "-c", code]))
    });
    let words = Vec::from_iter(one.split(' ').zip(other.split(' ')));
    assert!(
        matches!(words[..], [("true", "true"), ref drawn @ ..] if drawn.len() == 3 && drawn.iter().all(|(one, other)| one != other)),
        "{words:?}"
    );
}

#[cfg(feature = "slow")]
#[test]
fn apt_and_npm_install_from_the_hosts_that_are_allowed() {
    let user = User::new();
    let port = start_index(&user, &["apt", "npm"]);
    let mirror = format!(
        "rm -f /etc/apt/sources.list.d/*; printf 'deb [trusted=yes] http://%s/debian ./\\n' second.test:{port} index.test:{port} >/etc/apt/sources.list"
    );
    user.build(&["mirrored", "--from", "base", "--run", &mirror]);
    user.write(
        "recipe.toml",
        format!(
            "from = 'mirrored'\napt = 'greeting'\nindex.apt = 'http://127.0.0.1:{port}/elsewhere'"
        ),
    );
    let build = ["full", "-f", "recipe.toml", "--only-allowed"];
    let refusal = user.expect_failure(1, &[&["template", "build"], &build[..]].concat());
    assert!(
        refusal.contains("apt greeting") && refusal.contains(&format!("--allow index.test:{port}")),
        "{refusal}"
    );

    let rule = format!("index.test:{port}");
    let registry = format!("http://index.test:{port}");
    let flags = [
        "--allow",
        &rule,
        "--resolve",
        "index.test=127.0.0.1",
        "--npm",
        "greeting",
        "--npm-registry",
        &registry,
        "--copy",
        "npmrc:/srv/late/file",
        "--run",
        "! grep -rs t0ke[n] /run/spacelet && useradd late",
        "--user",
        "late",
    ];
    user.write("npmrc", format!("//{rule}/:_authToken=t0ken"));
    // One of its two sources is still denied.
    let refusal = user.expect_failure(1, &[&["template", "build"], &build[..], &flags].concat());
    assert!(
        refusal.contains(&format!("--allow second.test:{port}")),
        "{refusal}"
    );
    let second_rule = format!("second.test:{port}");
    let second = [
        "--allow",
        &second_rule,
        "--resolve",
        "second.test=127.0.0.1",
    ];
    user.build(&[&build[..], &flags, &second].concat());
    let script = "stat -c %U /srv/late{,/file}; greeting; node -e 'require(\"greeting\")'; node --input-type=module -e 'import \"greeting\"'";
    let printed = user.stdout_of(&["run", "--template", "full", "--lang", "bash", "-c", script]);
    assert_eq!(text(&printed), "late\nlate\nhello\nhello\nhello\n");
}

#[cfg(feature = "slow")]
#[test]
fn a_module_that_cannot_be_imported_fails_the_build() {
    let user = User::new();
    let refusal = user.expect_failure(
        1,
        &[
            "template", "build", "x", "--from", "base", "--import", "absent",
        ],
    );
    assert!(refusal.contains("No module named 'absent'"), "{refusal}");
    assert_eq!(user.templates(), ["base", "data", "dev"]);
}
