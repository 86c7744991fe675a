//! Finds out which cables work, and what shape they make.

use crate::Startup;
use allrail_group::ask;
use allrail_proto::{Cable, Reach};
use allrail_rail::DialError;
use allrail_scheduler::Probe;
use allrail_topology::{Candidate, Scope, Shape, Survey, Topology};
use allrail_types::{Error, Member, Result};
use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a cable has to answer in the first round, before stretching. It is short because many
/// cables lead nowhere.
const FIRST_LIMIT: Duration = Duration::from_millis(1500);
/// How long a cable has to answer in each later round.
const LATER_LIMIT: Duration = Duration::from_secs(10);
/// The pause before the third round and each after it, since a cable may also fail at once.
const PAUSE: Duration = Duration::from_millis(500);
/// The most silent cables that a rank reports.
const MAX_SILENT: usize = 1024;

impl Startup {
    /// Tries the cables in rounds, and returns the topology. All ranks decide alike, from the same
    /// reports.
    ///
    /// A second round follows if a cable that should work was silent, or if the cables make no
    /// usable shape. While there is still no such shape and some cable is silent, rounds go on for
    /// up to `retry_for`.
    pub(super) fn survey_cables(
        &mut self,
        survey: Survey,
        retry_for: Duration,
    ) -> Result<Arc<Topology>> {
        let survey = Arc::new(survey);
        let start = Instant::now();
        if survey.hosts() == 1 {
            return self.build_topology(&survey, &[]).map(Arc::new);
        }
        if let Some(reach) = self.find_fabric(&survey)? {
            rdma_problem(&reach).inspect(|problem| self.reporter.notice(problem));
            return self.build_topology(&survey, &reach).map(Arc::new);
        }
        let mut limit = FIRST_LIMIT;
        loop {
            let mut own = self.reach(&survey, Scope::Later, limit)?;
            own.is_out_of_time = start.elapsed() >= retry_for;
            let reach = self.exchange(&own, "tried its rails")?;
            let is_first = limit == FIRST_LIMIT;
            match self.build_topology(&survey, &reach) {
                Ok(_) if is_first && survey.has_gap(&reach) => {}
                Ok(topology) => {
                    rdma_problem(&reach).inspect(|problem| self.reporter.notice(problem));
                    return Ok(Arc::new(topology));
                }
                Err(_) if is_first => {}
                Err(error) if retry_for.is_zero() => return Err(error),
                Err(error) if reach.iter().all(|reach| reach.silent.is_empty()) => {
                    return Err(error);
                }
                Err(error) if reach.iter().any(|reach| reach.is_out_of_time) => {
                    let note = format!("start-up waited {retry_for:?} (ALLRAIL_STARTUP_TIMEOUT)");
                    return Err(with_note(error, &note));
                }
                Err(error) => {
                    self.reporter.waiting(&format!("waiting for the network: {error}"));
                    std::thread::sleep(PAUSE);
                }
            }
            self.cable_outcomes.retain(|_, outcome| outcome.is_ok());
            limit = LATER_LIMIT;
        }
    }

    /// In a large job, tries a sample of the cables. Returns the ranks' reports if they show a fabric.
    fn find_fabric(&mut self, survey: &Survey) -> Result<Option<Vec<Reach>>> {
        use allrail_settings::Shape::{Chain, Ring};
        if !survey.is_worth_sampling() || matches!(self.config.shape, Ring | Chain) {
            return Ok(None);
        }
        let me = self.config.rank as Member;
        // A new failure gets a second try, if its cable is needed. One from an earlier epoch has had it.
        let known = HashSet::<_>::from_iter(self.cable_outcomes.keys().cloned());
        let forget_new_failures = |this: &mut Self| {
            this.cable_outcomes.retain(|cable, outcome| outcome.is_ok() || known.contains(cable));
        };
        let mut own =
            Reach { silent: Vec::new(), ..self.reach(survey, Scope::Sample, FIRST_LIMIT)? };
        own.attachment = survey.attachment(me, &std::mem::take(&mut own.cables));
        let mut reach = self.exchange(&own, "tried its rails")?;
        if let Some(odd) = survey.odd_members(&reach) {
            if odd.contains(&me) {
                forget_new_failures(self);
                own = Reach { silent: Vec::new(), ..self.reach(survey, Scope::All, FIRST_LIMIT)? };
            }
            if !odd.is_empty() {
                reach = self.exchange(&own, "tried its rails")?;
            }
            if survey.is_fabric(&reach) {
                return Ok(Some(reach));
            }
        }
        forget_new_failures(self);
        Ok(None)
    }

    /// Tries this rank's candidates, and returns what it has found.
    fn reach(&mut self, survey: &Survey, scope: Scope, limit: Duration) -> Result<Reach> {
        let me = self.config.rank as Member;
        let mut silent = Vec::new();
        let tried = self.try_cables(survey, scope, limit, &mut silent)?;
        silent.truncate(MAX_SILENT);
        let proved = tried.iter().filter(|(_, outcome)| outcome.is_ok());
        let proved = Vec::from_iter(proved.map(|(candidate, _)| candidate.cable));
        let rails = &self.actors().data_plane.rail_names;
        Ok(Reach {
            cables: Survey::choose(&proved),
            silent,
            rdma_problem: super::rdma::problem(self.names(), me, &tried, rails),
            round_trip_us: self.node.peers.round_trip().get().as_micros() as u64,
            ..Reach::default()
        })
    }

    /// Returns the outcome of each candidate that is worth trying, and adds the newly silent ones to `silent`.
    /// Candidates with a known outcome are not tried again, since one that leads nowhere takes the
    /// whole `limit`.
    fn try_cables(
        &mut self,
        survey: &Survey,
        scope: Scope,
        limit: Duration,
        silent: &mut Vec<Cable>,
    ) -> Result<Vec<(Candidate, Result<(), DialError>)>> {
        let contacts = self.node.peers.contacts();
        let key = |found: &Candidate| {
            (found.cable.rail, contacts[found.peer as usize].1, found.endpoint.clone())
        };
        let me = self.config.rank as Member;
        let candidates = survey.candidates(me, scope, |ip| allrail_devices::source_for(ip).ok());
        loop {
            let works = |found: &Candidate| self.cable_outcomes.get(&key(found)).map(Result::is_ok);
            let new = survey.next_to_try(me, &candidates, works);
            if new.is_empty() {
                break;
            }
            let probe = Probe(new.clone(), limit, self.phase_span.clone());
            let outcomes = self.run(ask(&self.actors().scheduler, probe))?;
            for (candidate, outcome) in new.iter().zip(outcomes) {
                silent.extend(
                    matches!(outcome, Err(DialError::Failed(_))).then_some(candidate.cable),
                );
                self.cable_outcomes.insert(key(candidate), outcome);
            }
        }
        let outcome =
            |found| self.cable_outcomes.get(&key(&found)).map(|known| (found, known.clone()));
        let all = Vec::from_iter(candidates.into_iter().filter_map(outcome));
        let present = HashSet::<_>::from_iter(contacts.iter().map(|contact| contact.1));
        self.cable_outcomes.retain(|(_, incarnation, _), _| present.contains(incarnation));
        Ok(all)
    }

    fn build_topology(&self, survey: &Arc<Survey>, reach: &[Reach]) -> Result<Topology> {
        let declared = match self.config.shape {
            allrail_settings::Shape::Mesh => Some(Shape::Mesh),
            allrail_settings::Shape::Ring => Some(Shape::Ring),
            allrail_settings::Shape::Chain => Some(Shape::Chain),
            _ => None,
        };
        let topology = Topology::new(self.config.rank as Member, survey.clone(), reach, declared);
        match rdma_problem(reach) {
            Some(problem) => topology.map_err(|error| with_note(error, problem)),
            None => topology,
        }
    }
}

fn rdma_problem(reach: &[Reach]) -> Option<&str> {
    reach.iter().map(|reach| &reach.rdma_problem[..]).find(|problem| !problem.is_empty())
}

fn with_note(error: Error, note: &str) -> Error {
    let ranks: Vec<_> = error.ranks().iter().map(|&rank| rank as Member).collect();
    Error::blaming(error.kind(), &ranks, format!("{error}; {note}"))
}
