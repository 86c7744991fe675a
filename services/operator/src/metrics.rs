//! The operator's metrics. No label contains a job's name or an error's text.

use crate::resource::{CollectiveJob, Phase};
use kube::runtime::reflector::Store;
use prometheus_client::encoding::text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

#[derive(Clone)]
pub struct Metrics {
    pub leader: Gauge,
    pub seconds: Histogram,
    pub errors: Counter,
}

impl Metrics {
    pub fn new() -> Self {
        let seconds = Histogram::new(exponential_buckets(0.01, 3.0, 8));
        Self { leader: Gauge::default(), seconds, errors: Counter::default() }
    }

    pub fn page(&self, jobs: &Store<CollectiveJob>) -> Option<String> {
        let jobs = jobs.state();
        let by_phase = Family::<_, Gauge>::default();
        for phase in Phase::ALL {
            let statuses = jobs.iter().filter_map(|job| job.status.as_ref());
            let count = statuses.filter(|status| status.phase == phase).count();
            by_phase.get_or_create(&[("phase", format!("{phase:?}"))]).set(count as i64);
        }
        let mut registry = Registry::with_prefix("allrail_operator");
        registry.register("leader", "1 on the replica that acts", self.leader.clone());
        registry.register("jobs", "The jobs that the leader knows of", by_phase);
        registry.register("reconcile_seconds", "How long a round takes", self.seconds.clone());
        registry.register("reconcile_errors", "The rounds that failed", self.errors.clone());
        let mut page = String::new();
        text::encode(&mut page, &registry).ok().map(|()| page)
    }
}
