//! `allrail bench`: times an operation at several sizes, and checks its results.

mod arguments;
mod bound;
mod calls;
mod case;
mod measure;
mod report;
mod storage;
mod values;

pub use arguments::{Arguments, choices};

use crate::common::{CommandResult, log};
use allrail::{Communicator, Compression, DType, Settings, bf16, f16};
use allrail_types::Operation;
use measure::measure;
use report::Report;

pub fn main(arguments: &Arguments, command_line: Vec<std::ffi::OsString>) -> CommandResult {
    arguments.check()?;
    if !allrail_settings::is_launched(&allrail_settings::environment()) {
        return arguments.job.launch(command_line);
    }
    let world = arguments.job.connect(Settings::new())?;
    if arguments.root >= world.size() {
        return Err(
            format!("--root is {}, but there are {} ranks", arguments.root, world.size()).into()
        );
    }
    if arguments.compression != Compression::None && allrail::unstable::hosts(&world) == 1 {
        return Err("nothing is compressed within a host: use several, or --transport tcp".into());
    }
    let wrong = sweep(&world, arguments).inspect_err(|error| world.abort(&error.to_string()))?;
    let first = world.rank() == 0;
    world.close()?;
    if wrong > 0 && first {
        log(format_args!("{wrong} elements were wrong"));
    }
    Ok(u8::from(wrong > 0))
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
