//! The template `data`.

use std::fs;
use std::sync::LazyLock;

use spacelet_vmm::{Language, Sandbox, Template};

use super::contexts::{interrupt, succeed, value};
use super::ipython::IS_WARM;
use super::shell;
use crate::support::{python, spacelet, stdout, text};

static DATA: LazyLock<Template> = LazyLock::new(|| Template::open("data").unwrap());

const SALES: &str = "region,amount\nnorth,10\nsouth,30\nnorth,5\nwest,20\nsouth,15\n";

/// The height of each bar in the default colour, as a share of the tallest.
const MEASURE_BARS: &str = "
import io, itertools, numpy, PIL.Image
pixels = numpy.asarray(PIL.Image.open('chart.png').convert('RGB'))
columns = (pixels == (31, 119, 180)).all(axis=2).sum(axis=0)
bars = [max(run) for is_bar, run in itertools.groupby(columns, lambda it: it > 0) if is_bar]
[round(45 * bar / max(bars)) for bar in bars]";

#[test]
fn a_csv_is_loaded_grouped_and_plotted_and_survives_an_interrupt() {
    let sandbox = DATA.start().unwrap();
    sandbox.files().write("sales.csv", SALES).unwrap();
    let python = sandbox.create_context(Language::Python).unwrap();
    let imported = "import sys; {'numpy', 'pandas', 'matplotlib.pyplot'} <= sys.modules.keys()";
    assert_eq!(value(&python, imported), "True");
    assert_eq!(value(&python, IS_WARM), "True");
    succeed(
        &python,
        "import pandas as pd\nframe = pd.read_csv('sales.csv')",
    );

    let totals = succeed(&python, "totals = frame.groupby('region').sum()\ntotals")
        .value
        .unwrap();
    assert!(totals.text().unwrap().contains("south       45"));
    assert!(text(totals.get("text/html").unwrap()).contains("<td>45</td>"));

    let plotted = succeed(&python, "totals.plot.bar(legend=False, title='Sales');");
    let [chart] = &plotted.displays[..] else {
        panic!("{} displays", plotted.displays.len());
    };
    sandbox
        .files()
        .write("chart.png", chart.get("image/png").unwrap())
        .unwrap();
    assert_eq!(value(&python, MEASURE_BARS), "[15, 45, 20]");
    let picture = succeed(&python, "PIL.Image.new('RGB', (2, 2))")
        .value
        .unwrap();
    assert!(picture.get("image/png").unwrap().starts_with(b"\x89PNG"));

    interrupt(&python, "print()\nwhile True: pass");
    assert_eq!(value(&python, "int(frame.amount.sum())"), "80");
    let others = "import openpyxl, scipy.special\nfloat(scipy.special.gamma(5))";
    assert_eq!(value(&python, others), "24.0");
}

#[test]
fn the_copy_on_write_holder_is_not_a_child_of_the_program_and_ends_with_it() {
    // The warm context has another command line than the runner and its holder.
    const RUNNERS: &str = "pgrep -cf '^[^ ]*python3 -m program' || true";
    let sandbox = DATA.start().unwrap();
    let code = "import os, sys
try: os.wait()
except ChildProcessError: print('no child')
command = open('/proc/self/cmdline').read()
print(sum(open(f'/proc/{pid}/cmdline').read() == command for pid in os.listdir('/proc') if pid.isdigit()))
sys.stdout.flush()
os._exit(0)";
    assert_eq!(stdout(&sandbox, python(code)), "no child\n2\n");
    assert_eq!(shell(&sandbox, RUNNERS), "0\n");

    // A context frees their memory.
    let sandbox = DATA.start().unwrap();
    let context = sandbox.create_context(Language::Python).unwrap();
    context.run("import os; os._exit(1)").unwrap();
    assert_eq!(shell(&sandbox, "pgrep -cx python3 || true"), "0\n");
}

#[test]
fn copies_of_a_context_draw_their_own_numbers_unless_it_chose_a_seed() {
    let parent = DATA.start().unwrap();
    let context = parent.create_context(Language::Python).unwrap();
    succeed(&context, "import numpy, random; random.seed(1)");
    let draw = |copy: &Sandbox| {
        let context = copy.context(context.id()).unwrap();
        ["numpy.random.random()", "random.random()"].map(|code| value(&context, code))
    };
    let children = parent.fork(2).unwrap();
    let [one, other] = [&children[0], &children[1]].map(draw);
    assert_ne!(one[0], other[0]);
    assert_eq!(one[1], other[1]);

    let first_draw = || {
        stdout(
            &DATA.start().unwrap(),
            python("import numpy; print(numpy.random.random())"),
        )
    };
    assert_ne!(first_draw(), first_draw());
}

#[test]
fn the_command_returns_the_charts_that_a_script_shows() {
    LazyLock::force(&DATA);
    let out = tempfile::tempdir().unwrap();
    let script = "import matplotlib.pyplot as plt
for points in [1, 2], [2, 1]:
    plt.axis('off'); plt.plot(points); plt.show()
plt.figure()";
    let output = spacelet()
        .args([
            "run",
            "--template",
            "data",
            "--timeout",
            "300s",
            "-c",
            script,
            "--output",
        ])
        .arg(out.path())
        .output()
        .unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), ""));
    assert_eq!(fs::read_dir(&out).unwrap().count(), 2);
    let charts =
        ["chart-1.png", "chart-2.png"].map(|name| fs::read(out.path().join(name)).unwrap());
    assert!(charts.iter().all(|chart| chart.starts_with(b"\x89PNG")) && charts[0] != charts[1]);
}
