//! What commands print.

use std::io::Write;

use super::failure::Result;
use crate::error::printable;

/// One line on standard error.
pub fn tell(message: &str) {
    let _ = writeln!(std::io::stderr(), "ublk-crypt: {}", printable(message));
}

/// In one write, so that it is done before a reader such as `grep -q` can leave. Unlike `print!`,
/// this does not panic when a pipe is closed.
pub fn print(text: impl std::fmt::Display) -> Result<()> {
    Ok(std::io::stdout().write_all(text.to_string().as_bytes())?)
}

pub fn print_json(value: &serde_json::Value) -> Result<()> {
    // JSON lets some control characters stand for themselves, and a terminal would obey them.
    let escape = |character: char| match character {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", character as u32),
        _ => character.to_string(),
    };
    print(format_args!("{}\n", value.to_string().chars().map(escape).collect::<String>()))
}

/// An object's fields one to a line, leaving out those with no value.
pub fn field_lines(fields: &serde_json::Value) -> String {
    let mut lines = String::new();
    for (label, value) in fields.as_object().into_iter().flatten() {
        let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        for item in items.iter().filter(|item| !item.is_null() && *item != "") {
            lines += &format!("{:20}{}\n", format!("{}:", label.replace('_', " ")), plain(item));
        }
    }
    lines
}

pub fn plain(value: &serde_json::Value) -> String {
    match value {
        serde_json::Value::String(text) => printable(text),
        serde_json::Value::Bool(yes) => if *yes { "yes" } else { "no" }.into(),
        serde_json::Value::Object(fields) => {
            let present = fields.iter().filter(|(_, value)| !value.is_null());
            present
                .map(|(label, value)| format!("{} {}", label.replace('_', " "), plain(value)))
                .collect::<Vec<_>>()
                .join("; ")
        }
        other => other.to_string(),
    }
}

pub fn print_rows(rows: &[Vec<String>]) -> Result<()> {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    print(rows.iter().map(line).collect::<String>())
}
