//! Reads a process's rank, world size and coordinator from the variables of other launchers.

use crate::parse::variable;
use crate::{DEFAULT_PORT, Environment, Settings};
use allrail_types::{Error, Result};

/// The variables that one kind of launcher sets.
#[derive(Debug, PartialEq)]
struct Launcher {
    rank: &'static str,
    size: &'static str,
    /// How many of the ranks are on this host.
    local_size: Option<&'static str>,
    /// The variables whose values together name the job.
    job: &'static [&'static str],
}

const TORCHRUN: Launcher =
    Launcher { rank: "RANK", size: "WORLD_SIZE", local_size: Some("LOCAL_WORLD_SIZE"), job: &[] };
const OPEN_MPI: Launcher = Launcher {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    job: &["PMIX_NAMESPACE"],
};
/// Uses the step's task count, since a batch script, which is not a rank, has `SLURM_NTASKS` too.
const SLURM: Launcher = Launcher {
    rank: "SLURM_PROCID",
    size: "SLURM_STEP_NUM_TASKS",
    local_size: None,
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};
/// The `mpiexec` of MPICH and Intel MPI. `srun --mpi=pmi2` sets these as well as Slurm's own.
const PMI: Launcher =
    Launcher { rank: "PMI_RANK", size: "PMI_SIZE", local_size: Some("MPI_LOCALNRANKS"), job: &[] };

/// When launchers tie, the earlier one in this list wins.
const LAUNCHERS: [&Launcher; 4] = [&TORCHRUN, &OPEN_MPI, &SLURM, &PMI];
/// The most ancestors that are looked at.
const MAX_ANCESTORS: usize = 64;

impl Launcher {
    /// The rank and size, if this launcher has set both.
    fn values<'a>(&self, environment: &'a Environment) -> Option<[&'a str; 2]> {
        Some([value(environment, self.rank)?, value(environment, self.size)?])
    }

    fn job(&self, environment: &Environment) -> String {
        Vec::from_iter(self.job.iter().filter_map(|name| value(environment, name))).join(".")
    }
}

fn value<'a>(environment: &'a Environment, name: &str) -> Option<&'a str> {
    Some(environment.get(name)?.trim()).filter(|value| !value.is_empty())
}

fn launchers(environment: &Environment) -> Vec<&'static Launcher> {
    LAUNCHERS.into_iter().filter(|launcher| launcher.values(environment).is_some()).collect()
}

fn launcher(environment: &Environment) -> Result<Option<&'static Launcher>> {
    match &launchers(environment)[..] {
        all @ [_, _, ..] => innermost(all, environment, &ancestry()).map(Some),
        all => Ok(all.first().copied()),
    }
}

/// The initial environment of this process and then of each ancestor, as far as they can be read.
fn ancestry() -> Vec<Environment> {
    let parent = |id: &String| {
        let status = std::fs::read_to_string(format!("/proc/{id}/status")).ok()?;
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    let variables = |id: String| {
        let bytes = std::fs::read(format!("/proc/{id}/environ")).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
        Some(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    };
    let ids = std::iter::successors(Some("self".to_owned()), parent);
    ids.map_while(variables).take(MAX_ANCESTORS).collect()
}

/// Finds the launcher that started this process, when launchers are nested.
///
/// An outer launcher's variables are inherited, so the innermost is the one whose values the fewest
/// ancestors share. Several may first appear in one process, as on a host that a launcher has
/// reached over ssh. Then the usual order of nesting decides, or else this fails.
fn innermost(
    all: &[&'static Launcher],
    environment: &Environment,
    ancestry: &[Environment],
) -> Result<&'static Launcher> {
    let values = |launcher: &Launcher| launcher.values(environment).unwrap_or_default();
    let depth = |launcher: &Launcher| {
        let shares = |ancestor: &&Environment| launcher.values(ancestor) == Some(values(launcher));
        ancestry.iter().take_while(shares).count()
    };
    let least = all.iter().map(|launcher| depth(launcher)).min();
    let mut tied = all.to_vec();
    tied.retain(|launcher| Some(depth(launcher)) == least);
    // An MPI runs inside a Slurm step, and not around one.
    if tied.iter().any(|&launcher| {
        [&OPEN_MPI, &PMI].contains(&launcher) && values(launcher) != values(&SLURM)
    }) {
        tied.retain(|&launcher| *launcher != SLURM);
    }
    let is_torchrun = *tied[0] == TORCHRUN && value(environment, "TORCHELASTIC_RUN_ID").is_some();
    // With equal sizes a wrong guess is safe: the coordinator refuses a rank that is claimed twice.
    if is_torchrun || tied.iter().all(|launcher| values(launcher)[1] == values(tied[0])[1]) {
        return Ok(tied[0]);
    }
    let claim = |launcher: &&Launcher| {
        let [rank, size] = values(launcher);
        format!("{}={rank} {}={size}", launcher.rank, launcher.size)
    };
    Err(Error::invalid(format!(
        "cannot tell which launcher has started this process, of {}: unset the outer one's variables, or set ALLRAIL_RANK and ALLRAIL_WORLD_SIZE",
        Vec::from_iter(tied.iter().map(claim)).join(" and ")
    )))
}

/// Whether this process has been given a rank.
pub fn is_launched(environment: &Environment) -> bool {
    value(environment, "ALLRAIL_RANK").is_some() || !launchers(environment).is_empty()
}

/// The launcher's world size, if there is a launcher.
pub fn size(environment: &Environment) -> Result<Option<usize>> {
    launcher(environment)?.map_or(Ok(None), |launcher| variable(environment, launcher.size))
}

/// The launcher's name for the job. Empty if it has none, or if the launcher is not known.
pub fn job(environment: &Environment) -> String {
    let launcher = launcher(environment).ok().flatten();
    launcher.map(|launcher| launcher.job(environment)).unwrap_or_default()
}

/// Fills in the rank, world size, coordinator and job name from the launcher, where they are unset.
pub fn fill_in(settings: &mut Settings, environment: &Environment) -> Result<()> {
    let is_needed = settings.rank.is_none() || settings.world_size.is_none();
    let launcher = if is_needed { launcher(environment)? } else { None };
    let gives_rank = launcher.filter(|_| settings.rank.is_none());
    for (setting, name, own) in [
        (&mut settings.rank, launcher.map(|launcher| launcher.rank), "ALLRAIL_RANK"),
        (&mut settings.world_size, launcher.map(|launcher| launcher.size), "ALLRAIL_WORLD_SIZE"),
    ] {
        if setting.is_none() {
            let missing = || {
                Error::invalid(format!(
                    "{own} is not set: set it, or start the program with `allrail run`, torchrun, mpirun or srun"
                ))
            };
            *setting = Some(variable(environment, name.ok_or_else(missing)?)?.ok_or_else(missing)?);
        }
    }
    if settings.coordinator.is_none()
        && let Some(host) = variable::<String>(environment, "MASTER_ADDR")?
    {
        let master_port = variable::<usize>(environment, "MASTER_PORT")?;
        let port = master_port.map_or(DEFAULT_PORT.into(), port_beside);
        if gives_rank == Some(&TORCHRUN) && settings.job.is_none() {
            // Keeps two jobs apart if their master ports map to the same coordinator port.
            settings.job = master_port.map(|port| format!("MASTER_PORT {port}"));
        }
        // torchrun gives the host's name even in a job on one host. Loopback needs no token.
        let is_local = value(environment, "TORCHELASTIC_RUN_ID").is_some()
            && value(environment, "LOCAL_WORLD_SIZE") == value(environment, TORCHRUN.size)
            && settings.standalone != Some(true);
        let host = if is_local { "127.0.0.1".into() } else { host };
        let bare_ipv6 = host.contains(':') && !host.starts_with('[');
        settings.coordinator =
            Some(if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") });
    }
    if let Some(launcher) = gives_rank {
        settings.job.get_or_insert_with(|| launcher.job(environment));
        if settings.coordinator.is_none() {
            settings.coordinator = host_of_rank_0(launcher, environment)?;
        }
    }
    Ok(())
}

/// The coordinator's port in a job with this `MASTER_PORT`, which belongs to PyTorch's store. Ports
/// near that one may belong to other jobs, so the result lies above those that people choose or
/// Linux hands out. The modulus is prime, so master ports a round number apart do not collide.
fn port_beside(master_port: usize) -> usize {
    61_000 + master_port % 4507
}

/// `None` if all ranks are on this host, as far as the launcher says.
fn host_of_rank_0(launcher: &Launcher, environment: &Environment) -> Result<Option<String>> {
    let count = |name| value(environment, name)?.parse::<usize>().ok();
    if *launcher == SLURM && count("SLURM_STEP_NUM_NODES").is_some_and(|nodes| nodes > 1) {
        return Ok(value(environment, "SLURM_STEP_NODELIST").map(first_node));
    }
    match launcher.local_size.and_then(count).zip(count(launcher.size)) {
        Some((local, size)) if local < size => Err(Error::invalid(format!(
            "only {local} of the {size} ranks are on this host: set ALLRAIL_COORDINATOR to the host of rank 0, and ALLRAIL_TOKEN to a secret, for all ranks"
        ))),
        _ => Ok(None),
    }
}

/// The first name in a list such as `rack[1-2]-node[07,09-12],other`.
fn first_node(list: &str) -> String {
    let mut name = String::new();
    for part in list.split_inclusive(']') {
        let (text, numbers) = part.split_once('[').unwrap_or((part, ""));
        if let Some((end, _)) = text.split_once(',') {
            return name + end;
        }
        name += text;
        name.extend(numbers.chars().take_while(char::is_ascii_digit));
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variables(text: &str) -> Environment {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// The variable of the rank, for a process that has `own` beside what it has inherited.
    fn choice(inherited: &str, own: &str) -> Result<&'static str> {
        let environment = variables(&format!("{inherited} {own}"));
        let ancestry = [environment.clone(), variables(inherited)];
        Ok(innermost(&launchers(&environment), &environment, &ancestry)?.rank)
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let torch = "RANK=0 WORLD_SIZE=1";
        let slurm = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2";
        let open_mpi = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4";
        let pmi = "PMI_RANK=0 PMI_SIZE=8";
        for outer in [torch, slurm, open_mpi, pmi] {
            for inner in [torch, slurm, open_mpi, pmi] {
                assert!(inner.starts_with(choice(outer, inner).unwrap()), "{inner} in {outer}");
            }
        }
        assert_eq!(choice("", &format!("{slurm} {pmi}")), Ok("PMI_RANK"));
        assert_eq!(choice("", &format!("{slurm} PMI_RANK=0 PMI_SIZE=2")), Ok("SLURM_PROCID"));
        assert_eq!(choice("", &format!("{slurm} {torch} TORCHELASTIC_RUN_ID=a")), Ok("RANK"));
        let refusal = choice("", &format!("{torch} {pmi}")).unwrap_err().to_string();
        assert!(refusal.contains(&format!("{torch} and {pmi}")), "{refusal}");
    }

    #[test]
    fn a_job_on_several_hosts_meets_on_slurms_first_node_or_is_told_what_to_set() {
        let coordinator = |text: &str| {
            let config = crate::Config::resolve(Settings::new(), &variables(text));
            config.map(|config| config.coordinator).unwrap_or_else(|error| error.to_string())
        };
        for (count, list, first) in [
            (2, "a,b[1-2]", "a"),
            (9, "rack[1-2]-node[07,09-12].lan,other", "rack1-node07.lan"),
            (2, "n[3,5]", "n3"),
            (1, "alone", "127.0.0.1"),
        ] {
            let step = format!("SLURM_STEP_NUM_NODES={count} SLURM_STEP_NODELIST={list}");
            let found = coordinator(&format!("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=9 {step}"));
            assert_eq!(found, format!("{first}:29600"));
        }
        let refusal = coordinator("PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2");
        assert!(refusal.contains("set ALLRAIL_COORDINATOR"), "{refusal}");
    }
}
