//! What travels on a link: the handshake that opens it and the header of every frame.
//!
//! Nothing here does I/O. All integers are little-endian.

mod handshake;
mod header;
mod label;
mod token;

pub use handshake::{Identity, Intro, PROOF_LIMIT, Proof, Role, max_unproven};
pub use header::{Header, Kind, MAX_PAYLOAD_BYTES, widen};
pub use label::{Label, MAX_RELAYS};
pub use token::{Token, random};

/// Checked by the coordinator and in every link's handshake.
pub const PROTOCOL_VERSION: u32 = 6;

const _: () = assert!(cfg!(target_endian = "little"), "headers and tensors are sent as they lie");
