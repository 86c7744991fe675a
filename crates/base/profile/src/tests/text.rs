use crate::{MAX_BYTES, Profile, ProfileFile, Speed};
use allrail_settings::Transport;
use allrail_types::Result;

/// Every later release must read this file, so it is never edited.
const VERSION_1: &str = include_str!("../../fixtures/version-1.toml");

fn read(text: &str) -> Result<ProfileFile> {
    ProfileFile::read("p.toml", text.as_bytes())
}

fn edited(old: &str, new: &str) -> Result<Profile> {
    assert!(VERSION_1.contains(old), "{old}");
    read(&VERSION_1.replacen(old, new, 1)).map(|stored| stored.profile)
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

#[test]
fn a_profile_of_version_1_opens() {
    let profile = read(VERSION_1).unwrap().profile;
    assert_eq!((profile.transport, &profile.ring[..]), (Transport::Auto, &[0, 2, 3, 1][..]));
    assert_eq!(profile.labels(), [0, 1, 0, 3]);
    assert_eq!(profile.preference(1, &names(&["shm", "tcp:eth0", "tcp:lo"])), [1, 0, 2]);
    assert_eq!(profile.preference(1, &names(&["shm", "tcp:eth0"])), [1, 0]);
    assert_eq!(profile.across, Some(Speed { latency_us: 21.5, bandwidth_mbit: 940.0 }));
    let within = profile.within.unwrap();
    assert_eq!((within.latency_ns(), within.transfer_ns_per_kib()), (400, 128));
    assert_eq!(profile.measurements[2].rails, None);
}

#[test]
fn what_is_written_is_read_back() {
    let mut profile = read(VERSION_1).unwrap().profile;
    profile.rails[0][1] = "tcp:a\"b\\'é".into();
    profile.within = None;
    assert_eq!(read(&profile.to_string()).unwrap().profile, profile);
}

#[test]
fn the_digest_follows_the_meaning() {
    let digest = read(VERSION_1).unwrap().profile.digest();
    let windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
    assert_eq!(read(&windows).unwrap().profile.digest(), digest);
    let bare = VERSION_1.split("[measured]").next().unwrap();
    assert_eq!(read(bare).unwrap().profile.digest(), digest);
    for (old, new, same) in [
        ("\"auto\"", "' AUTO'", true),
        ("\"tcp:eth1\"", "\"Eth1\"", true),
        ("= 940", "= 9.4e2", true),
        ("[[0, 2], [3], [1]]", "[[1], [2, 0], [3],]", true),
        ("[[0, 2], [3], [1]]", "[[0, 2], [3, 1]]", false),
        ("[0, 2, 3, 1]", "[0, 2, 1, 3]", false),
        ("\"tcp:eth1\", \"tcp:eth0\"", "\"tcp:eth0\", \"tcp:eth1\"", false),
        ("= 21.5", "= 22", false),
    ] {
        assert_eq!(edited(old, new).unwrap().digest() == digest, same, "{new}");
    }
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    for (old, new, line, reason) in [
        ("version = 1", "version = 2\nnovelty = 1", 2, "it has version 2"),
        ("version = 1", "", 1, "missing field `version`"),
        ("\"auto\"", "\"udp\"", 5, "expected one of auto, shm, tcp"),
        ("\"auto\"", "auto", 5, "quoted"),
        ("world_size = 4", "world_size = 0", 6, "must be from 1 to"),
        ("world_size = 4", "world_size = 4.5", 6, "expected a whole number"),
        ("world_size = 4", "world_size = 4\nworld_size = 4", 7, "duplicate"),
        ("ring = [", "rnig = [", 9, "unknown field `rnig`"),
        ("2, 3, 1]", "2, 3,\n2]", 10, "permutation of the ranks, but rank 2 comes twice"),
        ("2, 3, 1]", "2]", 9, "leaves out ranks 1 and 3"),
        ("2, 3, 1]", "2, 3, -1]", 9, "a world of 4 has no rank -1"),
        ("2, 3, 1]", "2, 3 1]", 9, ""),
        ("[3], [1]]", "[3]]", 12, "one group, but this leaves out rank 1"),
        ("[3], [1]]", "[3, 1], []]", 12, "a group is empty"),
        ("[3], [1]]", "[3], [1, 0]]", 12, "rank 0 comes twice"),
        ("  [\"tcp:ib0\"", "#", 15, "a list for each of 4 ranks, but has 3"),
        ("\"tcp:ib0\"", "\"ETH0\"", 19, "rank 3 has the rail \"tcp:eth0\" twice"),
        ("[\"tcp:eth0\", \"shm\", \"tcp:lo\"]", "[]", 17, "rank 1 needs from 1"),
        ("= 0.4", "= 0", 24, "latency_us is 0.0, but must be from 0.001"),
        ("= 0.4", "= nan", 24, "latency_us is NaN"),
        ("= 0.4", "= \"0.4us\"", 24, "expected a number"),
        ("= 0.4", "= 0,4", 24, ""),
        ("= 940", "= -940", 30, "bandwidth_mbit is -940"),
        ("= 940", "= 1e300", 30, "bandwidth_mbit is 1e300"),
        ("bandwidth_mbit = 940", "", 28, "missing field `bandwidth_mbit`"),
        ("[across]", "[accross]", 28, "unknown field `accross`"),
        ("ranks = [0, 1]", "ranks = [0, 4]", 37, "no rank 4"),
    ] {
        let error = edited(old, new).unwrap_err().to_string();
        let place = format!("profile p.toml, line {line}: ");
        assert!(error.starts_with(&place) && error.contains(reason), "{new}: {error}");
    }
}

#[test]
fn what_is_no_text_or_too_long_is_refused() {
    let refusal = |bytes: &[u8]| ProfileFile::read("p.toml", bytes).unwrap_err().to_string();
    assert!(refusal(b"version = 1\n# \xb5s\n").contains("line 2: this is not UTF-8"));
    assert!(refusal(&vec![b' '; MAX_BYTES + 1]).contains("longer than 32 MiB"));
    assert!(refusal(format!("a = {}", "[".repeat(100_000)).as_bytes()).contains("line 1"));
}

#[test]
fn another_job_is_refused_at_the_line_that_differs() {
    let stored = || read(VERSION_1).unwrap();
    let fit = |rails: &[&str]| stored().fit(1, &names(rails)).map(drop);
    assert_eq!(fit(&["shm", "tcp:eth0", "tcp:lo"]), Ok(()));
    for (outcome, reason) in [
        (stored().check_transport(Transport::Tcp), "line 5: it is for the transport auto"),
        (stored().check_size(8), "line 6: it is for a world size of 4, but this job's is 8"),
        (fit(&["shm", "tcp:lo"]), "line 17: it is for a rail count of 3, but rank 1 has 2"),
        (fit(&["shm", "tcp:ib0", "tcp:lo"]), "line 17: rank 1 has no rail \"tcp:eth0\""),
    ] {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}
