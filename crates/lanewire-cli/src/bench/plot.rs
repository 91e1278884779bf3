//! The figures as an SVG picture: a panel of bars for each test, each panel on its own scale.

use anyhow::Result;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::report::{Row, distinct};
use crate::output::figure;

const WIDTH: i32 = 860;
const MARGIN: i32 = 16;
const BARS_AT: i32 = 270;
const LONGEST_BAR: f64 = 470.0;
const LINE: i32 = 20;
const HEADING: i32 = 2 * LINE;
/// One colour for each transport, chosen to be distinct for colour-blind readers.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(230, 159, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];

pub fn draw(rows: &[Row]) -> Result<String> {
    let panels = distinct(rows, |row| (&row.case.test, row.unit));
    let transports = distinct(rows, |row| &row.transport);
    let height = panels.len() as i32 * HEADING + rows.len() as i32 * LINE + MARGIN;
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (WIDTH as u32, height as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let write = |text: &str, size: i32, side: HPos, at: (i32, i32)| {
        area.draw_text(text, &TextStyle::from(("sans-serif", size)).pos(Pos::new(side, VPos::Center)), at)
    };

    let mut top = 0;
    for (test, unit) in panels {
        let better = if unit.ends_with("/s") { "more" } else { "less" };
        write(
            &format!("{test} ({unit}, {better} is better)"),
            19,
            HPos::Left,
            (MARGIN, top + HEADING * 2 / 3),
        )?;
        top += HEADING;
        let of_test = || rows.iter().filter(|row| row.case.test == *test);
        let largest = of_test().map(|row| row.value).fold(f64::MIN_POSITIVE, f64::max);
        for detail in distinct(of_test(), |row| row.case.detail()) {
            write(&detail, 16, HPos::Right, (BARS_AT - 8, top + LINE / 2))?;
            for row in of_test().filter(|row| row.case.detail() == detail) {
                let series =
                    transports.iter().position(|&transport| *transport == row.transport).unwrap_or(0);
                let end = BARS_AT + 1 + (row.value / largest * LONGEST_BAR) as i32;
                let colour = COLOURS[series % COLOURS.len()];
                area.draw(&Rectangle::new([(BARS_AT, top + 2), (end, top + LINE - 2)], colour.filled()))?;
                let label = format!("{} {}", figure(row.value), row.transport);
                write(&label, 16, HPos::Left, (end + 6, top + LINE / 2))?;
                top += LINE;
            }
        }
    }
    area.present()?;
    drop(area);
    Ok(svg)
}
