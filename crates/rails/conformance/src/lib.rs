//! The checks that every [`Rail`] must pass. Call [`check`] from a test.
#![allow(unsafe_code)]

mod end;

use allrail_rail::{Credentials, DialError, Link, LinkId, Rail};
use allrail_wire::{Header, Identity, Label, Token};
use end::End;
use futures_util::StreamExt;
use futures_util::stream::LocalBoxStream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::sync::Arc;
use std::time::Duration;

/// The longest frame that the engine gives to a rail.
const LONGEST: usize = 256 << 10;
/// How long a rail may be silent before that counts as a hang.
const HANG_TIMEOUT: Timespec = Timespec { tv_sec: 60, tv_nsec: 0 };

/// Runs every check on rails from `make`, which is called twice for each check: for
/// member 0, which dials, and then for member 1. Their incarnations are 100 and 101.
///
/// # Panics
/// At the first thing that a rail does wrong.
pub fn check(mut make: impl FnMut() -> Box<dyn Rail>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    runtime.block_on(async {
        only_members_get_a_link(Pair::new(&mut make)).await;
        frames_come_whole_and_in_order_on_each_link(Pair::new(&mut make)).await;
        a_fence_frees_memory_and_ends_only_its_link(Pair::new(&mut make)).await;
    });
}

fn identity(member: u32) -> Identity {
    Identity { member, incarnation: 100 + u64::from(member) }
}

fn credentials(member: u32, token: &str) -> Arc<Credentials> {
    Arc::new(Credentials {
        token: Token::new(token),
        job: 7,
        me: identity(member),
        incarnations: vec![100.into(), 101.into()],
    })
}

/// A rail that dials, and one that listens.
struct Pair {
    ends: [End; 2],
    incoming: LocalBoxStream<'static, Link>,
}

impl Pair {
    fn new(make: &mut impl FnMut() -> Box<dyn Rail>) -> Self {
        let mut ends = [(); 2].map(|()| End::new(make()));
        let incoming = ends[1].rail.listen(credentials(1, "token")).expect("it cannot listen");
        Self { ends, incoming }
    }

    async fn dial(
        &mut self,
        token: &str,
        peer: Identity,
        label: Label,
    ) -> Result<[Link; 2], DialError> {
        let endpoint = self.ends[1].rail.endpoints().remove(0);
        let dial = self.ends[0].rail.dial(credentials(0, token), peer, &endpoint, label);
        let accept = async { Ok(self.incoming.next().await.expect("it has stopped listening")) };
        let drive = async {
            loop {
                self.ends.iter_mut().for_each(|end| _ = end.progress());
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::select! {
            links = async { tokio::try_join!(dial, accept) } => links.map(Into::into),
            never = drive => never,
        }
    }

    async fn open(&mut self, id: u64) -> LinkId {
        let links =
            self.dial("token", identity(1), Label::default()).await.expect("it cannot dial");
        for (end, link) in self.ends.iter_mut().zip(links) {
            end.rail.attach(LinkId(id), link).expect("it cannot attach its own link");
        }
        LinkId(id)
    }

    /// Drives both rails as their actors would, so a rail that fails to become readable hangs the test.
    fn drive_until(&mut self, done: impl Fn(&[End; 2]) -> bool) {
        while !done(&self.ends) {
            let busy =
                self.ends.each_mut().map(|end| end.progress() || !end.rail.arm(&mut end.record));
            if busy == [false; 2] && !done(&self.ends) {
                let mut ready = self
                    .ends
                    .each_ref()
                    .map(|end| PollFd::from_borrowed_fd(end.rail.readiness(), PollFlags::IN));
                assert_ne!(
                    poll(&mut ready, Some(&HANG_TIMEOUT)),
                    Ok(0),
                    "it has work, but does not become ready"
                );
            }
        }
    }
}

async fn only_members_get_a_link(mut pair: Pair) {
    let mut label = Label::default();
    assert!(pair.dial("wrong", identity(1), label).await.is_err(), "a wrong token got a link");
    let successor = pair.dial("token", Identity { member: 1, incarnation: 9 }, label).await;
    assert!(matches!(successor, Err(DialError::Refused(_))), "another process was not refused");
    label.generation = 5;
    label.path = 6;
    label.set_route(&[0, 1, 2]);
    let links = pair.dial("token", identity(1), label).await.expect("strangers have blocked it");
    for (link, peer) in links.iter().zip([1, 0]) {
        let told = (link.peer, link.label.generation, link.label.path, link.label.route());
        assert_eq!(told, (peer, 5, 6, &[0, 1, 2][..]), "a link has the wrong peer or label");
    }
}

async fn frames_come_whole_and_in_order_on_each_link(mut pair: Pair) {
    let links = [pair.open(1).await, pair.open(1 << 63).await, pair.open(3).await];
    let sizes = [0, 1, 8, 9, 47, 4096, 17_000, 65_537, LONGEST, LONGEST, LONGEST];
    // Far more than any buffer holds, in both directions, before anybody reads.
    for (turn, len) in sizes.into_iter().cycle().take(20 * sizes.len()).enumerate() {
        pair.ends.iter_mut().for_each(|end| end.post(links[turn % 3], len));
    }
    pair.drive_until(|ends| {
        ends.iter()
            .all(|end| end.record.frames.len().min(end.record.sent.len()) >= end.posted.len())
    });
    for (end, link) in pair.ends.iter().flat_map(|end| links.map(|link| (end, link))) {
        let posted = || end.posted.iter().filter(|frame| frame.0 == link);
        assert!(
            end.record.frames.iter().filter(|frame| frame.0 == link).eq(posted()),
            "frames differ from what was posted"
        );
        let sent = end.record.sent.iter().filter(|sent| sent.0 == link).map(|sent| sent.1);
        assert!(
            sent.eq(posted().map(|frame| frame.1)),
            "frames are not reported sent once and in order"
        );
        assert!(
            end.record.down.is_empty() && !end.rail.backlogged(),
            "it has broken or held something back"
        );
    }
}

async fn a_fence_frees_memory_and_ends_only_its_link(mut pair: Pair) {
    let doomed = pair.open(1).await;
    let other = pair.open(2).await;
    for end in &mut pair.ends {
        (0..100).for_each(|_| end.post(doomed, LONGEST));
    }
    pair.drive_until(|ends| ends.iter().all(|end| !end.record.frames.is_empty()));
    let first = &mut pair.ends[0];
    first.rail.fence(doomed);
    let frames = first.record.frames.len();
    let sent = first.record.sent.len();
    first.posted.iter_mut().for_each(|frame| frame.2.fill(0xee));
    first.record.open_destinations().for_each(|span| span.fill(0xee));
    first.post(doomed, 8);
    first.post(other, 8);
    pair.drive_until(|[_, second]| {
        second.record.down == [doomed] && second.record.frames.iter().any(|frame| frame.0 == other)
    });
    let [first, second] = &mut pair.ends;
    let late = first.record.sent[sent..].iter().any(|sent| sent.0 == doomed);
    assert!(
        first.record.frames.len() == frames && !late && first.record.down.is_empty(),
        "a fenced link was reported on"
    );
    assert!(
        first.record.open_destinations().flatten().all(|byte| *byte == 0xee),
        "a fenced link wrote to its place"
    );
    let intact = |(link, header, payload): &(_, Header, _)| {
        *link == other || *payload == second.posted[header.number as usize].2
    };
    assert!(second.record.frames.iter().all(intact), "a fenced link read its payloads");
}
