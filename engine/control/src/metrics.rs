//! The process's Prometheus metrics.

use std::sync::LazyLock;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::{Control, Phase};

type Labels = Vec<(&'static str, String)>;

struct Metrics {
    phases: Family<Labels, Histogram>,
    lookups: Family<Labels, Counter>,
    requests: Family<Labels, Counter>,
    deaths: Counter,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    phases: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 2.0, 17))),
    lookups: Family::default(),
    requests: Family::default(),
    deaths: Counter::default(),
});

pub(crate) fn phase_ended(phase: &Phase) {
    METRICS
        .phases
        .get_or_create(&vec![("phase", phase.state.to_string())])
        .observe(phase.seconds);
}

pub(crate) fn sandbox_died() {
    METRICS.deaths.inc();
}

/// `cache` is `pool`, `step` or `signer`.
pub fn looked_up(cache: &str, hit: bool) {
    let labels = vec![
        ("cache", cache.to_owned()),
        ("outcome", if hit { "hit" } else { "miss" }.to_owned()),
    ];
    METRICS.lookups.get_or_create(&labels).inc();
}

pub fn answered(status: u16) {
    METRICS
        .requests
        .get_or_create(&vec![("status", status.to_string())])
        .inc();
}

impl Control {
    /// Every project's, as OpenMetrics text.
    pub fn encode_metrics(&self) -> String {
        let sandboxes = Family::<Labels, Gauge>::default();
        let spares = Family::<Labels, Gauge>::default();
        for sandbox in self.sandboxes.all() {
            let labels = vec![
                ("project", sandbox.project.to_string()),
                ("state", sandbox.state().to_string()),
            ];
            sandboxes.get_or_create(&labels).inc();
        }
        for project in self.names.projects() {
            for pool in self.pools.statuses(&project) {
                spares
                    .get_or_create(&vec![("project", project.to_string()), ("pool", pool.name)])
                    .set(pool.ready as i64);
            }
        }
        let waiting = Gauge::<i64>::default();
        waiting.set(self.queues.waiting() as i64);

        let mut registry = Registry::with_prefix("aenv");
        registry.register(
            "sandboxes",
            "Sandboxes that have been handed out",
            sandboxes,
        );
        registry.register("pool_ready", "Warm sandboxes in each pool", spares);
        registry.register(
            "waiting_starts",
            "Starts that are waiting for their turn, or for room",
            waiting,
        );
        registry.register(
            "phase_seconds",
            "How long sandboxes took over each phase",
            METRICS.phases.clone(),
        );
        registry.register(
            "lookups",
            "Hits and misses of warm sandboxes, cached steps and signed URLs",
            METRICS.lookups.clone(),
        );
        registry.register(
            "requests",
            "Answers of the API, apart from the proxy",
            METRICS.requests.clone(),
        );
        registry.register(
            "deaths",
            "Sandboxes that stopped without being asked to",
            METRICS.deaths.clone(),
        );
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        text
    }
}
