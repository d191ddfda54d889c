//! `spacelet template`.

mod arguments;
mod build;
mod secret;

use clap::Subcommand;
use jiff::Timestamp;
use serde_json::json;
use spacelet_vmm::{TemplateInfo, Templates};

use crate::console::{print, say};
use crate::failure::Result;

#[derive(Subcommand)]
pub enum Action {
    /// Build a template from an image, a recipe or a Dockerfile
    Build(Box<arguments::Arguments>),
    /// List the templates
    #[command(alias = "ls")]
    List {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Remove templates. Their sandboxes go on, whether running or paused
    #[command(alias = "remove")]
    Rm {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<String>,
    },
    /// Delete what no template needs to start: downloads, cached steps and old snapshots
    Prune {
        /// Only list it
        #[arg(long)]
        dry_run: bool,
    },
}

pub fn main(action: Action) -> Result<u8> {
    let templates = Templates::open()?;
    match action {
        Action::Build(arguments) => return build::main(&arguments),
        Action::List { json: false } => print(table(&templates.list()?))?,
        Action::List { json: true } => {
            let list = Vec::from_iter(templates.list()?.iter().map(as_json));
            print(format_args!("{}\n", json!(list)))?;
        }
        Action::Rm { names } => {
            names.iter().try_for_each(|name| templates.remove(name))?;
            say("removed; `spacelet template prune` frees what its build left in the cache");
        }
        Action::Prune { dry_run } => prune(&templates, dry_run)?,
    }
    Ok(0)
}

fn prune(templates: &Templates, dry_run: bool) -> Result<()> {
    let (unused, verb) = if dry_run {
        (templates.unused()?, "would free")
    } else {
        (templates.prune()?, "freed")
    };
    for item in &unused {
        print(format_args!(
            "{:>10}  {:<32}  {}\n",
            format_size(item.bytes),
            item.what,
            item.path.display()
        ))?;
    }
    say(format_args!(
        "{verb} {}",
        format_size(unused.iter().map(|item| item.bytes).sum())
    ));
    Ok(())
}

fn built_at(template: &TemplateInfo) -> Option<Timestamp> {
    template.built_at.and_then(|time| time.try_into().ok())
}

fn as_json(template: &TemplateInfo) -> serde_json::Value {
    json!({
        "name": template.name,
        "source": template.source,
        "built_at": built_at(template),
        "bytes": template.bytes,
        "problem": template.problem.as_ref().map(ToString::to_string),
    })
}

fn table(templates: &[TemplateInfo]) -> String {
    let width = templates
        .iter()
        .map(|template| template.name.len())
        .max()
        .unwrap_or(0)
        .max("NAME".len());
    let row = |name: &str, size: &str, time: &str, source: &str| {
        format!("{name:<width$}  {size:>10}  {time:<20}  {source}\n")
    };
    let rows = templates.iter().map(|template| {
        let source = match (&template.problem, &template.source) {
            (Some(problem), _) => format!("(it {problem})"),
            (_, source) => source.clone().unwrap_or("(built in)".into()),
        };
        row(
            &template.name,
            &template.bytes.map_or("-".into(), format_size),
            &built_at(template).map_or("-".into(), |time| time.to_string()),
            &source,
        )
    });
    row("NAME", "SIZE", "BUILT", "FROM") + &String::from_iter(rows)
}

fn format_size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
