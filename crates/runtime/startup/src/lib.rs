//! The phases of start-up: admit, discover, agree, connect and, if asked, probe.
//!
//! A [`Startup`] takes one rank through them, and leaves a [`Node`], which runs that rank's actors.

mod addresses;
mod admission;
mod connect;
mod elastic;
mod node;
mod observability;
mod pipeline;
mod placement;
mod ports;
mod profile;
mod progress;
mod rails;
mod rdma;
mod relay;
mod shrink;
mod survey;
mod threads;
mod tuning;

use addresses::{Addresses, embeds_coordinator};
pub use admission::{SharedCoordinator, assign_ranks};
pub use node::Node;
pub use progress::announce;
use progress::log_without_blocking;
use rails::{OpenedRails, RailPlan};
pub use rdma::explain as explain_registration;

use allrail_barrier::BarrierCall;
use allrail_group::{Actors, Agreement, RawGroup, ask};
use allrail_grpc::Access;
use allrail_membership::{Exchange, Introduce, Join};
use allrail_profile::Profile;
use allrail_proto::{Introduction, Placement, Terms, View};
use allrail_rail::{DialError, Rail};
use allrail_settings::{Config, Settings};
use allrail_topology::Survey;
use allrail_types::{Error, ErrorKind, GroupId, Member, MemberNames, Result, count};
use progress::Reporter;
use std::collections::{BTreeSet, HashMap};
use tracing::{Instrument, Span};

/// A rank that has been admitted, but is not yet connected. A member of an elastic job keeps its
/// `Startup`, and uses it again for each new epoch.
pub struct Startup {
    config: Config,
    /// The span of the current phase. Both spans are dropped before `node`, which has their
    /// exporter.
    phase_span: Span,
    /// The span of all phases after admission.
    startup_span: Span,
    node: Node,
    view: View,
    /// The seat of each rank that takes part in the rounds.
    seats: Vec<Member>,
    /// How many members the launcher of an elastic job has started.
    expected_members: usize,
    /// Whether an earlier epoch has completed the discover phase.
    has_discovered: bool,
    /// Whether an earlier epoch has started the rails' actors.
    has_listened: bool,
    /// The outcome of each cable that has been tried, by rail, peer's incarnation and endpoint.
    cable_outcomes: HashMap<(u32, u64, String), Result<(), DialError>>,
    /// How many processors the members have between them, if they are on one host.
    shared_cores: Option<u32>,
    profile: Option<Profile>,
    reporter: Reporter,
}

impl Startup {
    fn new(config: Config, node: Node, profile: Option<Profile>, reporter: Reporter) -> Self {
        Self {
            seats: (0..config.world_size as Member).collect(),
            config,
            phase_span: Span::none(),
            startup_span: Span::none(),
            node,
            view: View::default(),
            expected_members: 0,
            has_discovered: false,
            has_listened: false,
            cable_outcomes: HashMap::new(),
            shared_cores: None,
            profile,
            reporter,
        }
    }

    /// The settings, as resolved.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// This rank's actors.
    pub fn actors(&self) -> &Actors {
        &self.node.actors
    }

    fn names(&self) -> &MemberNames {
        &self.node.actors.data_plane.names
    }

    fn own_name(&self) -> String {
        self.names().one(self.config.rank as Member)
    }

    /// Returns once every rank has been admitted. `custom` has the user's own rails.
    pub fn admit(settings: Settings, custom: Vec<Box<dyn Rail>>) -> Result<Self> {
        let environment = allrail_settings::environment();
        let config = Config::resolve(settings, &environment)?;
        rdma::check(&config)?;
        let stored = profile::check(&config)?;
        let access = Access::from_settings(&config.token, config.tls.as_deref(), config.insecure)?;
        let mut reporter = Reporter::new(&config);
        reporter.warn_of_unknown_variables();
        reporter.begin("admit");
        let addresses = Addresses::find(&config, embeds_coordinator(&config), &mut reporter)?;
        let plan = RailPlan::new(&config, &addresses, custom)?;
        let profile = stored.map(|file| file.fit(config.rank, &plan.names(&config))).transpose()?;
        let node = Node::start(&config, access, addresses, plan, None)?;
        let mut startup = Self::new(config, node, profile, reporter);
        startup.trace("admit");
        let timeout = startup.config.startup_timeout;
        startup.view = startup.run(ask(&startup.actors().membership, Join(timeout)))??;
        startup.phase_span = Span::none();
        startup.set_traced_job();
        if !startup.view.members.is_empty() {
            startup.ensure_contacts()?;
        }
        startup.reporter.end(&count(startup.config.world_size, "rank"));
        Ok(startup)
    }

    /// Gets the other ranks' addresses, unless they are known. In a large job, the coordinator
    /// sends them only on request.
    fn ensure_contacts(&self) -> Result<()> {
        if self.node.peers.contacts().is_empty() {
            self.set_contacts(self.view.clone())
        } else {
            Ok(())
        }
    }

    /// Gives the addresses in `view` to the membership actor, which fetches them if `view` has
    /// none. Then publishes the job file.
    fn set_contacts(&self, view: View) -> Result<()> {
        let task = ask(&self.actors().membership, Introduce(view, self.config.startup_timeout));
        let view = self.node.control.run_watched(task, allrail_actor::interrupted)?;
        view.map(|view| self.publish_members(&view))
    }

    /// Begins an agreement of all ranks that is called `name`.
    pub fn agreement(&self, name: &str) -> Agreement {
        // Connecting would fail in the same way. Aborting now makes the agreement return the error.
        let _ = self.ensure_contacts().map_err(|error| self.actors().data_plane.abort(error));
        let epoch = self.view.epoch;
        let members = self.seats.clone();
        let name = name.to_owned();
        let barrier_call = BarrierCall {
            group: GroupId::WORLD,
            epoch,
            members,
            name,
            value: Vec::new(),
            timeout: None,
        };
        Agreement::new(self.actors().clone(), barrier_call)
    }

    /// Runs the remaining phases. Returns the running rank, and the group of all ranks.
    pub fn connect(mut self) -> Result<(Node, RawGroup)> {
        self.startup_span = self.new_startup_span();
        let world =
            self.phases().inspect_err(|error| self.node.actors.data_plane.abort(error.clone()))?;
        self.node.topology = Some(world.topology().clone());
        self.node.inspector.set_ready();
        Ok((self.node, world))
    }

    fn phases(&mut self) -> Result<RawGroup> {
        self.ensure_contacts()?;
        let (all, cores) = self.discover(None)?;
        self.agree()?;
        self.begin("connect");
        self.listen(cores)?;
        let topology = self
            .survey_cables(Survey::new(all, self.names().clone()), self.config.startup_timeout)?;
        self.set_paths(&topology)?;
        let world = RawGroup::new(
            self.actors().clone(),
            topology,
            (GroupId::WORLD, self.view.epoch),
            self.config.rank,
            self.seats.clone(),
        );
        let rails = self.open_links(&world)?;
        if self.config.probe {
            self.probe(&world)?;
        }
        self.reporter.ready(self.config.world_size, &rails);
        Ok(world)
    }

    /// The discover phase. Returns every member's placement by seat, and how many cores this rank
    /// has to itself.
    fn discover(&mut self, introduction: Option<Introduction>) -> Result<(Vec<Placement>, usize)> {
        self.begin("discover");
        let mut own = Placement { introduction, ..placement::own(self.node.rails.offers.clone()) };
        own.without_rdma.clone_from(&self.node.rails.rdma.why_none);
        let all = self.exchange(&own, "started to connect")?;
        let name = |(seat, placement): (_, &Placement)| {
            Some((seat, placement.introduction.as_ref()?.name.clone()))
        };
        self.names().update((0..).zip(&all).filter_map(name));
        if let Some(&seat) = self.seats.iter().find(|&&seat| all[seat as usize].host.is_empty()) {
            return Err(self.names().violation(seat, "it has no host"));
        }
        if !std::mem::replace(&mut self.has_discovered, true) {
            self.warn_of_rdma(&own, &all);
            if let Err(error) = self.serve_metrics(&all) {
                self.reporter
                    .warn(&format!("{} goes on without metrics: {error}", self.own_name()));
            }
        }
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let members: Vec<_> = self.seats.iter().map(|&seat| &all[seat as usize]).collect();
        self.shared_cores = placement::shared_cores(&members);
        let hosts: BTreeSet<_> = members.iter().map(|member| &member.host).collect();
        self.reporter.end(&count(hosts.len(), "host"));
        let cores = placement::own_cores(&own, &all, cores);
        Ok((all, cores))
    }

    fn warn_of_rdma(&self, own: &Placement, all: &[Placement]) {
        let warning = rdma::warning(self.names(), all, self.config.transport);
        warning.into_iter().for_each(|warning| self.reporter.notice(&warning));
        if !self.node.rails.rdma.left_out.is_empty()
            && all.iter().position(|other| other.host == own.host) == Some(self.config.rank)
        {
            self.reporter.warn(&format!(
                "{} leaves RDMA ports out: {}",
                self.own_name(),
                self.node.rails.rdma.left_out
            ));
        }
    }

    /// The agree phase: checks the settings that must be the same on all ranks.
    fn agree(&mut self) -> Result<()> {
        self.begin("agree");
        let all = self.exchange(&Terms { settings: self.terms() }, "got to comparing settings")?;
        let variables: BTreeSet<_> = all.iter().flat_map(|terms| terms.settings.keys()).collect();
        for variable in &variables {
            let value = |terms: &Terms| {
                format!("set {}", terms.settings.get(*variable).map_or("nothing", String::as_str))
            };
            let values: Vec<_> = all.iter().map(value).collect();
            if let Some((odd, text)) =
                self.names().differences((0..).zip(values.iter().map(String::as_str)))
            {
                return Err(Error::blaming(
                    ErrorKind::Mismatch,
                    &odd,
                    format!("{variable} must be the same on all ranks: {text}"),
                ));
            }
        }
        self.reporter.end(&count(variables.len(), "setting"));
        Ok(())
    }

    /// Sends `own` to all ranks through the coordinator, and returns their values by seat. A vacant
    /// seat gets the default value. A timeout's message says that the missing ranks never did
    /// `task`.
    fn exchange<M: prost::Message + Default>(
        &mut self,
        own: &M,
        task: &'static str,
    ) -> Result<Vec<M>> {
        let exchange = Exchange {
            epoch: self.view.epoch,
            value: own.encode_to_vec(),
            task,
            timeout: self.config.startup_timeout,
        };
        let values = self.run(ask(&self.actors().membership, exchange))??;
        if values.len() != self.seats.len() {
            return Err(Error::new(
                ErrorKind::Protocol,
                "the coordinator's answer does not fit this job",
            ));
        }
        let mut all = Vec::from_iter((0..self.config.world_size).map(|_| M::default()));
        for (&seat, value) in self.seats.iter().zip(values) {
            all[seat as usize] =
                M::decode(&value[..]).map_err(|cause| self.names().violation(seat, cause))?;
        }
        Ok(all)
    }

    /// Runs `task` on the control thread. A long wait is reported under `phase`, but its end is
    /// not.
    pub fn wait<T: Send + 'static>(
        &mut self,
        phase: &'static str,
        task: impl AsyncFnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.reporter.begin(phase);
        let outcome = self.run(task);
        self.reporter.clear();
        outcome
    }

    /// Runs `task` on the control thread. The calling thread writes the progress, since standard
    /// error may block and heartbeats must not.
    fn run<T: Send + 'static>(
        &mut self,
        task: impl AsyncFnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let phase = self.phase_span.clone();
        let Self { node, reporter, .. } = self;
        node.waiting.mark_unchanged();
        let traced = async move || task().instrument(phase).await;
        let mut waiting = String::new();
        node.control.run_watched(traced, || {
            if node.waiting.has_changed().unwrap_or(false) {
                waiting.clone_from(&node.waiting.borrow_and_update());
            }
            reporter.waiting(&waiting);
            allrail_actor::interrupted()
        })
    }
}
