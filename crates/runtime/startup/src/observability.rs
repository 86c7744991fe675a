//! Makes a starting rank visible: to traces, to `allrail status` and to Prometheus.

use crate::Startup;
use allrail_proto::{Contact, Epoch, Placement, View};
use allrail_status::{JobFile, RankAddress};
use allrail_telemetry::context;
use allrail_types::{Error, Result};
use tracing::{Span, info_span};

/// The seed from which the id of start-up's trace is derived. An epoch's trace adds the epoch.
const STARTUP_SEED: u64 = 0;

impl Startup {
    /// Runs `make` with the subscriber that the actors have.
    fn span(&self, make: impl FnOnce() -> Span) -> Span {
        match &self.node.exporter {
            Some(exporter) => tracing::dispatcher::with_default(&exporter.dispatch(), make),
            None => make(),
        }
    }

    /// Makes the span of all phases after admission, which is in one trace with the other ranks'
    /// spans.
    pub(super) fn new_startup_span(&self) -> Span {
        let rank = self.config.rank;
        let caller = self.node.actors.data_plane.recorder().caller();
        let span = || info_span!(parent: None, "allrail.startup", allrail.rank = rank as i64);
        self.span(|| context::join_shared_trace(span(), STARTUP_SEED, caller))
    }

    /// Makes the span of all phases in which an elastic job's `epoch` forms, also in a shared
    /// trace.
    pub(super) fn new_regroup_span(&self, epoch: &Epoch) -> Span {
        let caller = self.node.actors.data_plane.recorder().caller();
        let span = || {
            info_span!(
                parent: None,
                "allrail.regroup",
                allrail.rank = self.config.rank as i64,
                allrail.name = self.config.name,
                allrail.epoch = i64::from(epoch.number),
                allrail.step = epoch.step as i64,
                allrail.group_size = epoch.seats.len() as i64,
                allrail.cause = epoch.cause.as_ref().map(|cause| &cause.message),
                otel.status_description = tracing::field::Empty,
            )
        };
        self.span(|| {
            context::join_shared_trace(span(), STARTUP_SEED + u64::from(epoch.number), caller)
        })
    }

    /// Ends the previous phase's span, and begins `phase` in the log and in the trace.
    pub(super) fn begin(&mut self, phase: &'static str) {
        self.reporter.begin(phase);
        self.trace(phase);
    }

    pub(super) fn trace(&mut self, phase: &str) {
        let name = format!("allrail.startup.{phase}");
        let rank = self.config.rank as i64;
        let span =
            || info_span!(parent: None, "allrail.phase", otel.name = name, allrail.rank = rank);
        self.phase_span = context::with_parent(self.span(span), &self.startup_span);
    }

    /// Tells the span exporter the job's id and the rails' names.
    pub(super) fn set_traced_job(&self) {
        let names = &self.node.actors.data_plane.rail_names;
        self.node.exporter.iter().for_each(|exporter| exporter.set_job(self.view.job, names));
    }

    /// Publishes the job file, through which `allrail status` finds the members.
    pub(super) fn publish_members(&self, view: &View) {
        let node = &self.node;
        let address = |(member, (addresses, incarnation)): (&Contact, &(Vec<_>, _))| RankAddress {
            host: member.host.clone(),
            addresses: addresses.clone(),
            incarnation: *incarnation,
        };
        let ranks = view.members.iter().zip(node.peers.contacts().iter()).map(address).collect();
        let mut file = JobFile::new(
            format!("{:016x}", view.job),
            &node.token,
            self.config.tls.as_deref(),
            ranks,
        );
        file.coordinator = node.actors.is_elastic.then(|| self.config.coordinator.clone());
        file.names = self.names().table();
        node.inspector.admitted(view.epoch, &file);
    }

    /// Serves metrics, if the settings ask for that. The ranks of one host take consecutive ports.
    pub(super) fn serve_metrics(&self, all: &[Placement]) -> Result<()> {
        let Some(mut address) = self.config.metrics_address()? else { return Ok(()) };
        let earlier =
            all[..self.config.rank].iter().filter(|other| other.host == all[self.config.rank].host);
        if address.port() != 0 {
            // Seats are reused in any order, so a member of an elastic job takes the first free port.
            let is_free = |&step: &usize| {
                let port = u16::try_from(usize::from(address.port()) + step);
                port.is_ok_and(|port| allrail_grpc::listen((address.ip(), port).into()).is_ok())
            };
            let count = earlier.count();
            let is_elastic = self.node.actors.is_elastic;
            let free =
                is_elastic.then(|| (count..all.len()).chain(0..count).find(is_free)).flatten();
            let port = u16::try_from(usize::from(address.port()) + free.unwrap_or(count));
            address.set_port(port.map_err(|_| {
                Error::invalid("ALLRAIL_METRICS leaves too few ports for this host's ranks")
            })?);
        }
        let cannot = move |cause| Error::system(format_args!("serve metrics on {address}"), cause);
        let listener = allrail_grpc::listen(address).map_err(cannot)?;
        let inspector = self.node.inspector.clone();
        address.set_port(listener.local_addr().map_err(cannot)?.port());
        self.reporter
            .notice(&format!("metrics of {} at http://{address}/metrics", self.own_name()));
        self.node.control.run(async move || {
            allrail_status::inspector::serve_metrics(listener, inspector).map_err(cannot)
        })
    }
}
