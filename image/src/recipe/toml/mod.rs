//! The TOML recipe.

mod table;

use ::toml::Spanned;
use ::toml::de::{DeTable, DeValue};

use self::table::{File, Table, string};
use super::sources::Url;
use super::{Indexes, Instruction, Recipe, Service, packages};
use crate::Error;

const VALUES: [&str; 8] = [
    "from", "apt", "pip", "npm", "run", "user", "workdir", "allow",
];
const TABLES: [&str; 5] = ["env", "files", "index", "preload", "service"];
const ABOVE_TABLES: &str = "it belongs above the first [table]";

pub(super) fn parse(text: &str, file_name: &str) -> Result<Recipe, Error> {
    let line_starts = text.match_indices('\n').map(|(at, _)| at + 1).collect();
    let file = File {
        name: file_name,
        text,
        line_starts,
    };
    let root = DeTable::parse(text).map_err(|error| {
        let place = file.place(error.span().unwrap_or_default());
        let line = place.line.and_then(|number| text.lines().nth(number - 1));
        let is_pasted = |c: char| (c.is_whitespace() && !c.is_ascii()) || "“”‘’".contains(c);
        match line.unwrap_or_default().chars().find(|&c| is_pasted(c)) {
            Some(c) => place.fault(format!(
                "{}; the line has {c:?}, which is no plain space or quote",
                error.message()
            )),
            None => place.fault(error.message()),
        }
    })?;
    let top = Table {
        file: &file,
        entries: Some(root.get_ref()),
    };
    top.only(&[&VALUES[..], &TABLES].concat())?;

    let mut recipe = Recipe {
        from: top.string("from")?.map(|from| from.text),
        instructions: instructions(&top)?,
        allow: top.checked("allow", |_| Ok(()))?,
        indexes: indexes(&top.table("index")?)?,
        service: service(&top)?,
        ..Recipe::default()
    };
    let preload = top.table("preload")?;
    preload.only(&["python", "node"])?;
    recipe.python_imports = preload.checked("python", packages::check_python_module)?;
    recipe.node_imports = preload.checked("node", packages::check_node_module)?;
    Ok(recipe)
}

/// In the order in which they apply, whatever the file's.
fn instructions(top: &Table) -> Result<Vec<Instruction>, Error> {
    let mut all = Vec::new();
    for (name, value) in top.table("env")?.in_order() {
        if VALUES.contains(&name.text.as_str()) {
            return Err(name
                .place
                .fault(format!("{} stands under [env]; {ABOVE_TABLES}", name.text)));
        }
        let value = match value.get_ref() {
            DeValue::Integer(_) | DeValue::Float(_) | DeValue::Boolean(_) => {
                top.file.text[value.span()].to_owned()
            }
            other => string(&name.text, other).map_err(|problem| name.place.fault(problem))?,
        };
        all.push(name.make(|name| Instruction::env(name, value))?);
    }
    if let Some(path) = top.string("workdir")? {
        all.push(path.make(Instruction::workdir)?);
    }
    let managers: [(_, fn(_) -> _); 3] = [
        ("apt", Instruction::apt),
        ("pip", Instruction::pip),
        ("npm", Instruction::npm),
    ];
    for (key, install) in managers {
        let names = top.list(key)?;
        for name in &names {
            name.make(|name| install(vec![name]))?;
        }
        if let Some(first) = names.first() {
            all.push(
                first.make(|_| install(names.iter().map(|name| name.text.clone()).collect()))?,
            );
        }
    }
    for (source, target) in top.table("files")?.in_order() {
        let target = string(&source.text, target.get_ref())
            .map_err(|problem| source.place.fault(problem))?;
        if VALUES.contains(&source.text.as_str()) && !target.starts_with(['/', '.']) {
            let problem = format!(
                "{} stands under [files]; {ABOVE_TABLES}, unless it is a file: then give its full target",
                source.text
            );
            return Err(source.place.fault(problem));
        }
        all.push(source.make(|source| Instruction::copy(source, target))?);
    }
    for command in top.list("run")? {
        all.push(command.make(Instruction::run)?);
    }
    match top.get("user").map(|user| (user.get_ref(), user.span())) {
        Some((DeValue::Integer(_), span)) => all.push(
            top.file
                .item(&top.file.text[span.clone()], span)
                .make(Instruction::user)?,
        ),
        _ => all.extend(
            top.string("user")?
                .map(|user| user.make(Instruction::user))
                .transpose()?,
        ),
    }
    Ok(all)
}

fn indexes(table: &Table) -> Result<Indexes, Error> {
    table.only(&["apt", "pip", "npm"])?;
    let urls = |key| table.checked(key, |url| Url::parse(url).map(drop));
    if let Some(second) = table.list("npm")?.get(1) {
        return Err(second.place.fault("npm takes one registry"));
    }
    Ok(Indexes {
        apt: urls("apt")?,
        pip: urls("pip")?,
        npm: urls("npm")?.pop(),
    })
}

fn service(top: &Table) -> Result<Option<Service>, Error> {
    let Some(whole) = top.get("service") else {
        return Ok(None);
    };
    let table = top.table("service")?;
    table.only(&["command", "port", "ready"])?;
    let shell = |key| match table.string(key)? {
        Some(command) => command.make(Instruction::run).map(|_| Some(command.text)),
        None => Ok(None),
    };
    let port = |value: &Spanned<DeValue>| {
        let number = match value.get_ref() {
            DeValue::Integer(number) => u16::from_str_radix(number.as_str(), number.radix()).ok(),
            other => other.as_str().and_then(|text| text.parse().ok()),
        };
        let problem = || {
            top.file
                .place(value.span())
                .fault("port must be a number from 1 to 65535")
        };
        number.filter(|&port| port != 0).ok_or_else(problem)
    };
    let no_command = || {
        top.file
            .place(whole.span())
            .fault("[service] needs a command")
    };
    Ok(Some(Service {
        command: shell("command")?.ok_or_else(no_command)?,
        port: table.get("port").map(port).transpose()?,
        ready: shell("ready")?,
    }))
}
