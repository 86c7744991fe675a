//! The token and certificates that let a process into a job, and the user's private folder.

use allrail_net::Tls;
use allrail_types::{Error, Result};
use allrail_wire::Token;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

/// What a process needs in order to be let into a job.
#[derive(Clone, Debug, Default)]
pub struct Access {
    /// The job's secret.
    pub token: Token,
    /// The process's certificates, if the job uses TLS.
    pub tls: Option<Tls>,
}

impl Access {
    /// Reads the certificates from the folder `tls`, if one is given.
    pub fn new(token: Token, tls: Option<&Path>) -> Result<Self> {
        Ok(Self { token, tls: tls.map(Tls::load).transpose()? })
    }

    /// Like [`new`](Self::new), from a user's settings. An empty token is replaced by one that is
    /// kept in the user's private folder, unless the job is `insecure`. Only this user's processes
    /// on this host are then let in.
    pub fn from_settings(token: &Token, tls: Option<&Path>, insecure: bool) -> Result<Self> {
        if insecure || !token.reveal().is_empty() {
            return Self::new(token.clone(), tls);
        }
        let token = private_path("token").and_then(|path| stored_token(&path));
        let cannot = |cause| {
            Error::system(
                "keep a token under /tmp, which is needed if ALLRAIL_TOKEN is unset",
                cause,
            )
        };
        Self::new(token.map_err(cannot)?, tls)
    }
}

/// Reads the token at `path`. If there is none, generates one first.
fn stored_token(path: &Path) -> io::Result<Token> {
    if !path.try_exists()? {
        let mut draft = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
        draft.write_all(Token::generate().map_err(io::Error::other)?.reveal().as_bytes())?;
        draft.as_file().sync_all()?;
        // Ranks start at the same time, and all must end up with the first one's.
        match draft.persist_noclobber(path) {
            Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(failure.error);
            }
            _ => {}
        }
    }
    let token = Token::new(&fs::read_to_string(path)?);
    if token.reveal().is_empty() {
        return Err(io::Error::other(format!("{} is empty: remove it", path.display())));
    }
    Ok(token)
}

/// The path of `name` in the user's private folder, which is created if need be.
///
/// The folder is under `/tmp`, not `XDG_RUNTIME_DIR`, because a job and the shell that inspects it
/// seldom have the same variables.
pub fn private_path(name: &str) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = PathBuf::from(format!("/tmp/allrail-{user}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
    // Another user could have created the folder first.
    let metadata = folder.symlink_metadata()?;
    if !metadata.is_dir() || metadata.uid() != user || metadata.mode() & 0o077 != 0 {
        return Err(io::Error::other(format!(
            "{} is not this user's alone: remove it",
            folder.display()
        )));
    }
    Ok(folder.join(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_that_start_together_get_one_private_token_and_never_an_empty_one() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("token");
        let tokens = std::thread::scope(|scope| {
            let threads = [(); 16].map(|()| scope.spawn(|| stored_token(&path).unwrap()));
            threads.map(|thread| thread.join().unwrap().reveal().to_owned())
        });
        assert!(tokens.iter().all(|token| token.len() == 32 && *token == tokens[0]));
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        fs::write(&path, "\n").unwrap();
        assert!(stored_token(&path).unwrap_err().to_string().contains("is empty"));
    }
}
