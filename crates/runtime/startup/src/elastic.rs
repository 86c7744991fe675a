//! Start-up in an elastic job: a member takes a seat once, and connects anew in every epoch.

use crate::progress::Reporter;
use crate::{Addresses, Node, RailPlan, Startup, admission, rdma};
use allrail_actor::ActorThread;
use allrail_group::{RawGroup, ask};
use allrail_grpc::Access;
use allrail_membership::{Join, Retire, displaced};
use allrail_proto::introduction::Holding;
use allrail_proto::{Application, Epoch, Hello, Introduction, View};
use allrail_settings::Config;
use allrail_topology::Survey;
use allrail_types::{Backoff, Error, GroupId, Member, Result, count};
use allrail_wire::PROTOCOL_VERSION;
use std::time::Duration;
use tracing::Span;

/// The longest pause between checks of whether the previous epoch's calls have ended.
const MAX_PAUSE: Duration = Duration::from_millis(20);

impl Startup {
    /// Returns once this process has a seat. The first epoch waits a little for `expected` members.
    pub fn take_seat(mut config: Config, expected: usize) -> Result<Self> {
        rdma::check(&config)?;
        if config.name.is_empty() {
            let (host, pod) = allrail_telemetry::place();
            config.name = format!(
                "{}-{:08x}",
                pod.unwrap_or(host),
                u32::from_le_bytes(allrail_wire::random()?)
            );
        }
        let access = Access::from_settings(&config.token, config.tls.as_deref(), config.insecure)?;
        let application = Application {
            name: config.name.clone(),
            min_size: config.min_size as u32,
            expected_size: expected as u32,
            terms: config.terms(),
            ..Application::default()
        };
        let hello = Hello {
            protocol_version: PROTOCOL_VERSION,
            world_size: config.world_size as u32,
            heartbeat_timeout_ms: config.heartbeat_timeout.time.as_millis() as u64,
            job_name: config.job.clone(),
            application: Some(application.clone()),
            ..Hello::default()
        };
        Reporter::for_member(&config).warn_of_unknown_variables();
        loop {
            let mut reporter = Reporter::for_member(&config);
            reporter.begin("admit");
            let addresses = Addresses::find(&config, false, &mut reporter)?;
            let thread = ActorThread::start("host", None)?;
            let hello = hello.clone();
            let reserve = async move |mut client: admission::Client, _| client.reserve(hello).await;
            let request = admission::CoordinatorRequest {
                config: &config,
                access: &access,
                address: addresses.coordinator,
                thread: &thread,
            };
            let seat = request.run(&mut reporter, "waiting for a seat", || Ok(()), reserve)?.number
                as usize;
            if seat >= config.world_size {
                return Err(Error::system(
                    "take a seat",
                    "the coordinator has named one that does not exist",
                ));
            }
            config.rank = seat;
            let plan = RailPlan::new(&config, &addresses, Vec::new())?;
            let node =
                Node::start(&config, access.clone(), addresses, plan, Some(application.clone()))?;
            let mut startup = Self::new(config.clone(), node, None, reporter);
            startup.expected_members = expected;
            let membership = startup.actors().membership.clone();
            let timeout = config.startup_timeout;
            startup.node.inspector.retire_at_sigterm(move || membership.do_send(Retire));
            match startup.run(ask(&startup.actors().membership, Join(timeout))).flatten() {
                Err(error) if error == displaced() => {}
                outcome => return outcome.map(|_| startup),
            }
        }
    }

    /// Starts over, for a process that lost its seat before it became a member.
    pub fn take_new_seat(&self) -> Result<Self> {
        Self::take_seat(self.config.clone(), self.expected_members)
    }

    /// Connects the members of `epoch`, and returns their group. `members` is filled in by rank as
    /// soon as they are known, even if connecting then fails.
    pub fn regroup(
        &mut self,
        job: u64,
        epoch: &Epoch,
        own: Introduction,
        members: &mut Vec<Introduction>,
    ) -> Result<RawGroup> {
        self.view = View { job, epoch: epoch.number, members: Vec::new() };
        self.seats = epoch.seats.clone();
        self.set_traced_job();
        self.startup_span = self.new_regroup_span(epoch);
        let group = self.form_epoch(own, members);
        if let Err(error) = &group {
            self.startup_span.record("otel.status_description", error.to_string());
        }
        self.phase_span = Span::none();
        self.startup_span = Span::none();
        if group.as_ref().is_ok_and(|group| group.rank() == 0) {
            let cause = epoch
                .cause
                .as_ref()
                .map(|cause| format!(", since {}", cause.message))
                .unwrap_or_default();
            let size = count(members.len(), "member");
            self.reporter.warn(&format!(
                "epoch {} has {size} from step {}{cause}",
                epoch.number, epoch.step
            ));
        }
        group
    }

    fn form_epoch(
        &mut self,
        own: Introduction,
        members: &mut Vec<Introduction>,
    ) -> Result<RawGroup> {
        let contact = Some(self.node.contact.clone());
        let name = self.config.name.clone();
        let (all, cores) = self.discover(Some(Introduction { contact, name, ..own }))?;
        let introduction = |seat: usize| all[seat].introduction.clone().unwrap_or_default();
        members.extend(self.seats.iter().map(|&seat| introduction(seat as usize)));
        let contacts = (0..all.len()).map(|seat| introduction(seat).contact.unwrap_or_default());
        self.set_contacts(View { members: contacts.collect(), ..self.view.clone() })?;

        self.begin("connect");
        self.listen(cores)?;
        let survey = Survey::new(all, self.names().clone());
        if survey.hosts() > 1 {
            // A member would reject the probes of a new member that it has not heard of yet.
            self.exchange(&(), "learnt of the new members")?;
        }
        // If a new member cannot be connected, fail at once. Retrying would hold up the members
        // that have the job's state.
        let holders = members.iter().filter(|member| member.holding() == Holding::Current).count();
        let is_mixed = (1..members.len()).contains(&holders);
        let retry_for = if is_mixed { Duration::ZERO } else { self.config.startup_timeout };
        let topology = self.survey_cables(survey, retry_for)?;
        let mut backoff = Backoff::new(Duration::from_micros(100), MAX_PAUSE);
        while !self.actors().data_plane.open_epoch(self.view.epoch)? {
            allrail_actor::interrupted()?;
            std::thread::sleep(backoff.pause());
        }
        self.set_paths(&topology)?;
        self.exchange(&(), "ended the calls of the epoch before")?;

        let me = self.config.rank as Member;
        let epoch = self.view.epoch;
        let rank = self.seats.iter().position(|&seat| seat == me).expect("membership checks that");
        let group = RawGroup::new(
            self.actors().clone(),
            topology,
            (GroupId::of_epoch(epoch), epoch),
            rank,
            self.seats.clone(),
        );
        self.open_links(&group)?;
        self.node.inspector.set_ready();
        Ok(group)
    }

    /// Writes `line` to the user's log, unless progress is off.
    pub fn warn(&self, line: &str) {
        self.reporter.warn(line);
    }

    /// Leaves the job.
    pub fn close(&mut self) -> Result<()> {
        self.node.close()
    }
}
