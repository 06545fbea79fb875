//! Prometheus metrics. Those of volumes are read from their own counters, so they outlast the driver.

use std::sync::atomic::AtomicI64;
use std::time::Duration;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tonic::Code;
use ublk_crypt::volume::Kind;

use crate::driver::Driver;
use crate::error::Result;
use crate::health::trouble;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    calls: Family<Labels, Histogram>,
}

impl Metrics {
    pub fn new() -> Self {
        Self {
            calls: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.001, 4.0, 10))
            }),
        }
    }

    pub fn count_call(&self, method: &str, code: Code, took: Duration) {
        let labels = vec![("method", method.to_owned()), ("code", format!("{code:?}"))];
        self.calls.get_or_create(&labels).observe(took.as_secs_f64());
    }

    pub fn render(&self, driver: &Driver) -> Result<String> {
        let [requests, bytes, errors]: [Family<Labels, Counter>; 3] = Default::default();
        let [size, healthy]: [Family<Labels, Gauge>; 2] = Default::default();
        for (id, volume) in driver.open_volumes()? {
            let labels = vec![("volume", id.to_string())];
            size.get_or_create(&labels).set(volume.size() as i64);
            healthy.get_or_create(&labels).set(trouble(&volume).is_none().into());
            let totals = volume.shared().into_iter().flat_map(|shared| shared.totals());
            for (kind, totals) in Kind::ALL.iter().zip(totals) {
                let labels = [&labels[..], &[("op", kind.name().to_owned())]].concat();
                requests.get_or_create(&labels).inc_by(totals.requests);
                bytes.get_or_create(&labels).inc_by(totals.bytes);
                errors.get_or_create(&labels).inc_by(totals.errors);
            }
        }
        let capacity = Gauge::<i64, AtomicI64>::default();
        capacity.set(driver.capacity()? as i64);

        let mut registry = Registry::with_prefix("ublk_crypt");
        registry.register("csi_call_seconds", "How long CSI calls took", self.calls.clone());
        registry.register("capacity_bytes", "The largest volume that would fit", capacity);
        registry.register("volume_size_bytes", "The size of each unlocked volume", size);
        registry.register(
            "volume_healthy",
            "0 if I/O waits or fails, or the keeper has died",
            healthy,
        );
        registry.register("volume_requests", "Requests completed since it was unlocked", requests);
        registry.register("volume_bytes", "The length of those that succeeded", bytes);
        registry.register("volume_errors", "Those that failed", errors);
        let mut text = String::new();
        encode(&mut text, &registry).map_err(std::io::Error::other)?;
        Ok(text)
    }
}
