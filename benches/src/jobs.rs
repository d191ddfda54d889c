//! The programs that are timed, each with its right output.

use std::time::Duration;

use spacelet_vmm::Language;

/// It only ends a run that has hung.
pub(crate) const RUN_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) name: &'static str,
    pub(crate) language: Language,
    pub(crate) code: &'static str,
    pub(crate) output: &'static str,
}

/// The name of the case in which the probe guest runs, and so no program.
pub(crate) const PROBE: &str = "probe";

pub(crate) const PYTHON: Job = Job {
    name: "Python",
    language: Language::Python,
    code: "print(1+1)",
    output: "2\n",
};

pub(crate) const JAVASCRIPT: Job = Job {
    name: "JavaScript",
    language: Language::JavaScript,
    code: "console.log(1+1)",
    output: "2\n",
};

/// The template `data` is trained on another program, which also groups a frame.
pub(crate) const PANDAS: Job = Job {
    name: "pandas",
    language: Language::Python,
    code: "import pandas as pd\n\
           frame = pd.DataFrame({'city': ['a', 'b', 'a'], 'sold': [3, 4, 5]})\n\
           print(frame.groupby('city').sold.sum().max())",
    output: "8\n",
};

/// No working set is recorded from these, nor from anything like them.
pub(crate) const UNTRAINED: [Job; 5] = [
    Job {
        name: "Python, a sieve",
        language: Language::Python,
        code: "sieve = bytearray([1]) * 10_000\n\
               for n in range(2, 100): sieve[n * n::n] = bytes(len(sieve[n * n::n]))\n\
               print(sum(n for n in range(2, 10_000) if sieve[n]))",
        output: "5736396\n",
    },
    Job {
        name: "Python, a class",
        language: Language::Python,
        code: "class Item:\n    \
                   def __init__(self, name, price): self.name, self.price = name, price\n    \
                   def __str__(self): return f'{self.name.title()}: {self.price:.2f}'\n\
               items = [Item(f'item {n}', n * 37 % 101 / 8) for n in range(100)]\n\
               print(sorted(items, key=lambda item: item.price)[-1])",
        output: "Item 30: 12.50\n",
    },
    Job {
        name: "Python, json",
        language: Language::Python,
        code: "import json\n\
               rows = json.loads(json.dumps([{'id': n, 'tags': ['a'] * 3} for n in range(50)]))\n\
               print(sum(row['id'] for row in rows))",
        output: "1225\n",
    },
    Job {
        name: "Python, datetime",
        language: Language::Python,
        code: "import datetime, math\n\
               print(datetime.date(2000, 1, 1) + datetime.timedelta(days=math.factorial(6)))",
        output: "2001-12-21\n",
    },
    Job {
        name: "JavaScript, words",
        language: Language::JavaScript,
        code: "const counts = new Map();\n\
               for (const word of 'one two two three three three'.repeat(20).match(/one|t\\w\\w/g))\n\
               counts.set(word, (counts.get(word) ?? 0) + 1);\n\
               console.log(JSON.stringify([...counts].sort((a, b) => b[1] - a[1])[0]))",
        output: "[\"thr\",60]\n",
    },
];
