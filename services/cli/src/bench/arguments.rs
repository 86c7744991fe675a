//! The command line of `allrail bench`.

use super::{storage, values};
use crate::job::JobArguments;
use allrail::{Algorithm, Compression, DType, Group, Op, Transport};
use allrail_types::{Error, Operation, parse_name};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(default_value = "all-reduce", value_name = "OPERATION", value_parser = parse_subject)]
    #[arg(help = format!("The operation to measure: {}", list(&names())))]
    pub subject: Subject,
    #[command(flatten)]
    pub job: JobArguments,
    /// Message sizes in bytes. K, M and G are powers of 1,024
    #[arg(long, value_delimiter = ',', default_value = "8,256,4K,64K,1M,8M,64M", value_parser = allrail_settings::parse_size)]
    pub sizes: Vec<usize>,
    #[arg(help = format!("The element type: {}", list(values::DTYPES)))]
    #[arg(long, default_value = "f32", value_parser = |text: &str| parse_name(text, values::DTYPES))]
    pub dtype: DType,
    #[arg(help = format!("The reduction: {}", list(values::OPS)))]
    #[arg(long, default_value = "sum", value_parser = |text: &str| parse_name(text, values::OPS))]
    pub op: Op,
    /// The root rank, if the operation has one
    #[arg(long, default_value_t = 0)]
    pub root: usize,
    /// Force an algorithm: centralized, tree[:ARITY], ring, recursive-doubling, recursive-halving,
    /// pairwise or hierarchical. With --within, this is the algorithm between hosts
    #[arg(long, default_value = "auto")]
    pub algorithm: Algorithm,
    /// Force a hierarchical algorithm, and use this algorithm within each host
    #[arg(long, value_name = "ALGORITHM")]
    pub within: Option<Algorithm>,
    /// Compress an all-reduce or a reduce-scatter between hosts: bf16 or int8. Results are checked
    /// against the error bound. On one host, add --transport tcp
    #[arg(long, default_value = "none", value_parser = |text: &str| parse_name(text, Compression::ALL))]
    pub compression: Compression,
    /// Where the buffers come from
    #[arg(long, default_value = "heap", ignore_case = true)]
    pub buffers: storage::Buffers,
    /// Use one buffer as input and output of an all-reduce or a reduce
    #[arg(long)]
    pub in_place: bool,
    /// Queue each call and wait for it, instead of making blocking calls
    #[arg(long)]
    pub queued: bool,
    /// Overwrite the input before each timed call, as a program would. The time includes this
    #[arg(long)]
    pub rewrite: bool,
    /// Also time each call separately, and report the 99th percentile. It needs --json
    #[arg(long, requires = "json")]
    pub tail: bool,
    /// The number of timed calls for each size [default: enough for about 0.25 s]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..))]
    pub iterations: Option<u64>,
    /// Print one JSON object for each size, instead of the table
    #[arg(long)]
    pub json: bool,
}

/// The names that the argument `id` takes.
pub fn choices(id: &str) -> Option<Vec<String>> {
    Some(match id {
        "subject" => strings(&names()),
        "dtype" => strings(values::DTYPES),
        "op" => strings(values::OPS),
        "compression" => strings(Compression::ALL),
        "algorithm" | "within" => strings(&Algorithm::NAMES),
        "transport" => strings(Transport::ALL),
        _ => return None,
    })
}

fn strings(choices: &[impl ToString]) -> Vec<String> {
    choices.iter().map(ToString::to_string).collect()
}

fn list(choices: &[impl ToString]) -> String {
    strings(choices).join(", ")
}

/// The subjects that are not just one call of their operation.
#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Plain,
    NamedBarrier,
    /// A message goes round the ranks, each of which sends only after it has received.
    PingPong,
}

/// What is measured.
#[derive(Clone, Copy)]
pub struct Subject {
    pub operation: Operation,
    pub variant: Variant,
    name: &'static str,
}

impl Subject {
    pub fn name(self) -> &'static str {
        self.name
    }
}

fn subjects() -> impl Iterator<Item = Subject> {
    let others = [
        ("send-receive", Operation::Send, Variant::Plain),
        ("ping-pong", Operation::Send, Variant::PingPong),
        ("named-barrier", Operation::Barrier, Variant::NamedBarrier),
    ];
    let plain =
        Operation::ALL.iter().map(|&operation| (operation.name(), operation, Variant::Plain));
    plain.chain(others).map(|(name, operation, variant)| Subject { operation, variant, name })
}

fn names() -> Vec<&'static str> {
    subjects().map(Subject::name).collect()
}

fn parse_subject(text: &str) -> Result<Subject, String> {
    let name = parse_name(text, &names())?;
    Ok(subjects().find(|subject| subject.name == name).expect("it is one of them"))
}

impl Arguments {
    /// A handle with the algorithm and the compression that are to be measured.
    pub fn handle(&self, world: &Group) -> Group {
        let world = world.with_compression(self.compression);
        self.within.map_or_else(
            || world.with_algorithm(self.algorithm),
            |within| world.with_hierarchy(within, self.algorithm),
        )
    }

    pub fn check(&self) -> allrail::Result<()> {
        allrail_reduce::Kernel::new(self.dtype, self.op)?;
        let in_place = [Operation::AllReduce, Operation::Reduce, Operation::Broadcast];
        if self.in_place && !in_place.contains(&self.subject.operation) {
            let name = self.subject.name();
            return Err(Error::invalid(format!("{name} is not measured in place")));
        }
        if self.queued && self.subject.variant == Variant::PingPong {
            return Err(Error::invalid("ping-pong is not measured with queued calls"));
        }
        let Self { subject, dtype, op, compression, .. } = *self;
        if compression != Compression::None {
            if !Compression::applies_to(subject.operation, dtype, op) {
                return Err(Error::invalid(
                    "--compression needs a sum or a mean of floats, in all-reduce or reduce-scatter",
                ));
            }
            if !compression.shortens(dtype) {
                return Err(Error::invalid(format!("{compression} does not compress {dtype}")));
            }
        }
        let unit = self.dtype.size();
        match self.sizes.iter().find(|&size| size % unit != 0) {
            Some(size) => Err(Error::invalid(format!(
                "the size {size} is no whole number of {dtype} elements, which have {unit} bytes"
            ))),
            None => Ok(()),
        }
    }
}
