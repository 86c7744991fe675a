//! `allrail._native`, on which the Python package is built. `_native.pyi` describes it.
#![cfg(feature = "extension")]
#![allow(unsafe_code)]

mod agreement;
mod arguments;
mod array;
mod buffer;
mod calls;
mod communicator;
mod coordinator;
mod diagnostics;
mod dlpack;
mod elastic;
mod error;
mod fork;
mod format;
mod group;
mod interrupt;
mod memory;
mod pending;
mod registration;
mod running;
mod shards;
mod sigint;
mod store;
mod torch;

use pyo3::prelude::*;
use std::ffi::OsString;

/// Runs the `allrail` command on `arguments`. `command` starts it once more.
#[pyfunction]
fn main(py: Python<'_>, command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| allrail_cli::execute(&command, &arguments))
}

/// The names in NumPy and PyTorch of the element types that have arithmetic.
#[pyfunction]
fn dtypes() -> Vec<String> {
    allrail::DType::ALL.iter().map(|&dtype| format::Format::Number(dtype).to_string()).collect()
}

/// The usual spelling of a compression's name.
#[pyfunction]
fn compression_name(name: Option<&str>) -> PyResult<&'static str> {
    arguments::compression(name).map(allrail::Compression::name)
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        agreement::Agreement,
        array::Array,
        communicator::{Admitted, Communicator, admit, connect_node},
        compression_name,
        coordinator::{Coordinator, control_address, replace_gloo, torch_standalone},
        dtypes,
        elastic::{Elastic, Handover, join},
        group::Group,
        main,
        memory::Memory,
        pending::Pending,
        registration::Registration,
        shards::Shard,
        sigint::interrupts,
        store::Store,
    };

    #[pymodule_init]
    fn init() {
        crate::fork::watch();
        crate::interrupt::watch();
        allrail_status::inspector::provide_stacks(crate::diagnostics::stacks);
    }
}
