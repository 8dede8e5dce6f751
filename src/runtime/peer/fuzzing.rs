//! What a peer sends reads the same however it is cut, and survives being sent again.

use std::io::Read;

use bytes::Bytes;
use fastrand::Rng;
use futures::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::frames::{Inbox, LENGTH_BYTES, SendQueue};
use super::handshake::{
    Answer, DescribedMember, Description, Hello, Refusal, Sighting, Standing, Vacancy, encode_word, read_word,
};
use crate::engine::node::fuzzing::{check_message, example_message};
use crate::runtime::MemberIdentity;
use crate::testing::arbitrary::Arbitrary;
use crate::testing::fuzzing::{Target, pieces};

pub const MESSAGES: Target = Target {
    example: |rng| {
        let (mut outbox, mut payloads, mut wire) = (SendQueue::default(), Vec::new(), Vec::new());
        for _ in 0..rng.usize(1..3) {
            assert!(outbox.push(&mut example_message(rng).encode(Vec::new(), &mut payloads), &mut payloads));
        }
        while outbox.bytes() > 0 {
            std::future::poll_fn(|context| outbox.poll_write(context, &mut wire)).now_or_never().unwrap().unwrap();
        }
        wire
    },
    check: |input| {
        let (frames, is_refused) = deframe([input]);
        assert_eq!(deframe(pieces(input)), (frames.clone(), is_refused));
        // Whatever its stated length, a message that has grown or shrunk reaches the decoder too.
        check_message(Bytes::copy_from_slice(input.get(LENGTH_BYTES..).unwrap_or_default()));
        !frames.is_empty() && frames.into_iter().all(check_message)
    },
};

/// The frames, and whether the connection was then refused.
fn deframe<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Bytes>, bool) {
    let (mut inbox, mut frames) = (Inbox::default(), Vec::new());
    for mut piece in pieces {
        while !piece.is_empty() {
            inbox.fill(&mut piece).now_or_never().unwrap().expect("a bad length has been refused already");
            loop {
                match inbox.next_frame() {
                    Ok(Some(frame)) => frames.push(frame),
                    Ok(None) => break,
                    Err(_) => return (frames, true),
                }
            }
        }
    }
    (frames, false)
}

pub const HANDSHAKE: Target = Target {
    example: example_word,
    check: |input| {
        let answer = survives::<Answer>(input);
        if let Some(Answer::Refused(refusal)) = &answer {
            assert!(!refusal.to_string().contains(char::is_control), "a peer's text is escaped");
        }
        survives::<Hello>(input).is_some() || answer.is_some()
    },
};

fn example_word(rng: &mut Rng) -> Vec<u8> {
    let (cluster, member, shard_count) = (rng.u64(..), rng.u64(..), rng.usize(1..9));
    let directory = serde_json::from_value(rng.u64(..).into()).unwrap();
    let from = MemberIdentity { cluster, member, shard_count, directory };
    let members = vec![DescribedMember { id: member, peer_urls: Vec::arbitrary(rng), has_started: rng.bool() }];
    let sighting = rng.bool().then_some(Sighting { directory, kept_entries: cluster });
    let standing = rng.bool().then_some(Standing { is_primary: true, has_data: true, beginning: member, sighting });
    let word = match rng.u8(..10) {
        0 => encode_word(&Hello::Describe),
        1 => encode_word(&Answer::Welcome(directory)),
        2 => encode_word(&Answer::Description(Description { cluster, shard_count, members, standing })),
        3 => encode_word(&Answer::Refused(Refusal::Cluster(cluster, member))),
        4 => encode_word(&Answer::Refused(Refusal::Certificate(String::arbitrary(rng) + "\n"))),
        5 => encode_word(&Answer::Admitted { directory, reads: rng.u32(..), sighting }),
        6 => encode_word(&Hello::Replace { member, successor: cluster }),
        7 => encode_word(&Answer::Vacant(Vacancy { candidate: member, knows_of_data: rng.bool() })),
        8 => encode_word(&Answer::Refused(Refusal::Postponed(String::arbitrary(rng) + "\n"))),
        _ => encode_word(&Hello::Link {
            from,
            urls: Vec::arbitrary(rng),
            to: member,
            core: 1,
            reads: Some(2),
            shown_cluster: Some(cluster),
            sighting,
        }),
    };
    word.unwrap()
}

fn survives<T: Serialize + DeserializeOwned>(input: &[u8]) -> Option<T> {
    let reworded = |stream: &mut dyn Read| read_word::<T>(stream).ok().map(|word| encode_word(&word).unwrap());
    let (first, second) = input.split_at(pieces(input).next().map_or(0, <[u8]>::len));
    let word = reworded(&mut &input[..]);
    assert_eq!(reworded(&mut first.chain(second)), word);
    let word = word?;
    assert_eq!(reworded(&mut &word[..]).as_ref(), Some(&word));
    read_word(&mut &input[..]).ok()
}

#[test]
fn damaged_messages_and_handshakes_do_no_harm() {
    MESSAGES.check_seeded(300);
    HANDSHAKE.check_seeded(300);
}
