//! TOML recipes.

use std::collections::BTreeMap;
use std::fs;

use spacelet_image::recipe::{Instruction, Recipe, Service, Settings};

use crate::{assert_error, assignments, plan_toml, run_of};

const FULL: &str = r#"from = "base"
run = ["make -C /opt/app", """
echo é
"""]
npm = "lodash"
pip = ["requests>=2; os_name == 'posix'", "$(id)"]
apt = "ffmpeg make"
user = "user"
workdir = "/opt/app"
allow = ["example.com"]
[env]
Z = "fast"
PATH = "/opt/$Z/bin:${PATH}"
PRICE = "5$ or $UNSET, 'quoted'"
COUNT = 1.10
[files]
"app" = "/opt/app"
[index]
pip = "https://pip.example.com/simple"
[preload]
python = ["os.path"]
node = "@scope/name"
[service]
command = "serve"
port = 8000
"#;

#[test]
fn every_key_takes_effect_in_a_fixed_order() {
    let recipe = Recipe::from_toml(FULL.as_bytes(), "recipe.toml").unwrap();
    assert_eq!(recipe.stage.from.as_deref(), Some("base"));
    assert_eq!(recipe.allow, ["example.com"]);
    assert_eq!(recipe.indexes.pip, ["https://pip.example.com/simple"]);
    assert_eq!(recipe.python_imports, ["os.path"]);
    assert_eq!(recipe.node_imports, ["@scope/name"]);
    let service = Service {
        command: "serve".into(),
        port: Some(8000),
        ready: None,
    };
    assert_eq!(recipe.service, Some(service));

    let base = Settings {
        env: vec![("PATH".into(), "/bin".into())],
        user: Some("nobody".into()),
        ..Settings::default()
    };
    let (steps, settings) = recipe.stage.plan(&base).unwrap();
    let titles: Vec<_> = steps.iter().map(|step| step.title.as_str()).collect();
    assert_eq!(
        titles,
        [
            "workdir /opt/app (line 9)",
            "apt ffmpeg make (line 7)",
            "pip requests>=2; os_name == 'posix' $(id) (line 6)",
            "npm lodash (line 5)",
            "copy app to /opt/app (line 17)",
            "run make -C /opt/app (line 2)",
            "run echo é (line 2)",
            "give the files to user",
        ]
    );
    assert_eq!(run_of(&steps[1]).argv[3..], ["apt", "ffmpeg", "make"]);
    assert_eq!(
        assignments(&settings.env),
        [
            "PATH=/opt/fast/bin:/bin",
            "Z=fast",
            "PRICE=5$ or $UNSET, 'quoted'",
            "COUNT=1.10"
        ]
    );
    assert_eq!(settings.user.as_deref(), Some("user"));
    for step in [1, 2, 3, 5, 6] {
        let run = run_of(&steps[step]);
        assert_eq!(
            (&run.env, &run.user, &run.workdir),
            (&settings.env, &None, &settings.workdir)
        );
    }
}

#[test]
fn every_way_of_saving_the_file_reads_the_same() {
    let read = |bytes: &[u8]| format!("{:?}", Recipe::from_toml(bytes, "recipe.toml").unwrap());
    let windows = format!("\u{feff}{}", FULL.replace('\n', "\r\n"));
    let utf16 =
        |unit: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [
        windows.clone().into_bytes(),
        format!("\u{feff}{windows}").into_bytes(),
        FULL.replace('\n', "\r").into_bytes(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
    ] {
        assert_eq!(read(&bytes), read(FULL.as_bytes()));
    }
    assert_error(
        Recipe::from_toml(&utf16(u16::to_le_bytes)[2..], "r"),
        "save the file as UTF-8",
    );
    assert_error(
        Recipe::from_toml(b"\nrun = '\xe9'", "r"),
        "r, line 2: this is not UTF-8",
    );
}

#[test]
fn errors_name_their_line_and_a_fix() {
    for (text, expected) in [
        (
            "\nworkdri = '/a'",
            "recipe.toml, line 2: unknown key \"workdri\"; did you mean workdir?",
        ),
        (
            "[preload]\npyton = 'a'",
            "line 2: unknown key \"pyton\"; did you mean python?",
        ),
        (
            "from\u{a0}= 'a'",
            r"the line has '\u{a0}', which is no plain space",
        ),
        ("zzzzzz = 1", "use one of from, apt"),
        (
            "[service]\nuser = 'a'",
            "line 2: unknown key \"user\"; it belongs above",
        ),
        ("[env]\nuser = 'a'", "line 2: user stands under [env]"),
        ("[files]\nrun = 'make'", "line 2: run stands under [files]"),
        (
            "[files]\napp.py = '/a'",
            "line 2: app must be a string; put a name that has a dot in quotes",
        ),
        ("pip = [\n'a',\n'-r x']", "line 3: \"-r x\" is an option"),
        ("apt = 'a -o'", "line 1: \"-o\" is an option"),
        ("npm = \"a\\u001b\"", "holds a control character"),
        ("apt = [1]", "apt must be a string, but its type is integer"),
        ("env = 'A=1'", "env must be a table"),
        (
            "run = [\n'a',\n1.5]",
            "line 3: run must be a string, but its type is float",
        ),
        ("run = [\n'a',\n' ']", "line 3: run has an empty string"),
        (
            "\nfrom = ['a']",
            "line 2: from must be a string, but its type is array",
        ),
        (
            "[index]\nnpm = true",
            "line 2: npm must be a string, but its type is boolean",
        ),
        (
            "[index]\nnpm = ['https://a.test',\n'https://b.test']",
            "line 3: npm takes one registry",
        ),
        (
            "[env]\nA = []",
            "line 2: A must be a string, but its type is array",
        ),
        (
            "preload = ['a', 'b']",
            "line 1: preload must be a table, written [preload]",
        ),
        (
            "\nservice = 'a'",
            "line 2: service must be a table, written [service]",
        ),
        (
            "[service]\ncommand = 1",
            "line 2: command must be a string, but its type is integer",
        ),
        (
            "\nservice.prot = 1",
            "line 2: unknown key \"prot\"; did you mean port?",
        ),
        (
            "[env]\n'A=B' = 'c'",
            "line 2: \"A=B\" is not a variable's name",
        ),
        ("user = 'a b'", "is not USER or USER:GROUP"),
        ("workdir = '~/app'", "would not be expanded"),
        (
            "[preload]\npython = 'scikit-learn'",
            "line 2: \"scikit-learn\" is not a Python module",
        ),
        ("[preload]\nnode = 'lodash@4'", "is not a Node module"),
        (
            "\n[service]\nport = 80",
            "line 2: [service] needs a command",
        ),
        (
            "[service]\ncommand = 'a'\nport = 65536",
            "line 3: port must be a number",
        ),
        (
            "[index]\npip = 'pip.example.com'",
            "line 2: an index's URL must start with",
        ),
        (
            "[index]\npip = 'https://*.example.com'",
            "must name one host",
        ),
        ("from = 'a'\nfrom = 'b'", "line 2: duplicate key"),
    ] {
        assert_error(plan_toml(text), expected);
    }
}

#[test]
fn a_user_may_be_a_number_and_a_port_a_string() {
    let text = b"user = 1000\nservice = { command = 'a', port = '80' }";
    let recipe = Recipe::from_toml(text, "recipe.toml").unwrap();
    let (_, settings) = recipe.stage.plan(&Settings::default()).unwrap();
    assert_eq!(settings.user.as_deref(), Some("1000"));
    assert_eq!(recipe.service.unwrap().port, Some(80));
}

#[test]
fn what_comes_from_flags_is_checked_too() {
    assert_error(
        Instruction::pip(vec![" --pre".into()]),
        "pip: \"--pre\" is an option",
    );
    assert_error(Instruction::apt(Vec::new()), "apt: no package is named");
    assert_error(Instruction::run(" ".into()), "run: the command is empty");
    assert_error(Instruction::env("A".into(), "\0".into()), "NUL");
    let recipe = Recipe {
        python_imports: vec!["os; exit()".into()],
        ..Recipe::default()
    };
    assert_error(recipe.check_imports(), "is not a Python module");
}

#[test]
fn a_file_is_loaded_by_its_name_and_within_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let load = |name: &str, text: &str| {
        fs::write(folder.path().join(name), text).unwrap();
        Recipe::load(&folder.path().join(name), &BTreeMap::new())
    };
    assert_eq!(
        load("a.toml", "from = 'x'").unwrap().stage.from.unwrap(),
        "x"
    );
    assert_eq!(
        load("Containerfile", "FROM y").unwrap().stage.from.unwrap(),
        "y"
    );
    assert!(load("a.toml", &"#".repeat(1 << 20)).is_ok());
    assert_error(load("a.toml", &"#".repeat((1 << 20) + 1)), "limit of 1 MiB");
}
