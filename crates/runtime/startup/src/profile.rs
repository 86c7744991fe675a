//! Reads the tuning profile that the settings name.

use allrail_profile::{MAX_BYTES, ProfileFile, check_probed_ranks};
use allrail_settings::Config;
use allrail_types::{Error, Result};
use std::io::{self, Read};
use std::path::Path;

/// Reads the profile that the settings name, and makes the checks that need no world size.
pub(super) fn open(config: &Config) -> Result<Option<ProfileFile>> {
    let Some(path) = &config.profile else { return Ok(None) };
    let file = path.display().to_string();
    let bytes = read(path)
        .map_err(|cause| Error::invalid(format!("cannot read the profile {file}: {cause}")))?;
    let stored = ProfileFile::read(&file, &bytes)?;
    stored.check_transport(config.transport)?;
    Ok(Some(stored))
}

/// Like [`open`], and also checks the profile's world size. Its rails are checked later. Refuses a
/// job that asks for the probe but has too many ranks for it.
pub(super) fn check(config: &Config) -> Result<Option<ProfileFile>> {
    if config.probe {
        check_probed_ranks(config.world_size)?;
    }
    let stored = open(config)?;
    stored.iter().try_for_each(|stored| stored.check_size(config.world_size))?;
    Ok(stored)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a pipe could wait for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
