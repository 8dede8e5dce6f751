//! Damaged messages are refused, or are harmless.

use bytes::Bytes;

use super::group::{Group, configuration, id, to_wire};
use crate::engine::raft::Message;

fn append_with_a_configuration() -> Vec<u8> {
    let mut group = Group::led(2, &configuration(&[0, 1], &[]));
    group.raft(0).propose_configuration(configuration(&[0, 1], &[2])).expect("nothing else is changing");
    group.propose(0, "value");
    to_wire(&group.network.front().expect("the entries are sent").message)
}

#[test]
fn a_message_cut_short_or_with_bytes_left_over_is_refused() {
    let mut wire = append_with_a_configuration();
    for length in 0..wire.len() {
        assert!(Message::decode(Bytes::copy_from_slice(&wire[..length])).is_err(), "{length} bytes");
    }
    wire.push(0);
    assert!(Message::decode(wire.into()).is_err());
}

#[test]
fn no_flipped_bit_makes_a_follower_or_a_leader_panic() {
    let wire = append_with_a_configuration();
    let mut refused = 0;
    for bit in 0..8 * wire.len() {
        let mut damaged = wire.clone();
        damaged[bit / 8] ^= 1 << (bit % 8);
        let Ok(message) = Message::decode(damaged.into()) else {
            refused += 1;
            continue;
        };
        let mut group = Group::led(2, &configuration(&[0, 1], &[]));
        let now = group.now;
        for place in 0..2 {
            group.raft(place).handle_message(now, id(1 - place), message.clone());
            group.raft(place).poll(now, &mut Vec::new());
        }
    }
    assert!(refused > 0);
}
