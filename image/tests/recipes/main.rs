//! Template recipes, from their text to steps and layers.

mod copy;
mod dockerfile;
mod scripts;
mod sources;
mod toml;

use std::collections::BTreeMap;

use spacelet_image::Error;
use spacelet_image::recipe::{Action, Recipe, Run, Settings, Step};

type Plan = (Vec<Step>, Settings);

fn plan_toml(text: &str) -> Result<Plan, Error> {
    Recipe::from_toml(text.as_bytes(), "recipe.toml")?
        .stage
        .plan(&Settings::default())
}

/// The body starts on line 2.
fn plan_dockerfile(body: &str) -> Result<Plan, Error> {
    let text = format!("FROM base\n{body}");
    Recipe::from_dockerfile(text.as_bytes(), "Dockerfile", &BTreeMap::new())?
        .stage
        .plan(&Settings::default())
}

fn run_of(step: &Step) -> &Run {
    match &step.action {
        Action::Run(run) => run,
        _ => panic!("{} runs nothing", step.title),
    }
}

fn assignments(env: &[(String, String)]) -> Vec<String> {
    env.iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect()
}

#[track_caller]
fn assert_error<T>(result: Result<T, Error>, expected: &str) {
    let Err(error) = result else {
        panic!("no error; expected {expected}");
    };
    let message = error.to_string();
    assert!(message.contains(expected), "{message}\nlacks: {expected}");
    assert!(!message.contains(char::is_control), "{message:?}");
}
