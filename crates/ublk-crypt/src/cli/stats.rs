//! `stats`.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use clap::Args;
use serde_json::{Value, json};

use super::failure::Result;
use super::output::{print, print_json, print_rows};
use super::status::volume_name;
use crate::daemon::{Name, State, registry};
use crate::volume::{Kind, Totals};

const QUANTILES: [(&str, f64); 3] = [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999)];

#[derive(Args)]
pub struct StatsArgs {
    /// One volume; all by default
    #[arg(value_parser = volume_name)]
    name: Option<Name>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print Prometheus text, whose counters are always totals
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
    /// Keep printing what happened in each interval
    #[arg(long, value_name = "SECONDS", value_parser = interval)]
    interval: Option<Duration>,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.filter(|seconds| !seconds.is_zero()).ok_or("expected a positive number of seconds")
}

#[derive(Clone)]
struct Sample {
    state: State,
    restarts: u64,
    totals: [Totals; Kind::ALL.len()],
}

type Samples = BTreeMap<Name, Sample>;

fn sample(name: Option<&Name>) -> Result<Samples> {
    let volumes = name.map_or_else(registry::all, |name| Ok(vec![registry::get(name)?]))?;
    // One may be closing at this moment.
    let samples = volumes.iter().filter_map(|found| {
        let shared = found.shared().ok()?;
        let sample = Sample {
            state: found.state(),
            restarts: shared.restarts.load(Relaxed),
            totals: shared.totals(),
        };
        Some((found.record.name.clone(), sample))
    });
    Ok(samples.collect())
}

pub fn run(arguments: StatsArgs) -> Result<()> {
    let mut earlier = Samples::new();
    loop {
        let now = sample(arguments.name.as_ref())?;
        let mut recent = now.clone();
        for (sample, then) in
            recent.iter_mut().filter_map(|(name, sample)| Some((sample, earlier.get(name)?)))
        {
            sample.totals =
                std::array::from_fn(|kind| sample.totals[kind].since(&then.totals[kind]));
        }
        if arguments.prometheus {
            print(prometheus(&now))?;
        } else if arguments.json {
            let all: Value = recent.iter().map(as_json).collect();
            print_json(if arguments.name.is_some() { &all[0] } else { &all })?;
        } else {
            table(&recent)?;
        }
        let Some(interval) = arguments.interval else { return Ok(()) };
        std::thread::sleep(interval);
        earlier = now;
    }
}

fn as_json((name, sample): (&Name, &Sample)) -> Value {
    let sum = |field: fn(&Totals) -> u64| sample.totals.iter().map(field).sum::<u64>();
    let mut volume = json!({
        "name": name,
        "state": sample.state.to_string(),
        "restarts": sample.restarts,
        "requests": sum(|totals| totals.requests),
        "errors": sum(|totals| totals.errors),
    });
    for (kind, totals) in Kind::ALL.iter().zip(&sample.totals) {
        let latency = QUANTILES
            .map(|(label, at)| (label, totals.latency(at).map(|time| time.as_nanos() as u64)));
        let [cipher, store] = totals.mean_times().map(|time| Some(time?.as_nanos() as u64));
        volume[kind.name()] = json!({
            "requests": totals.requests,
            "bytes": totals.bytes,
            "errors": totals.errors,
            "in_flight": totals.in_flight,
            "latency_ns": BTreeMap::from(latency),
            "cipher_ns": cipher,
            "store_ns": store,
        });
    }
    volume
}

fn table(samples: &Samples) -> Result<()> {
    let heading =
        "NAME RESTARTS OPERATION REQUESTS BYTES ERRORS P50 P99 P99.9 CIPHER STORE IN-FLIGHT";
    let mut rows = vec![heading.split(' ').map(String::from).collect()];
    let show = |time: Option<Duration>| time.map_or("-".into(), |time| format!("{time:.1?}"));
    for (name, sample) in samples {
        for (kind, totals) in Kind::ALL.iter().zip(&sample.totals) {
            let mut row = vec![name.to_string(), sample.restarts.to_string(), kind.name().into()];
            row.extend(
                [totals.requests, totals.bytes, totals.errors].map(|count| count.to_string()),
            );
            row.extend(QUANTILES.map(|(_, at)| show(totals.latency(at))));
            row.extend(totals.mean_times().map(show));
            row.push(totals.in_flight.to_string());
            rows.push(row);
        }
    }
    print_rows(&rows)
}

/// No character of a [`Name`] needs escaping in a label.
fn prometheus(samples: &Samples) -> String {
    let mut text = String::new();
    let mut family =
        |name: &str, kind: &str, help: &str, series: &dyn Fn(&Sample) -> Vec<(String, String)>| {
            text += &format!("# HELP ublk_crypt_{name} {help}\n# TYPE ublk_crypt_{name} {kind}\n");
            for (volume, sample) in samples {
                for (labels, value) in series(sample) {
                    text += &format!("ublk_crypt_{name}{{volume=\"{volume}\"{labels}}} {value}\n");
                }
            }
        };
    let operation = |kind: &Kind| format!(",operation=\"{}\"", kind.name());
    let per_kind = |field: fn(&Totals) -> u64| {
        move |sample: &Sample| {
            Kind::ALL
                .iter()
                .zip(&sample.totals)
                .map(|(kind, totals)| (operation(kind), field(totals).to_string()))
                .collect()
        }
    };
    family("active", "gauge", "1 if the volume is serving and supervised.", &|it| {
        vec![(String::new(), u8::from(it.state == State::Active).to_string())]
    });
    family("restarts_total", "counter", "Servers that died.", &|it| {
        vec![(String::new(), it.restarts.to_string())]
    });
    family("requests_total", "counter", "Requests completed.", &per_kind(|totals| totals.requests));
    family(
        "bytes_total",
        "counter",
        "Bytes of requests that succeeded.",
        &per_kind(|totals| totals.bytes),
    );
    family("errors_total", "counter", "Requests that failed.", &per_kind(|totals| totals.errors));
    family("in_flight", "gauge", "Requests being served.", &per_kind(|totals| totals.in_flight));
    for (index, place) in ["cipher", "store"].into_iter().enumerate() {
        let help = format!("Time that requests spent in the {place}, estimated from a sample.");
        family(&format!("{place}_seconds_total"), "counter", &help, &|sample| {
            let total = |totals: &Totals| totals.estimated_times()[index].as_secs_f64().to_string();
            Kind::ALL.iter().map(operation).zip(sample.totals.iter().map(total)).collect()
        });
    }
    family(
        "latency_seconds",
        "summary",
        "Time in the server, sampled, since the volume was opened.",
        &|sample| {
            let quantiles = Kind::ALL.iter().zip(&sample.totals).flat_map(|(kind, totals)| {
                QUANTILES.map(|(_, at)| {
                    Some((
                        format!("{},quantile=\"{at}\"", operation(kind)),
                        totals.latency(at)?.as_secs_f64().to_string(),
                    ))
                })
            });
            quantiles.flatten().collect()
        },
    );
    text
}
