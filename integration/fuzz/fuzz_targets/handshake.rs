//! Neither half of the handshake accepts a stranger, nor a member whose words were changed.
#![no_main]

use allrail_rail::Credentials;
use allrail_wire::{Identity, Intro, Label, MAX_RELAYS, Token};
use futures_util::FutureExt;
use std::pin::pin;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, join, sink};

const DIALLER: Identity = Identity { member: 0, incarnation: 1 };
const ACCEPTOR: Identity = Identity { member: 1, incarnation: 2 };
/// What each half sends in all: an intro and a proof.
const SPEECH: usize = Intro::BYTES + 32;

fn credentials(me: Identity, token: &str, job: u64) -> Credentials {
    Credentials {
        token: Token::new(token),
        job,
        me,
        incarnations: [1, 2, 0].map(Into::into).into(),
    }
}

/// The peer says these bytes, whatever it hears.
fn stranger(bytes: &[u8]) {
    let ours = credentials(ACCEPTOR, "token", 7);
    let stream = || join(bytes, sink());
    assert!(ours.challenge(&mut stream()).now_or_never().unwrap().is_err());
    let dialled = ours.introduce(&mut stream(), DIALLER, Label::default()).now_or_never();
    assert!(dialled.unwrap().is_err());
}

/// Passes on up to `most` bytes, each changed by the next of `noise`.
fn carry(from: &mut DuplexStream, to: &mut DuplexStream, most: usize, noise: &mut &[u8]) {
    let mut bytes = vec![0; most];
    let count = from.read(&mut bytes).now_or_never().map_or(0, Result::unwrap);
    bytes[..count].iter_mut().for_each(|byte| *byte ^= noise.split_off_first().unwrap_or(&0));
    to.write_all(&bytes[..count]).now_or_never().unwrap().unwrap();
}

/// Both halves are real, and `noise` changes what they say.
fn meet(choice: u8, label: Label, mut noise: [&[u8]; 2]) {
    let (me, token, job) = match choice % 8 {
        0 => (DIALLER, "guess", 7),
        1 => (DIALLER, "token", 8),
        2 => (ACCEPTOR, "token", 7),
        3 => (Identity { member: 2, incarnation: 0 }, "token", 7),
        4 => (Identity { member: 3, ..DIALLER }, "token", 7),
        _ => (DIALLER, "token", 7),
    };
    let clean = |noise: &[u8], len| noise.iter().take(len).all(|&byte| byte == 0);
    let heard = choice % 8 > 4 && clean(noise[0], SPEECH) && clean(noise[1], Intro::BYTES);
    let answered = heard && clean(noise[1], SPEECH);

    let dialler = credentials(me, token, job);
    let acceptor = credentials(ACCEPTOR, "token", 7);
    let [(mut a, mut near), (mut b, mut far)] = [duplex(SPEECH), duplex(SPEECH)];
    let mut dial = pin!(dialler.introduce(&mut a, ACCEPTOR, label).fuse());
    let mut accept = pin!(acceptor.challenge(&mut b).fuse());
    let mut dialled = None;
    let mut accepted = None;
    let most = 8 + usize::from(choice & !7);
    for _ in 0..3 * SPEECH.div_ceil(most) + 3 {
        dialled = dialled.or(dial.as_mut().now_or_never());
        accepted = accepted.or(accept.as_mut().now_or_never());
        carry(&mut near, &mut far, most, &mut noise[0]);
        carry(&mut far, &mut near, most, &mut noise[1]);
    }
    let accepted = accepted.and_then(Result::ok);
    assert_eq!((accepted.is_some(), matches!(dialled, Some(Ok(())))), (heard, answered));
    if let Some((member, told)) = accepted {
        assert_eq!((member, told.route()), (DIALLER.member, label.route()));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    stranger(bytes);
    // As a change to a real intro, the input gets past the magic, the version and the identity.
    let real = Intro::new(DIALLER, Label::default()).unwrap();
    let mut speech = [real.as_bytes(), &[0; 32]].concat();
    speech.iter_mut().zip(bytes).for_each(|(byte, noise)| *byte ^= noise);
    stranger(&speech);

    let label = Intro::read(speech.first_chunk().unwrap()).unwrap_or(real).label;
    assert!(label.route().len() <= MAX_RELAYS + 2);
    if let Some((&choice, noise)) = bytes.get(Intro::BYTES..).and_then(<[_]>::split_first) {
        meet(choice, label, noise.split_at(noise.len() / 2).into());
    }
});
