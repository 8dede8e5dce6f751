//! How tokens age. The primary logs a clock in steps, with the new deadlines of the tokens that were used meanwhile.
//! Whether a token lives is then a fact of the log, on which all members agree whatever their own clocks say.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use rkyv::{Archive, Deserialize, Serialize};

use super::token::{Claims, TokenLife};
use super::{AuthChange, AuthState};
use crate::engine::sync::{AtomicU64, Mutex};
use crate::engine::types::Caller;

/// How many tokens may be alive past their first deadline, and how many uses a node holds for the log.
pub const PROLONGED_TOKENS_MAX: usize = 1 << 18;
pub const DEADLINES_PER_CHANGE_MAX: usize = 4096;
const STEPS_PER_TTL: u32 = 32;
const STEP_MIN: Duration = Duration::from_millis(50);
const STEP_MAX: Duration = Duration::from_secs(5);
/// The clock is up to a step behind at a use, and the next use takes up to two more to be logged.
const SPARE_STEPS: u32 = 3;

/// Milliseconds for which there has been a primary, with auth on. It never runs ahead of real time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub struct TokenTime(pub u64);

impl TokenTime {
    fn after(self, duration: Duration) -> Self {
        Self(self.0 + duration.as_millis() as u64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub struct TokenId {
    /// It holds until the log says otherwise, so a login writes nothing.
    pub(super) first_deadline: TokenTime,
    pub(super) nonce: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub struct TokenDeadline {
    deadline: TokenTime,
    token: TokenId,
}

/// The logged part.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct TokenAges {
    clock: TokenTime,
    /// The live tokens that have been prolonged, by id and by deadline.
    deadlines: OrdMap<TokenId, TokenTime>,
    due: OrdSet<TokenDeadline>,
}

impl TokenAges {
    #[inline]
    pub fn is_alive(&self, token: TokenId) -> bool {
        self.clock <= token.first_deadline || self.deadlines.contains_key(&token)
    }

    /// A token that has died is never prolonged, so it stays dead.
    fn would_prolong(&self, TokenDeadline { deadline, token }: TokenDeadline) -> bool {
        match self.deadlines.get(&token) {
            Some(logged) => *logged < deadline,
            None => (self.clock..deadline).contains(&token.first_deadline) && self.due.len() < PROLONGED_TOKENS_MAX,
        }
    }

    pub fn apply(&mut self, clock: TokenTime, prolonged: &[TokenDeadline]) {
        for &TokenDeadline { deadline, token } in prolonged {
            if let Some(earlier) = self.deadlines.insert(token, deadline) {
                self.due.remove(&TokenDeadline { deadline: earlier, token });
            }
            self.due.insert(TokenDeadline { deadline, token });
        }
        self.clock = clock;
        while let Some(&dead) = self.due.get_min().filter(|first| first.deadline < clock) {
            self.due.remove(&dead);
            self.deadlines.remove(&dead.token);
        }
    }
}

impl AuthState {
    /// The primary's next step: `elapsed` has passed since its last, and these tokens have been used.
    pub fn age_tokens(&self, elapsed: Duration, mut prolonged: Vec<TokenDeadline>) -> AuthChange {
        prolonged.retain(|wanted| self.ages.would_prolong(*wanted));
        AuthChange::AgeTokens { clock: self.ages.clock.after(elapsed), prolonged }
    }

    /// What a checkpoint holds besides [`AuthState::to_changes`]. A backup does without, since no token survives it.
    pub fn token_changes(&self) -> Vec<AuthChange> {
        let (clock, due) = (self.ages.clock, Vec::from_iter(self.ages.due.iter().copied()));
        let mut runs: Vec<_> = due.chunks(DEADLINES_PER_CHANGE_MAX).map(<[_]>::to_vec).collect();
        runs.extend((runs.is_empty() && clock > TokenTime(0)).then(Vec::new));
        runs.into_iter().map(|prolonged| AuthChange::AgeTokens { clock, prolonged }).collect()
    }
}

/// One node's uses of tokens that the log does not show yet.
pub struct TokenUses {
    /// Tells this from the other nodes of a simulation, which share one thread.
    instance: u64,
    ttl: Duration,
    wanted: Mutex<BTreeMap<TokenId, TokenTime>>,
}

impl TokenUses {
    pub fn new(ttl: Duration) -> Self {
        static INSTANCES: AtomicU64 = AtomicU64::new(0);
        Self { instance: INSTANCES.fetch_add(1, Relaxed), ttl, wanted: Mutex::default() }
    }

    /// How often the clock is logged.
    pub fn step(&self) -> Duration {
        (self.ttl / STEPS_PER_TTL).clamp(STEP_MIN, STEP_MAX)
    }

    fn deadline_from(&self, clock: TokenTime) -> TokenTime {
        clock.after(self.ttl + self.step() * SPARE_STEPS)
    }

    /// For a token that is issued now. `nonce` is random.
    pub fn new_life(&self, auth: &AuthState, nonce: u64) -> TokenLife {
        TokenLife::Sliding(TokenId { first_deadline: self.deadline_from(auth.ages.clock), nonce })
    }

    /// It takes the lock only for a token's first use on this thread in each step of the clock.
    #[inline]
    pub fn note(&self, auth: &AuthState, caller: &Caller) {
        let (Some(signer), Caller::Token(text) | Caller::HeldToken { token: text, .. }) = (&auth.signer, caller) else {
            return;
        };
        let now = (self.instance, auth.ages.clock);
        let first_use = |claims: &mut Claims| match claims.life {
            TokenLife::Sliding(token) if claims.noted.replace(now) != Some(now) => Some(token),
            _ => None,
        };
        if let Some(token) = signer.verify(text, |name| auth.salt_of(name), first_use) {
            self.extend([TokenDeadline { deadline: self.deadline_from(auth.ages.clock), token }]);
        }
    }

    pub fn extend(&self, uses: impl IntoIterator<Item = TokenDeadline>) {
        let mut wanted = self.wanted.lock();
        for TokenDeadline { deadline, token } in uses.into_iter().take(PROLONGED_TOKENS_MAX - wanted.len()) {
            let held = wanted.entry(token).or_default();
            *held = deadline.max(*held);
        }
    }

    /// Each is given again until `auth` shows it or its token has died, since any message or write may be lost.
    pub fn unlogged(&self, auth: &AuthState) -> Vec<TokenDeadline> {
        let mut wanted = self.wanted.lock();
        wanted.retain(|&token, &mut deadline| auth.ages.would_prolong(TokenDeadline { deadline, token }));
        wanted.iter().map(|(&token, &deadline)| TokenDeadline { deadline, token }).collect()
    }
}
