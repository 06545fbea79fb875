//! Bar charts: a row of panels for each case, one panel for each metric, one bar for each side.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::report::Report;

const WIDTH: i32 = 980;
const LABELS: i32 = 210;
const LINE: i32 = 18;
const OURS: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const PEER: RGBColor = RGBColor(0x56, 0x84, 0xa8);

pub fn draw(report: &Report, metrics: &[usize], path: &Path) -> Result<()> {
    let lines = 2
        + report.facts.len()
        + report.cases.iter().map(|case| case.sides.len() + 2).sum::<usize>();
    let canvas =
        SVGBackend::new(path, (WIDTH as u32, lines as u32 * LINE as u32 + 16)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let write = |text: &str, x: i32, line: i32, weight: FontStyle| {
        let style =
            TextStyle::from(("sans-serif", 15, weight)).pos(Pos::new(HPos::Left, VPos::Center));
        canvas.draw_text(text, &style, (x, line * LINE + LINE / 2))
    };
    write(&report.title, 10, 1, FontStyle::Bold)?;
    let mut line = 2;
    for (subject, fact) in &report.facts {
        write(&format!("{subject}: {fact}"), 10, line, FontStyle::Normal)?;
        line += 1;
    }
    let panel = (WIDTH - LABELS) / metrics.len() as i32;
    for case in &report.cases {
        let unit =
            metrics.iter().map(|&metric| &*report.metrics[metric]).collect::<Vec<_>>().join(" | ");
        write(&format!("{}  ({unit})", case.name), 10, line + 1, FontStyle::Bold)?;
        line += 2;
        for side in &case.sides {
            write(&side.name, 20, line, FontStyle::Normal)?;
            for (left, &metric) in (0..).map(|column| LABELS + column * panel).zip(metrics) {
                // Each panel has its own linear scale, from zero.
                let most = case
                    .sides
                    .iter()
                    .map(|side| report.value(side, metric))
                    .fold(f64::MIN_POSITIVE, f64::max);
                let value = report.value(side, metric);
                if value.is_nan() {
                    continue;
                }
                let right = left + (f64::from(panel - 80) * value / most).ceil() as i32;
                let colour = if side.name == "ublk-crypt" { OURS } else { PEER };
                canvas.draw(&Rectangle::new(
                    [(left, line * LINE + 3), (right, (line + 1) * LINE - 3)],
                    colour.filled(),
                ))?;
                write(
                    &format!("{value:.*}", usize::from(value < 100.0)),
                    right + 5,
                    line,
                    FontStyle::Normal,
                )?;
            }
            line += 1;
        }
    }
    Ok(canvas.present()?)
}
