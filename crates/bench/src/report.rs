//! Samples, their summary, and the targets that they are held to.

use std::fmt::Write;
use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{Settings, chart, host};

/// The metrics of a race between disks.
pub const DISK_METRICS: &[&str] =
    &["requests/s", "MB/s", "p50 us", "p99 us", "p99.9 us", "CPU us/request"];

pub const P99: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Summary {
    /// Higher is better, and noise only ever lowers a sample.
    Highest,
    /// Higher is better.
    Median,
    /// Lower is better.
    MedianTime,
}

pub struct Side {
    pub name: String,
    /// One value for each metric, in each round.
    samples: Vec<Vec<f64>>,
}

/// `side` should beat, by `target`, the best side whose name starts with `peer`.
struct Comparison {
    /// Any but the first is a time.
    metric: usize,
    side: &'static str,
    peer: &'static str,
    target: Option<f64>,
}

pub struct Case {
    pub name: String,
    pub sides: Vec<Side>,
    comparisons: Vec<Comparison>,
}

pub struct Report {
    /// The stem of its files.
    pub name: String,
    pub title: String,
    /// The first is the one that sides are compared on.
    pub metrics: Vec<String>,
    pub facts: Vec<(String, String)>,
    pub cases: Vec<Case>,
    summary: Summary,
}

impl Report {
    pub fn new(
        name: impl Into<String>,
        title: impl Into<String>,
        metrics: &[&str],
        summary: Summary,
    ) -> Self {
        let metrics = metrics.iter().map(|&metric| metric.into()).collect();
        Self {
            name: name.into(),
            title: title.into(),
            metrics,
            facts: host::describe(),
            cases: Vec::new(),
            summary,
        }
    }

    pub fn note(&mut self, subject: &str, fact: Option<String>) {
        self.facts.extend(fact.map(|fact| (subject.to_owned(), fact)));
    }

    fn case(&mut self, name: &str) -> &mut Case {
        let index = self.cases.iter().position(|case| case.name == name).unwrap_or_else(|| {
            self.cases.push(Case { name: name.into(), sides: Vec::new(), comparisons: Vec::new() });
            self.cases.len() - 1
        });
        &mut self.cases[index]
    }

    pub fn record(&mut self, case: &str, side: &str, sample: Vec<f64>) {
        let sides = &mut self.case(case).sides;
        match sides.iter_mut().find(|known| known.name == side) {
            Some(known) => known.samples.push(sample),
            None => sides.push(Side { name: side.into(), samples: vec![sample] }),
        }
    }

    pub fn compare(
        &mut self,
        case: &str,
        side: &'static str,
        peer: &'static str,
        target: Option<f64>,
    ) {
        self.compare_time(case, 0, side, peer, target);
    }

    pub fn compare_time(
        &mut self,
        case: &str,
        metric: usize,
        side: &'static str,
        peer: &'static str,
        target: Option<f64>,
    ) {
        self.case(case).comparisons.push(Comparison { metric, side, peer, target });
    }

    fn sorted(side: &Side, metric: usize) -> Vec<f64> {
        let mut values: Vec<_> = side.samples.iter().map(|sample| sample[metric]).collect();
        values.sort_by(f64::total_cmp);
        values
    }

    pub fn value(&self, side: &Side, metric: usize) -> f64 {
        let values = Self::sorted(side, metric);
        match self.summary {
            Summary::Highest => values[values.len() - 1],
            _ => (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0,
        }
    }

    /// The range of the rounds, as a percentage of their summary.
    fn spread(&self, side: &Side) -> f64 {
        let values = Self::sorted(side, 0);
        100.0 * (values[values.len() - 1] - values[0]) / self.value(side, 0)
    }

    fn ratio(&self, case: &Case, comparison: &Comparison) -> Option<f64> {
        let is_time = comparison.metric > 0 || self.summary == Summary::MedianTime;
        let speed =
            |side: &Side| self.value(side, comparison.metric).powi(if is_time { -1 } else { 1 });
        let peers = case.sides.iter().filter(|side| side.name.starts_with(comparison.peer));
        Some(
            speed(case.sides.iter().find(|side| side.name == comparison.side)?)
                / peers.map(speed).reduce(f64::max)?,
        )
    }

    fn verdicts(&self, case: &Case) -> String {
        let verdict = |comparison: &Comparison| {
            let (ratio, Comparison { metric, side, peer, target }) =
                (self.ratio(case, comparison)?, comparison);
            let goal = target.map(|target| {
                format!(" ({} {target}x)", if ratio >= target { "meets" } else { "MISSES" })
            });
            let on =
                if *metric > 0 { format!(" in {}", self.metrics[*metric]) } else { String::new() };
            Some(format!("{side} is {ratio:.2}x {peer}{on}{}", goal.unwrap_or_default()))
        };
        case.comparisons.iter().filter_map(verdict).collect::<Vec<_>>().join("; ")
    }

    fn table(&self) -> Result<String> {
        let mut text = format!("{}\n", self.title);
        for (subject, fact) in &self.facts {
            writeln!(text, "  {subject}: {fact}")?;
        }
        let number = |value: f64| match value.is_nan() {
            true => format!("{:>15}", "-"),
            false => format!("{value:>15.*}", if value < 1000.0 { 2 } else { 0 }),
        };
        let width = self.cases.iter().map(|case| case.name.len()).max().unwrap_or(0).max(30);
        if let [metric] = &self.metrics[..] {
            let mut columns: Vec<&str> = Vec::new();
            for side in self.cases.iter().flat_map(|case| &case.sides) {
                columns.extend((!columns.contains(&&*side.name)).then_some(&*side.name));
            }
            writeln!(
                text,
                "\n{metric:width$}{}",
                columns.iter().map(|name| format!("{name:>15}")).collect::<String>()
            )?;
            for case in &self.cases {
                let find = |name: &&str| case.sides.iter().find(|side| side.name == *name);
                let cells = columns
                    .iter()
                    .map(|name| number(find(name).map_or(f64::NAN, |side| self.value(side, 0))));
                writeln!(
                    text,
                    "{:width$}{}  {}",
                    case.name,
                    cells.collect::<String>(),
                    self.verdicts(case)
                )?;
            }
            return Ok(text);
        }
        let heading: String = self.metrics.iter().map(|metric| format!("{metric:>15}")).collect();
        for case in &self.cases {
            writeln!(text, "\n{:width$}{heading}  spread", case.name)?;
            for side in &case.sides {
                let cells: String = (0..self.metrics.len())
                    .map(|metric| number(self.value(side, metric)))
                    .collect();
                writeln!(
                    text,
                    "{:width$}{cells}{:>7.0}%",
                    format!("  {}", side.name),
                    self.spread(side)
                )?;
            }
            writeln!(text, "  {}", self.verdicts(case))?;
        }
        Ok(text)
    }

    fn json(&self) -> Value {
        let side = |side: &Side| {
            let values = self
                .metrics
                .iter()
                .enumerate()
                .map(|(index, name)| (name.clone(), json!(self.value(side, index))));
            json!({ "name": side.name, "summary": Value::Object(values.collect()), "spread_percent": self.spread(side), "rounds": side.samples })
        };
        let case = |case: &Case| {
            let comparison = |it: &Comparison| json!({ "side": it.side, "peer": it.peer, "metric": self.metrics[it.metric], "ratio": self.ratio(case, it), "target": it.target });
            json!({
                "name": case.name,
                "sides": case.sides.iter().map(side).collect::<Value>(),
                "comparisons": case.comparisons.iter().map(comparison).collect::<Value>(),
            })
        };
        let facts = Value::Object(
            self.facts.iter().map(|(subject, fact)| (subject.clone(), json!(fact))).collect(),
        );
        json!({ "title": self.title, "facts": facts, "metrics": self.metrics, "cases": self.cases.iter().map(case).collect::<Value>() })
    }

    pub fn publish(&self, settings: &Settings) -> Result<()> {
        let has_figures = !self.cases.is_empty() || settings.only.iter().any(|it| it == "memory");
        ensure!(has_figures, "no case matches --only");
        let (table, json) = (self.table()?, format!("{:#}\n", self.json()));
        let file = |ending: &str| settings.out.join(format!("{}{ending}", self.name));
        fs::write(file(".txt"), &table)?;
        fs::write(file(".json"), &json)?;
        if self.metrics.len() == DISK_METRICS.len() {
            chart::draw(self, &[0], &file("-throughput.svg"))?;
            chart::draw(self, &[2, 3, 4], &file("-latency.svg"))?;
        }
        print!("{}", if settings.json { json } else { table });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_side_is_held_to_the_best_of_its_peers() {
        for (summary, verdict) in [
            (Summary::Median, "ours is 2.00x peer (meets 2x)"),
            (Summary::Highest, "ours is 5.00x peer (meets 2x)"),
            (Summary::MedianTime, "ours is 0.25x peer (MISSES 2x)"),
        ] {
            let mut report = Report::new("", "", &["speed"], summary);
            for (side, value) in
                [("ours", 3.0), ("ours", 10.0), ("ours", 4.0), ("peer a", 1.0), ("peer b", 2.0)]
            {
                report.record("case", side, vec![value]);
            }
            report.compare("case", "ours", "peer", Some(2.0));
            assert_eq!(report.verdicts(&report.cases[0]), verdict);
        }
    }
}
