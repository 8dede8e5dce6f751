//! What a majority of the voters agrees on.

use smallvec::SmallVec;

use crate::api::MemberId;

/// The highest value that a majority of `voters` has reached, or the default if there are none.
pub(super) fn reached<T: Copy + Default + Ord>(voters: &[MemberId], value_of: impl Fn(MemberId) -> T) -> T {
    let mut values: SmallVec<[T; 7]> = voters.iter().copied().map(value_of).collect();
    values.sort_unstable_by(|left, right| right.cmp(left));
    values.get(voters.len() / 2).copied().unwrap_or_default()
}

pub(super) fn is_won(voters: &[MemberId], votes: &[MemberId]) -> bool {
    reached(voters, |voter| votes.contains(&voter))
}
