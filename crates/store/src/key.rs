//! The keys of records.

use allrail_types::{Error, ErrorKind, Result};
use std::fmt;

/// The most bytes in a key. A token takes four.
const MAX_BYTES: usize = 4 << 20;
const NAME: u8 = 0;
const TOKENS: u8 = 1;

/// The key of a record. It is never used as a file name, so any text is allowed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Key {
    /// Up to 4 MiB of text.
    Name(String),
    /// Up to 2²⁰ tokens, which [`longest_prefix`](crate::Store::longest_prefix) can find.
    Tokens(Vec<u32>),
}

impl Key {
    /// Big-endian, so that the bytes sort as the keys do, and a prefix stays a prefix.
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let bytes: Vec<_> = match self {
            Self::Name(name) => [&[NAME], name.as_bytes()].concat(),
            Self::Tokens(tokens) => {
                let tokens: Vec<_> = tokens.iter().map(|token| token.to_be_bytes()).collect();
                [&[TOKENS], tokens.as_flattened()].concat()
            }
        };
        if bytes.len() > 1 + MAX_BYTES {
            let message =
                format!("a key has at most {MAX_BYTES} bytes, or a quarter as many tokens");
            return Err(Error::new(ErrorKind::Limit, message));
        }
        Ok(bytes)
    }

    pub(crate) fn decode(bytes: &[u8]) -> Self {
        match bytes {
            [TOKENS, rest @ ..] => {
                Self::Tokens(rest.as_chunks().0.iter().copied().map(u32::from_be_bytes).collect())
            }
            _ => Self::Name(String::from_utf8_lossy(bytes.get(1..).unwrap_or_default()).into()),
        }
    }
}

/// Shortens long keys, for error messages.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => {
                let start = &name[..name.floor_char_boundary(200)];
                write!(f, "{start:?}{}", if start.len() < name.len() { "..." } else { "" })
            }
            Self::Tokens(tokens) => match tokens[..] {
                [a, b, c, _, _, _, .., x, y, z] => {
                    write!(f, "[{a}, {b}, {c}, ..., {x}, {y}, {z}] ({} tokens)", tokens.len())
                }
                _ => write!(f, "{tokens:?}"),
            },
        }
    }
}

macro_rules! from {
    ($variant:ident: $($type:ty),*) => {$(
        impl From<$type> for Key {
            fn from(value: $type) -> Self {
                Self::$variant(value.to_owned())
            }
        }
    )*};
}

from!(Name: &str, &String, String);
from!(Tokens: &[u32], &Vec<u32>, Vec<u32>);

impl<const N: usize> From<[u32; N]> for Key {
    fn from(tokens: [u32; N]) -> Self {
        Self::Tokens(tokens.into())
    }
}

impl From<&Key> for Key {
    fn from(key: &Key) -> Self {
        key.clone()
    }
}
