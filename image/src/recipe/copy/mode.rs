//! The value of `--chmod`: an octal mode, or changes such as `u=rwX,go-w`.

#[derive(Clone, Debug)]
pub(in crate::recipe) enum Mode {
    Octal(u16),
    Symbolic(Vec<Change>),
}

#[derive(Clone, Debug)]
pub(in crate::recipe) struct Change {
    /// The bits that belong to the classes that it names.
    mask: u16,
    operator: char,
    letters: String,
}

impl Mode {
    pub fn parse(text: &str) -> Result<Self, String> {
        let mode = if text.starts_with(|first: char| first.is_ascii_digit()) {
            let bits = u16::from_str_radix(text, 8).ok();
            bits.filter(|&bits| bits <= 0o7777).map(Self::Octal)
        } else {
            let clauses: Option<Vec<_>> = text.split(',').map(parse_clause).collect();
            clauses.map(|clauses| Self::Symbolic(clauses.concat()))
        };
        mode.ok_or_else(|| format!("{text:?} is not a mode; write it like 755 or u+x,go-w"))
    }

    pub fn apply(&self, mode: u16, is_folder: bool) -> u16 {
        match self {
            Self::Octal(bits) => *bits,
            Self::Symbolic(changes) => changes
                .iter()
                .fold(mode, |mode, change| change.apply(mode, is_folder)),
        }
    }
}

impl Change {
    fn apply(&self, mode: u16, is_folder: bool) -> u16 {
        let for_all = |bits: u16| (bits & 0o7) * 0o111;
        let bits_of = |letter| match letter {
            'r' => 0o444,
            'w' => 0o222,
            'x' => 0o111,
            'X' if is_folder || mode & 0o111 != 0 => 0o111,
            's' => 0o6000,
            't' => 0o1000,
            'u' => for_all(mode >> 6),
            'g' => for_all(mode >> 3),
            'o' => for_all(mode),
            _ => 0,
        };
        let bits = self
            .letters
            .chars()
            .fold(0, |bits, letter| bits | bits_of(letter))
            & self.mask;
        match self.operator {
            '+' => mode | bits,
            '-' => mode & !bits,
            _ => (mode & !self.mask) | bits,
        }
    }
}

/// Some classes, and then one or more operators, each with its letters.
fn parse_clause(text: &str) -> Option<Vec<Change>> {
    let (classes, actions) = text.split_at(text.find(['+', '-', '='])?);
    let mut mask = if classes.is_empty() { 0o7777 } else { 0 };
    for class in classes.chars() {
        mask |= match class {
            'u' => 0o4700,
            'g' => 0o2070,
            'o' => 0o1007,
            'a' => 0o7777,
            _ => return None,
        };
    }
    let mut changes = Vec::new();
    for character in actions.chars() {
        if "+-=".contains(character) {
            changes.push(Change {
                mask,
                operator: character,
                letters: String::new(),
            });
        } else if "rwxXstugo".contains(character) {
            changes.last_mut()?.letters.push(character);
        } else {
            return None;
        }
    }
    Some(changes)
}
