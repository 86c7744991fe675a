//! Prints results on rank 0, in nccl-tests' columns or as JSON.

use super::arguments::Arguments;
use super::case::bus_factor;
use super::measure::Row;
use allrail::{Compression, Error, Group, Result};
use allrail_types::Operation;
use std::io::Write;

pub struct Report<'a> {
    arguments: &'a Arguments,
    ranks: usize,
    prints: bool,
}

impl<'a> Report<'a> {
    pub fn start(world: &Group, arguments: &'a Arguments) -> Result<Self> {
        let report = Self { arguments, ranks: world.size(), prints: world.rank() == 0 };
        if !arguments.json {
            let Arguments { subject, in_place, queued, algorithm, compression, .. } = arguments;
            let operation = subject.name();
            let place = if *in_place { "in place" } else { "out of place" };
            let mode = if *queued { "queued" } else { "blocking" };
            let kernels = allrail_reduce::instruction_set();
            let compression = match compression {
                Compression::None => String::new(),
                compression => format!(", compression: {compression}"),
            };
            report.print(format_args!("# {operation}, ranks: {}, {place}, {mode}, algorithm: {algorithm}{compression}, kernels: {kernels}", report.ranks))?;
            report.columns(
                "#",
                ["size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"],
            )?;
            report
                .columns("#", ["(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""])?;
        }
        Ok(report)
    }

    pub fn row(
        &self,
        &Row { bytes, iterations, seconds, tail_seconds, wrong, usage }: &Row,
    ) -> Result<()> {
        let Arguments { subject, dtype, op, algorithm, in_place, queued, .. } = self.arguments;
        let operation = &subject.operation;
        let count = bytes / dtype.size();
        let time_us = seconds * 1e6;
        let signature = operation.signature();
        let has_root = signature.has_root || *operation == Operation::BroadcastTensor;
        let op = if signature.reduces { op.name() } else { "none" };
        let root = if has_root { self.arguments.root as i64 } else { -1 };
        let algbw = bytes as f64 / seconds / 1e9;
        let busbw = algbw * bus_factor(*operation, self.ranks);
        if self.arguments.json {
            return self.print(serde_json::json!({
                "operation": subject.name(), "ranks": self.ranks, "bytes": bytes, "count": count,
                "dtype": dtype.to_string(), "op": op, "root": root, "algorithm": algorithm.to_string(),
                "compression": self.arguments.compression.name(),
                "in_place": in_place, "queued": queued, "iterations": iterations,
                "time_us": time_us, "algbw_gbps": algbw, "busbw_gbps": busbw, "wrong": wrong,
                "p99_us": tail_seconds.map(|seconds| seconds * 1e6),
                "rdma_work_requests": usage.work_requests, "rdma_copied_bytes": usage.copied_bytes,
            }));
        }
        let [time, algbw, busbw] = [time_us, algbw, busbw].map(|number| format!("{number:.2}"));
        let cells: [&dyn ToString; 9] =
            [&bytes, &count, dtype, &op, &root, &time, &algbw, &busbw, &wrong];
        self.columns(" ", cells.map(ToString::to_string))
    }

    fn columns(&self, mark: &str, cells: [impl AsRef<str>; 9]) -> Result<()> {
        let cells = cells
            .iter()
            .zip([12, 12, 10, 7, 5, 11, 8, 8, 7])
            .map(|(cell, width)| format!(" {:>width$}", cell.as_ref()));
        self.print(format_args!("{mark}{}", cells.collect::<String>().trim_end()))
    }

    fn print(&self, line: impl std::fmt::Display) -> Result<()> {
        if self.prints {
            writeln!(std::io::stdout(), "{line}")
                .map_err(|cause| Error::system("write the results", cause))?;
        }
        Ok(())
    }
}
