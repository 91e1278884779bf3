//! Reporting results: a progress bar, JSON lines or a table, and a plot.

use std::{
    fs::{self, OpenOptions},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use super::{catalogue::Case, plot};
use crate::output::{figure, note, print, table};

/// The progress bar's ticks per row.
const TICKS: u64 = 100;

/// The result of one case on one transport.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub case: Case,
    pub transport: String,
    pub value: f64,
    pub unit: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lane: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encrypted: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iterations: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle: Option<u32>,
}

impl Row {
    pub fn new(case: Case, transport: &str, value: f64, unit: &'static str) -> Self {
        let transport = transport.into();
        Self {
            case,
            transport,
            value,
            unit,
            lane: None,
            encrypted: None,
            iterations: None,
            seconds: None,
            idle: None,
        }
    }
}

/// Collects the rows, shows progress, and prints the results.
pub struct Report {
    rows: Vec<Row>,
    bar: ProgressBar,
    is_json: bool,
    plot: Option<PathBuf>,
}

/// The distinct keys of the rows, in the order in which they first appear.
pub fn distinct<'a, K: PartialEq>(
    rows: impl IntoIterator<Item = &'a Row>,
    key: impl Fn(&'a Row) -> K,
) -> Vec<K> {
    let mut keys = Vec::new();
    for key in rows.into_iter().map(key) {
        if !keys.contains(&key) {
            keys.push(key);
        }
    }
    keys
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the plot to {}", path.display())
}

impl Report {
    pub fn new(is_json: bool, plot: Option<&Path>) -> Result<Self> {
        if let Some(path) = plot {
            // Fail on a bad path before measuring. Appending keeps an old plot until the new one is ready.
            OpenOptions::new().create(true).append(true).open(path).with_context(|| cannot_write(path))?;
        }
        if cfg!(debug_assertions) {
            note("this is a debug build, whose figures mean little; use `cargo run --release`");
        }
        let style =
            ProgressStyle::with_template("[{bar:30}] {percent:>3}% {wide_msg}")?.progress_chars("=> ");
        let bar = ProgressBar::new(0).with_style(style);
        Ok(Self { rows: Vec::new(), bar, is_json, plot: plot.map(Path::to_owned) })
    }

    pub fn expect(&self, rows: usize) {
        self.bar.set_length(rows as u64 * TICKS);
    }

    pub fn begin(&self, name: &str) {
        self.advance(0.0);
        self.bar.set_message(name.to_owned());
    }

    /// Shows what share of the current row's time has passed.
    pub fn advance(&self, share: f64) {
        self.bar.set_position(((self.rows.len() as f64 + share) * TICKS as f64) as u64);
    }

    pub fn add(&mut self, row: Row) -> Result<()> {
        if self.is_json {
            self.bar.suspend(|| print(serde_json::to_string(&row)?))?;
        }
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        self.bar.finish_and_clear();
        if self.rows.is_empty() {
            return Ok(());
        }
        let printed = if self.is_json { Ok(()) } else { print(self.table()) };
        if let Some(path) = &self.plot {
            fs::write(path, plot::draw(&self.rows)?).with_context(|| cannot_write(path))?;
        }
        printed
    }

    /// A line for each case, and a column for each transport.
    fn table(&self) -> String {
        let transports = distinct(&self.rows, |row| row.transport.clone());
        let key = |row: &Row| [row.case.test.clone(), row.case.detail(), row.unit.into()];
        let mut lines = vec![[&["test", "case", "unit"].map(String::from)[..], &transports].concat()];
        for case in distinct(&self.rows, key) {
            let cell = |transport: &String| {
                let row = self.rows.iter().find(|row| key(row) == case && row.transport == *transport);
                row.map_or("-".into(), |row| figure(row.value))
            };
            lines.push(case.iter().cloned().chain(transports.iter().map(cell)).collect());
        }
        table(&lines, |column| column >= 3)
    }
}
