//! `allrail bench`: a checked sweep over sizes, through the public API.

mod calls;
mod case;
mod measure;
mod report;
mod storage;
mod values;

use crate::{Outcome, complain};
use allrail::{Algorithm, Communicator, DType, Group, Op, Settings, Transport, bf16, f16};
use allrail_launch::JobSpec;
use allrail_types::{Error, Operation, parse_name};
use measure::measure;
use report::Report;

#[derive(clap::Args)]
#[command(
    after_help = "Under `allrail run`, torchrun, mpirun or srun, it joins that job and starts no ranks."
)]
pub struct Arguments {
    /// What to measure: all-reduce, reduce, broadcast, broadcast-tensor, barrier, named-barrier,
    /// send-receive, or all-gather, gather, scatter, reduce-scatter or all-to-all, each also with -uneven
    #[arg(default_value = "all-reduce", value_name = "OPERATION", value_parser = parse_subject)]
    subject: Subject,
    /// How many ranks to start [default: 2]
    #[arg(short = 'n', long, value_parser = crate::world_size())]
    ranks: Option<u32>,
    /// The rails to use: auto, shm, tcp, rdma, or network for those two [default: auto]
    #[arg(long)]
    transport: Option<Transport>,
    /// Message sizes in bytes. K, M and G are powers of 1,024
    #[arg(long, value_delimiter = ',', default_value = "8,256,4K,64K,1M,8M,64M", value_parser = allrail_settings::parse_size)]
    sizes: Vec<usize>,
    /// The element type
    #[arg(long, default_value = "f32", value_parser = |text: &str| parse_name(text, values::DTYPES))]
    dtype: DType,
    /// The reduction
    #[arg(long, default_value = "sum", value_parser = |text: &str| parse_name(text, values::OPS))]
    op: Op,
    /// The root, where the operation has one
    #[arg(long, default_value_t = 0)]
    root: usize,
    /// Force an algorithm: centralized, tree[:ARITY], ring, recursive-doubling, recursive-halving,
    /// pairwise or hierarchical. With --within, this one is used across hosts
    #[arg(long, default_value = "auto")]
    algorithm: Algorithm,
    /// Force a hierarchical algorithm, with this one within each host
    #[arg(long)]
    within: Option<Algorithm>,
    /// Where the buffers come from
    #[arg(long, default_value = "heap", ignore_case = true)]
    buffers: storage::Buffers,
    /// Use one buffer as input and output of an all-reduce or a reduce
    #[arg(long)]
    in_place: bool,
    /// Queue each call and wait for it, instead of making blocking calls
    #[arg(long)]
    queued: bool,
    /// Overwrite the input before each timed call, as a program would. That counts as part of the call
    #[arg(long)]
    rewrite: bool,
    /// Also time each call by itself, for the 99th percentile
    #[arg(long, requires = "json")]
    tail: bool,
    /// Timed calls for each size [default: about a quarter of a second's worth]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Print one JSON object for each size, instead of the table
    #[arg(long)]
    json: bool,
}

/// A named barrier is no operation of the engine's, but is measured like a barrier.
#[derive(Clone, Copy)]
struct Subject {
    operation: Operation,
    named: bool,
}

impl Subject {
    const NAMED_BARRIER: &str = "named-barrier";

    fn name(self) -> &'static str {
        if self.named { Self::NAMED_BARRIER } else { self.operation.name() }
    }
}

pub fn main(arguments: &Arguments, mut again: Vec<std::ffi::OsString>) -> Outcome {
    arguments.check()?;
    if !allrail_settings::is_launched(&allrail_settings::environment()) {
        let ranks = arguments.ranks.unwrap_or(2);
        return crate::run::launch(JobSpec {
            ranks,
            program: again.remove(0),
            args: again,
            env: Vec::new(),
            prefix: false,
        });
    }
    let world = Communicator::connect(
        arguments.transport.into_iter().fold(Settings::new(), Settings::transport),
    )?;
    if let Some(ranks) = arguments.ranks.filter(|&ranks| ranks as usize != world.size()) {
        return Err(format!("--ranks is {ranks}, but the launcher started {}", world.size()).into());
    }
    if arguments.root >= world.size() {
        return Err(
            format!("--root is {}, but there are {} ranks", arguments.root, world.size()).into()
        );
    }
    let wrong = sweep(&world, arguments).inspect_err(|error| world.abort(&error.to_string()))?;
    let first = world.rank() == 0;
    world.close()?;
    if wrong > 0 && first {
        complain(format_args!("{wrong} elements were wrong"));
    }
    Ok(u8::from(wrong > 0))
}

fn parse_subject(text: &str) -> Result<Subject, String> {
    let others = [("send-receive", Operation::Send), (Subject::NAMED_BARRIER, Operation::Barrier)];
    let all = Operation::ALL.iter().map(|&operation| (operation.name(), operation)).chain(others);
    let (names, operations): (Vec<_>, Vec<_>) = all.unzip();
    let name = parse_name(text, &names)?;
    let index = names.iter().position(|&known| known == name).expect("it is one of them");
    Ok(Subject { operation: operations[index], named: name == Subject::NAMED_BARRIER })
}

impl Arguments {
    fn force_algorithm(&self, world: &Group) -> Group {
        self.within.map_or_else(
            || world.with_algorithm(self.algorithm),
            |within| world.with_hierarchy(within, self.algorithm),
        )
    }

    fn check(&self) -> allrail::Result<()> {
        allrail_reduce::Kernel::new(self.dtype, self.op)?;
        if self.in_place
            && !matches!(
                self.subject.operation,
                Operation::AllReduce | Operation::Reduce | Operation::Broadcast
            )
        {
            return Err(Error::invalid(format!(
                "{} is not measured in place",
                self.subject.name()
            )));
        }
        let dtype = self.dtype;
        let unit = self.dtype.size();
        match self.sizes.iter().find(|&size| size % unit != 0) {
            Some(size) => Err(Error::invalid(format!(
                "the size {size} is no whole number of {dtype} elements, which have {unit} bytes"
            ))),
            None => Ok(()),
        }
    }
}

/// Measures every size, and returns how many elements were wrong on all ranks together.
fn sweep(world: &Communicator, arguments: &Arguments) -> allrail::Result<u64> {
    let report = Report::start(world, arguments)?;
    let sizes =
        if arguments.subject.operation == Operation::Barrier { &[0][..] } else { &arguments.sizes };
    let measure = match arguments.dtype {
        DType::F16 => measure::<f16>,
        DType::BF16 => measure::<bf16>,
        DType::F64 => measure::<f64>,
        DType::I32 => measure::<i32>,
        DType::I64 => measure::<i64>,
        _ => measure::<f32>,
    };
    sizes.iter().try_fold(0, |wrong, &bytes| {
        let row = measure(world, arguments, bytes)?;
        report.row(&row)?;
        Ok(wrong + row.wrong)
    })
}
