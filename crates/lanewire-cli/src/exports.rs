//! Environment variables, printed for a shell to evaluate.

use std::{
    env,
    io::{self, IsTerminal},
};

use anyhow::Result;
use serde_json::Value;

use crate::output;

pub type Variables = Vec<(String, String)>;

pub fn constants(pairs: &[(&str, &str)]) -> Variables {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

/// A variable that is a list, with `first` before its present entries.
pub fn prepended(name: &str, first: &[&str], separator: &str) -> (String, String) {
    let before = env::var(name).unwrap_or_default();
    let others = before.split(separator).filter(|other| !other.is_empty() && !first.contains(other));
    (name.into(), first.iter().copied().chain(others).collect::<Vec<_>>().join(separator))
}

/// After an error it prints `false`. An `eval` of nothing would succeed, and the job would run without Lanewire.
pub fn print(variables: Result<Variables>, as_json: bool) -> Result<()> {
    if variables.is_err() && !as_json && !io::stdout().is_terminal() {
        output::print("false")?;
    }
    let variables = variables?;
    if as_json {
        return output::print(variables.into_iter().collect::<Value>());
    }
    let export = |(name, value): (_, String)| format!("export {name}='{}'", value.replace('\'', r"'\''"));
    variables.into_iter().map(export).try_for_each(output::print)
}
