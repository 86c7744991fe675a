//! The messages that open a link.
//!
//! The acceptor sends its [`Intro`]. The dialler answers with its own and a [`Proof`], and the
//! acceptor ends with a proof too. Each proof covers both intros, whose nonces make it useless on
//! any other connection.

use crate::{Label, PROTOCOL_VERSION, Token, random};
use allrail_types::{Member, Result};
use bytemuck::{Pod, Zeroable};
use subtle::ConstantTimeEq;

const MAGIC: [u8; 8] = *b"allrail\0";

/// How long a connection has to prove that it holds the token. This is ample for the slowest
/// network. It need not be short, since [`max_unproven`] keeps strangers from locking the job out.
pub const PROOF_LIMIT: std::time::Duration = std::time::Duration::from_secs(30);

/// How many connections to one port may be in their handshake at once. Beyond that the oldest is dropped.
/// So stalled connections lock nobody out, and all ports together cannot use up the process's descriptors.
pub fn max_unproven() -> usize {
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    descriptors.map_or(128, |limit| (limit / 16).clamp(4, 128) as usize)
}

/// Identifies one process of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The member's seat.
    pub member: Member,
    /// Drawn at random when the process starts, to tell it from a later one in the same seat.
    pub incarnation: u64,
}

/// How one end of a link introduces itself.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Intro {
    magic: [u8; 8],
    version: u32,
    member: Member,
    incarnation: u64,
    /// From the dialler: what the link is for.
    pub label: Label,
    nonce: [u8; 16],
}

impl Intro {
    /// The size on the wire.
    pub const BYTES: usize = size_of::<Self>();

    /// An introduction with a fresh nonce.
    pub fn new(me: Identity, label: Label) -> Result<Self> {
        let Identity { member, incarnation } = me;
        Ok(Self {
            magic: MAGIC,
            version: PROTOCOL_VERSION,
            member,
            incarnation,
            label,
            nonce: random()?,
        })
    }

    /// Parses an introduction, or says why the bytes are not a valid one.
    pub fn read(bytes: &[u8; Self::BYTES]) -> Result<Self, String> {
        match bytemuck::pod_read_unaligned(bytes) {
            intro @ Self { magic: MAGIC, version: PROTOCOL_VERSION, .. } => Ok(intro),
            Self { magic: MAGIC, version, .. } => {
                Err(format!("it speaks protocol version {version}, not {PROTOCOL_VERSION}"))
            }
            _ => Err("it does not speak allrail's protocol".into()),
        }
    }

    /// The introduction as it is sent.
    pub fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }

    /// Who the sender claims to be.
    pub fn identity(&self) -> Identity {
        Identity { member: self.member, incarnation: self.incarnation }
    }
}

/// Which end a proof comes from, so that an attacker cannot send a proof back to its author.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// The end that connected.
    Dialler,
    /// The end that listened.
    Acceptor,
}

/// Shows that its sender holds the token and belongs to the job.
#[derive(Clone, Copy, Debug, Default)]
pub struct Proof(pub [u8; 32]);

impl Proof {
    /// The proof that `role` must send after these introductions.
    pub fn new(token: &Token, job: u64, role: Role, acceptor: &Intro, dialler: &Intro) -> Self {
        Self(token.sign(&[
            &[role as u8],
            &job.to_le_bytes(),
            acceptor.as_bytes(),
            dialler.as_bytes(),
        ]))
    }

    /// Compares in constant time.
    pub fn matches(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intro(member: Member) -> Intro {
        Intro::new(Identity { member, incarnation: 7 }, Label::default()).unwrap()
    }

    #[test]
    fn a_proof_is_bound_to_token_job_role_and_nonces() {
        let token = Token::new("t");
        let a = intro(1);
        let d = intro(0);
        let proof = Proof::new(&token, 5, Role::Dialler, &a, &d);
        assert!(proof.matches(&Proof::new(&token, 5, Role::Dialler, &a, &d)));
        for other in [
            Proof::new(&Token::new("u"), 5, Role::Dialler, &a, &d),
            Proof::new(&token, 6, Role::Dialler, &a, &d),
            Proof::new(&token, 5, Role::Acceptor, &a, &d),
            Proof::new(&token, 5, Role::Dialler, &intro(1), &d),
        ] {
            assert!(!proof.matches(&other));
        }
    }

    #[test]
    fn other_versions_and_junk_are_told_apart() {
        let newer = Intro { version: 9, ..intro(0) };
        let refusal = Intro::read(newer.as_bytes().try_into().unwrap()).unwrap_err();
        assert_eq!(refusal, "it speaks protocol version 9, not 6");
        assert!(Intro::read(&[b'x'; Intro::BYTES]).unwrap_err().contains("does not speak"));
    }
}
