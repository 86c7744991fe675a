//! The job's shared secret.

use allrail_types::{Error, Result};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use std::fmt;
use subtle::ConstantTimeEq;

/// The secret that admits a process to a job. It is never printed, and never sent as it is.
#[derive(Clone, Default)]
pub struct Token(String);

impl Token {
    /// Takes a token as the user gave it, and trims the white space around it.
    pub fn new(text: &str) -> Self {
        Self(text.trim().to_owned())
    }

    /// Generates a random token.
    pub fn generate() -> Result<Self> {
        Ok(Self(hex(&random::<16>()?)))
    }

    /// The secret itself, to hand to a child process.
    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// The value of the `authorization` header in gRPC calls.
    pub fn bearer(&self) -> String {
        format!("Bearer {}", hex(&Sha256::digest(format!("allrail-grpc:{}", self.0))))
    }

    /// Whether `presented` is this token's [`bearer`](Self::bearer).
    pub fn accepts(&self, presented: &[u8]) -> bool {
        self.bearer().as_bytes().ct_eq(presented).into()
    }

    pub(crate) fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        let mut mac =
            Hmac::<Sha256>::new_from_slice(self.0.as_bytes()).expect("HMAC takes any key");
        parts.iter().for_each(|part| mac.update(part));
        mac.finalize().into_bytes().into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// Random bytes from the operating system.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|cause| Error::system("get random bytes", cause))?;
    Ok(bytes)
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_accepts_only_its_own_bearer_and_hides_itself() {
        let token = Token::new("secret\r\n");
        assert!(token.accepts(Token::new("secret").bearer().as_bytes()));
        assert!(!token.accepts(Token::new("Secret").bearer().as_bytes()));
        assert!(!token.accepts(b""));
        assert!(!format!("{token:?} {}", token.bearer()).contains("secret"));
    }
}
