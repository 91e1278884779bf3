//! Environment variables, printed for a shell to evaluate, as a modulefile or as JSON.

use std::{
    env,
    io::{self, IsTerminal},
};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::output;

const MODULE_HEAD: &str = "#%Module1.0";

#[derive(clap::Args)]
pub struct Format {
    /// The language to print
    #[arg(long, value_enum, ignore_case = true, default_value = "sh")]
    shell: Shell,
    /// Print one JSON object instead of shell commands
    #[arg(long, conflicts_with = "shell")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Shell {
    /// sh, bash, ksh and zsh: eval "$(lanewire …)"
    #[value(aliases = ["bash", "dash", "ksh", "zsh"])]
    Sh,
    /// csh and tcsh: eval "`lanewire … --shell csh`"
    #[value(alias = "tcsh")]
    Csh,
    /// lanewire … --shell fish | source
    Fish,
    /// A Tcl modulefile, to be saved
    #[value(alias = "module")]
    Modulefile,
}

pub struct Variable {
    pub name: String,
    change: Change,
}

enum Change {
    Set(String),
    /// Puts entries before those that a list has.
    Prepend {
        first: Vec<String>,
        separator: &'static str,
    },
    /// Makes the variable exist, and keeps any value that it has.
    Declare,
}

pub type Variables = Vec<Variable>;

pub fn constants(pairs: &[(&str, &str)]) -> Variables {
    pairs
        .iter()
        .map(|&(name, value)| Variable { name: name.into(), change: Change::Set(value.into()) })
        .collect()
}

/// A variable that is a list, with `first` before its present entries.
pub fn prepended(name: &str, first: &[&str], separator: &'static str) -> Variable {
    let first = first.iter().map(|&entry| entry.into()).collect();
    Variable { name: name.into(), change: Change::Prepend { first, separator } }
}

/// A variable that is exported empty, unless it is set.
pub fn declared(name: &str) -> Variable {
    Variable { name: name.into(), change: Change::Declare }
}

impl Variable {
    /// The value that it gets in this process's environment. `None` if it stays as it is.
    fn value_here(&self) -> Option<String> {
        match &self.change {
            Change::Set(value) => Some(value.clone()),
            Change::Prepend { first, separator } => {
                let before = env::var(&self.name).unwrap_or_default();
                let first: Vec<_> = first.iter().map(String::as_str).collect();
                let others = before.split(separator).filter(|it| !it.is_empty() && !first.contains(it));
                Some(first.iter().copied().chain(others).collect::<Vec<_>>().join(separator))
            }
            Change::Declare => env::var_os(&self.name).is_none().then(String::new),
        }
    }

    fn module_command(&self) -> String {
        let name = &self.name;
        match &self.change {
            Change::Set(value) => format!("setenv {name} {}", tcl_word(value)),
            Change::Prepend { first, separator } => {
                format!("prepend-path -d {} {name} {}", tcl_word(separator), tcl_word(&first.join(separator)))
            }
            Change::Declare => format!("if {{![info exists env({name})]}} {{ setenv {name} \"\" }}"),
        }
    }
}

impl Format {
    /// Whether the output is for this process's environment. A modulefile is loaded later, and by other users.
    pub fn is_for_here(&self) -> bool {
        self.shell != Shell::Modulefile
    }

    /// After an error it prints a command that fails. An `eval` of nothing would succeed, and the job would run without
    /// Lanewire.
    pub fn print(&self, variables: Result<Variables>) -> Result<()> {
        let lines = variables.and_then(|variables| self.lines(&variables));
        if lines.is_err() && !self.json && !io::stdout().is_terminal() {
            output::print(match self.shell {
                Shell::Modulefile => {
                    format!("{MODULE_HEAD}\nerror \"lanewire failed to write this modulefile\"")
                }
                _ => "false".into(),
            })?;
        }
        lines?.into_iter().try_for_each(output::print)
    }

    fn lines(&self, variables: &[Variable]) -> Result<Vec<String>> {
        let values = variables.iter().filter_map(|it| Some((it.name.as_str(), it.value_here()?)));
        if self.json {
            return Ok(vec![values.collect::<Value>().to_string()]);
        }
        Ok(match self.shell {
            Shell::Sh => {
                values.map(|(name, value)| format!("export {name}={}", quote(&value, "'"))).collect()
            }
            Shell::Csh => values.map(|(name, value)| csh_command(name, &value)).collect::<Result<_>>()?,
            Shell::Fish => {
                values.map(|(name, value)| format!("set -gx {name} {}", quote(&value, r"'\"))).collect()
            }
            Shell::Modulefile => [MODULE_HEAD.into()]
                .into_iter()
                .chain(variables.iter().map(Variable::module_command))
                .collect(),
        })
    }
}

/// Puts text in single quotes. The characters that are `special` even there stand outside them, after a backslash.
fn quote(text: &str, special: &str) -> String {
    let escape =
        |letter: char| if special.contains(letter) { format!(r"'\{letter}'") } else { letter.to_string() };
    format!("'{}'", text.chars().map(escape).collect::<String>())
}

/// csh's backquotes turn line breaks into blanks. So a command ends in a semicolon, and no value can hold a line break.
fn csh_command(name: &str, value: &str) -> Result<String> {
    ensure!(!value.contains('\n'), "csh cannot be given {name}, as its value has a line break");
    Ok(format!("setenv {name} {};", quote(value, r"'\!")))
}

fn tcl_word(text: &str) -> String {
    let escape = |letter: char| match letter {
        '\\' | '"' | '$' | '[' | ']' | '{' | '}' => format!(r"\{letter}"),
        _ if letter.is_ascii_control() => format!(r"\{:03o}", u32::from(letter)),
        _ => letter.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
