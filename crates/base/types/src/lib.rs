//! Ranks, element types, calls and errors: the vocabulary of every other crate.

mod algorithm;
mod call;
mod compression;
mod dtype;
mod error;
mod ids;
mod member_names;
mod names;
mod signature;
mod text;
mod timeout;

pub use algorithm::Algorithm;
pub use call::{Call, Extents};
pub use compression::Compression;
pub use dtype::{DType, Element, NumberKind, Plain};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use ids::{GroupId, MAX_NAME_BYTES, MAX_WORLD_SIZE, Member, Rank, hash_text, mix};
pub use member_names::MemberNames;
pub use names::{Op, Operation};
pub use num_complex::Complex;
pub use signature::{Holds, Signature};
pub use text::{Ranks, count, parse_name};
pub use timeout::{Backoff, Timeout, stretch};
