//! Mutual TLS, and where the token must not show.

use crate::puppets::{JobEnvironment, PUPPET, all_do, allrail};
use allrail_integration::Process;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use std::path::PathBuf;
use tempfile::TempDir;

/// A certificate authority. Dropping it deletes the folders that it has made.
pub struct Authority(CertifiedIssuer<'static, KeyPair>, TempDir);

impl Authority {
    pub fn new() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer =
            CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        Self(issuer, TempDir::with_prefix("allrail tls ").unwrap())
    }

    /// Makes a folder for `ALLRAIL_TLS`, with a new key and a certificate for it.
    pub fn sign(&self) -> PathBuf {
        let folder = self.1.path().join(fastrand::u64(..).to_string());
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::default().signed_by(&key, &self.0).unwrap();
        std::fs::create_dir_all(&folder).unwrap();
        for (name, text) in [
            ("ca.crt", self.0.pem()),
            ("tls.crt", certificate.pem()),
            ("tls.key", key.serialize_pem()),
        ] {
            std::fs::write(folder.join(name), text.replace('\n', "\r\n")).unwrap();
        }
        folder
    }
}

#[test]
fn a_job_runs_over_tls_and_refuses_ranks_that_its_authority_has_not_signed() {
    let authority = Authority::new();
    let stranger = Authority::new();
    let plain =
        JobEnvironment::new(3).set("ALLRAIL_TRANSPORT", "tcp").set("ALLRAIL_CONNECTIONS", 2);
    let with = |folder: PathBuf| plain.set("ALLRAIL_TLS", folder.display());
    let mut ranks = vec![with(authority.sign()).rank(0)];
    ranks[0].tell("admit");

    // This one trusts the job, but the job does not trust it.
    let trusting = stranger.sign();
    std::fs::write(trusting.join("ca.crt"), authority.0.pem() + &stranger.0.pem()).unwrap();
    for (environment, reason) in [
        (plain.clone(), "ALLRAIL_TLS must be set everywhere"),
        (with(stranger.sign()), "invalid peer certificate"),
        (with(trusting), "received fatal alert"),
    ] {
        let answer = environment.rank(1).ask("connect");
        assert!(answer.starts_with("Refused") && answer.contains(reason), "{answer}");
    }

    ranks.extend([1, 2].map(|rank| with(authority.sign()).rank(rank)));
    ranks[1..].iter_mut().for_each(|rank| rank.tell("admit"));
    crate::puppets::all_say(&ranks, "ok");
    for line in
        ["connect", "everything 3", "everything 200000", "reduce-and-reset 100000 6", "close"]
    {
        all_do(&mut ranks, line);
    }
}

#[test]
fn certificates_that_cannot_work_are_refused_with_the_reason() {
    let authority = Authority::new();
    let stranger = Authority::new();
    let (environment, _coordinator) = JobEnvironment::standalone(2);
    let refusal = |file: &str, text: String| {
        let folder = authority.sign();
        std::fs::write(folder.join(file), text).unwrap();
        environment.set("ALLRAIL_TLS", folder.display()).rank(0).ask("connect")
    };
    for (answer, reason) in [
        (refusal("ca.crt", String::new()), "ca.crt has no PEM certificate"),
        (refusal("ca.crt", stranger.0.pem()), "ca.crt does not vouch for tls.crt"),
        (refusal("tls.key", "junk".into()), "cannot read tls.key"),
        (
            refusal("tls.key", KeyPair::generate().unwrap().serialize_pem()),
            "tls.key does not go with tls.crt",
        ),
        (refusal("notes", String::new()), "TLS failed, so check ALLRAIL_TLS on both"),
    ] {
        assert!(answer.contains(reason), "{answer}");
    }
}

#[test]
fn a_coordinator_will_not_listen_beyond_loopback_without_a_token() {
    let mut command = allrail(&["coordinator", "--listen", "0.0.0.0:0"]);
    let (status, _, log) = Process::start(command.env("ALLRAIL_TOKEN", " ")).finish();
    assert!(
        !status.success() && log.contains("will not listen on 0.0.0.0 without a token"),
        "{log}"
    );
}

#[test]
fn the_token_is_in_no_log_and_no_argument() {
    let script = r#"echo "token $ALLRAIL_TOKEN"; cat /proc/$$/cmdline /proc/$PPID/cmdline >&2
        printf 'connect\nbarrier\n' | ALLRAIL_PROGRESS=on "$0" >&2
        echo connect | ALLRAIL_TOKEN="$ALLRAIL_TOKEN-wrong" "$0" >&2"#;
    let (_, output, log) =
        Process::start(&mut allrail(&["run", "-n", "2", "--", "sh", "-c", script, PUPPET]))
            .finish();
    let token = output[0].split(' ').next_back().unwrap();
    assert!(
        token.len() == 32 && log.contains("ranks ready") && log.contains("the token is wrong"),
        "{log}"
    );
    assert!(!log.contains(token), "{log}");
    assert!(!format!("{:?}", allrail::Settings::new().token(token)).contains(token));
}

#[test]
fn with_no_token_only_those_who_can_read_the_users_own_may_join() {
    let environment = JobEnvironment::new(2).set("ALLRAIL_TOKEN", "");
    let mut ranks = vec![environment.rank(0)];
    ranks[0].tell("connect");
    // This one presents the empty token, as another user would have to.
    let answer = environment.set("ALLRAIL_INSECURE", 1).rank(1).ask("connect");
    assert!(answer.starts_with("Refused") && answer.contains("the token is wrong"), "{answer}");
    ranks.push(environment.rank(1));
    assert_eq!([ranks[1].ask("connect"), ranks[0].line()], ["ok", "ok"]);
    all_do(&mut ranks, "reduce 1000 2");
}
