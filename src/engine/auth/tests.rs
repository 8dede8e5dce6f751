use std::time::Duration;

use bytes::Bytes;

use super::*;
use crate::api::AuthRequest::*;
use crate::api::{
    Add, Alarm, AlarmKind, AlarmRequest, Compare, CompareOperator, CompareTarget, Delete, LeaseRequest, MemberId,
    MemberRequest, Op, Put, Range, Request, Revision, Txn,
};
use crate::engine::types::{Caller, Encode, decode};

const NOW: u64 = 1_800_000_000;
const TTL: Duration = Duration::from_secs(300);
const DENIED: Result<(), Error> = Err(Error::PermissionDenied);

struct Store {
    state: AuthState,
    random: fastrand::Rng,
}

fn hashed(text: &str) -> Password {
    Password::Hashed(Secret(format!("hash of {text}")))
}

fn add_user(user: &str) -> AuthRequest {
    UserAdd { user: user.into(), password: hashed(user) }
}

fn grant_role(user: &str, role: &str) -> AuthRequest {
    UserGrantRole { user: user.into(), role: role.into() }
}

fn grant(role: &str, access: Access, span: Span) -> AuthRequest {
    RoleGrantPermission { role: role.into(), permission: Permission { access, span } }
}

fn certificate(name: &'static str) -> Caller {
    Caller::Certificate(name.into())
}

fn put(key: &'static str, prev_kv: bool) -> Op {
    Op::Put(Put { key: key.into(), prev_kv, ..Put::default() })
}

fn get(span: Span) -> Op {
    Op::Range(Range { span, ..Range::default() })
}

impl Store {
    fn empty() -> Self {
        Self { state: AuthState::default(), random: fastrand::Rng::with_seed(1) }
    }

    /// Auth is on, and alice holds the role `app`: she reads `r/`, writes `w/`, and does both in `rw/`.
    fn with_alice() -> Self {
        let mut store = Self::empty();
        store.run_all([
            add_user(ROOT),
            grant_role(ROOT, ROOT),
            add_user("alice"),
            RoleAdd { role: "app".into() },
            grant_role("alice", "app"),
            grant("app", Access::Read, Span::prefix("r/")),
            grant("app", Access::Write, Span::prefix("w/")),
            grant("app", Access::ReadWrite, Span::prefix("rw/")),
            Enable,
        ]);
        store
    }

    fn run(&mut self, request: AuthRequest) -> Result<(), Error> {
        let change = self.state.evaluate(&request, std::array::from_fn(|_| self.random.u8(..)))?;
        self.state.apply(&decode(&change.encode()).unwrap());
        Ok(())
    }

    fn run_all(&mut self, requests: impl IntoIterator<Item = AuthRequest>) {
        requests.into_iter().for_each(|request| self.run(request).unwrap());
    }

    fn ask(&self, request: AuthRequest) -> Result<AuthResponse, Error> {
        self.state.answer(&request, || TokenLife::Fixed { expiry_unix_seconds: NOW + TTL.as_secs() })
    }

    fn log_in(&self, user: &str) -> Caller {
        let password = Password::Hashed(self.state.password_hash(user).unwrap());
        match self.ask(Authenticate { user: user.into(), password }) {
            Ok(AuthResponse::Token(Secret(token))) => Caller::Token(token.into()),
            other => panic!("{other:?}"),
        }
    }

    fn check(&self, caller: &Caller, op: Op) -> Result<(), Error> {
        self.state.authorize(caller, &Request::Kv(op), NOW)
    }
}

#[test]
fn returning_a_value_needs_read_and_changing_one_needs_write() {
    let store = Store::with_alice();
    let alice = store.log_in("alice");
    for (key, reads, writes) in [("r/k", true, false), ("w/k", false, true), ("rw/k", true, true), ("x", false, false)]
    {
        let delete = |prev_kv| Op::Delete(Delete { span: Span::key(key), prev_kv });
        for (op, permitted) in [
            (get(Span::key(key)), reads),
            (put(key, false), writes),
            (delete(false), writes),
            (put(key, true), reads && writes),
            (delete(true), reads && writes),
            (Op::Add(Add { key: key.into(), delta: 1 }), reads && writes),
        ] {
            let expected = if permitted { Ok(()) } else { DENIED };
            let untaken = |op| Op::Txn(Txn { failure: vec![op], ..Txn::default() });
            let nested = Op::Txn(Txn { success: vec![put("rw/fine", true), untaken(op.clone())], ..Txn::default() });
            assert_eq!(store.check(&alice, nested), expected, "nested {op:?}");
            assert_eq!(store.check(&alice, op.clone()), expected, "{op:?}");
        }
    }
}

#[test]
fn a_nested_compare_needs_read() {
    let store = Store::with_alice();
    let comparing = |key| {
        let compare =
            Compare { span: Span::key(key), operator: CompareOperator::Equal, target: CompareTarget::Version(1) };
        Op::Txn(Txn { success: vec![Op::Txn(Txn { compare: vec![compare], ..Txn::default() })], ..Txn::default() })
    };
    assert_eq!(store.check(&certificate("alice"), comparing("r/k")), Ok(()));
    assert_eq!(store.check(&certificate("alice"), comparing("w/k")), DENIED);
}

#[test]
fn a_span_is_permitted_exactly_when_each_of_its_keys_is() {
    // Every gap between two bounds holds a probe, so checking the probes is checking all keys.
    let bounds: Vec<Bytes> = (b'a'..=b'f').flat_map(|byte| [vec![byte].into(), vec![byte, 0].into()]).collect();
    let probes: Vec<Bytes> = bounds.iter().flat_map(|key| [key.clone(), [key, &b"\0"[..]].concat().into()]).collect();
    let mut random = fastrand::Rng::with_seed(7);
    let mut random_span = || {
        let (key, end) = (random.choice(&bounds).unwrap().clone(), random.choice(&bounds).unwrap().clone());
        match random.u8(..8) {
            0 => Span::from_key(key),
            1..4 => Span::key(key),
            _ => Span::between(key, end),
        }
    };
    let mut verdicts = [0; 2];
    for _ in 0..100 {
        let mut store = Store::with_alice();
        store.run_all([RoleDelete { role: "app".into() }]);
        let mut granted = Vec::new();
        for role in ["one", "two", "three"] {
            store.run_all([RoleAdd { role: role.into() }, grant_role("alice", role)]);
            for span in [random_span(), random_span()].into_iter().filter(|span| !span.is_empty()) {
                store.run_all([grant(role, Access::Read, span.clone())]);
                granted.push(span);
            }
        }
        for _ in 0..30 {
            let span = random_span();
            let mut keys = probes.iter().filter(|key| span.contains(key)).chain([&span.key]);
            let expected = keys.all(|key| granted.iter().any(|each| each.contains(key)));
            let verdict = store.state.authorize_span(&certificate("alice"), Access::Read, &span, NOW);
            assert_eq!(verdict.is_ok(), expected, "{span:?} under {granted:?}");
            verdicts[usize::from(expected)] += 1;
        }
    }
    assert!(verdicts.iter().all(|&count| count > 500), "{verdicts:?}");
}

#[test]
fn each_request_needs_root_or_a_login_or_nothing() {
    let store = Store::with_alice();
    let callers = [store.log_in(ROOT), store.log_in("alice"), certificate("nobody"), Caller::Anonymous];
    let (ok, anonymous) = (Ok(()), Err(Error::UserNameEmpty));
    let root_only = [ok, DENIED, Err(Error::UserNotFound), anonymous];
    let own = [ok, ok, Err(Error::UserNotFound), anonymous];
    let any_login = [ok, ok, ok, anonymous];
    for (request, expected) in [
        (Request::Compact { revision: Revision(1), physical: false }, root_only),
        (Request::Hash { revision: Revision(0) }, root_only),
        (Request::MovePrimary { target: MemberId(1) }, root_only),
        (Request::Member(MemberRequest::Remove { id: MemberId(1) }), root_only),
        (Request::Alarm(AlarmRequest::Disarm(Alarm { member: MemberId(1), kind: AlarmKind::NoSpace })), root_only),
        (Request::Auth(Disable), root_only),
        (Request::Auth(UserList), root_only),
        (Request::Auth(grant_role("alice", ROOT)), root_only),
        (Request::Auth(UserChangePassword { user: "alice".into(), password: hashed("new") }), root_only),
        (Request::Auth(UserGet { user: ROOT.into() }), root_only),
        (Request::Auth(RoleGet { role: "other".into() }), root_only),
        (Request::Auth(UserGet { user: "alice".into() }), own),
        (Request::Auth(RoleGet { role: "app".into() }), own),
        (Request::Status, any_login),
        (Request::Member(MemberRequest::List { linearizable: false }), any_login),
        (Request::Alarm(AlarmRequest::List), any_login),
        (Request::Lease(LeaseRequest::List), any_login),
        (Request::Auth(Status), [ok; 4]),
        (Request::Kv(get(Span::all())), [ok, DENIED, DENIED, anonymous]),
        (Request::Take(Span::all()), [ok, DENIED, DENIED, anonymous]),
        (
            crate::api::Expiring { write: crate::api::Put::new("\0", "").into(), ttl_milliseconds: 100 }.into(),
            [ok, DENIED, DENIED, anonymous],
        ),
    ] {
        assert_eq!(
            callers.each_ref().map(|caller| store.state.authorize(caller, &request, NOW)),
            expected,
            "{request:?}"
        );
        assert_eq!(store.state.authorize(&Caller::Internal, &request, NOW), ok);
        assert_eq!(AuthState::default().authorize(&Caller::Token("stale".into()), &request, NOW), ok);
    }
    assert_eq!(callers.each_ref().map(|caller| store.state.authorize_root(caller, NOW)), root_only);
}

#[test]
fn one_foreign_key_puts_a_lease_out_of_reach_of_all_but_the_server() {
    let store = Store::with_alice();
    let check = |caller, keys: &[&str]| {
        let first_from = |from: &[u8]| keys.iter().map(|key| key.as_bytes()).filter(|key| *key >= from).min();
        store.state.authorize_keys(&caller, Access::Write, first_from, NOW)
    };
    assert_eq!(check(certificate("alice"), &["w/a", "rw/b"]), Ok(()));
    assert_eq!(check(certificate("alice"), &["w/a", "r/b"]), DENIED);
    assert_eq!(check(certificate("alice"), &["rw/a", "rw/b", "s", "w/a"]), DENIED);
    assert_eq!(check(Caller::Internal, &["w/a", "r/b"]), Ok(()));
}

#[test]
fn a_replica_built_from_a_checkpoint_makes_the_same_decisions() {
    let mut store = Store::with_alice();
    let alice = store.log_in("alice");
    store.run_all([grant("app", Access::Write, Span::key("late")), add_user("bob"), UserDelete { user: "bob".into() }]);
    let mut replica = Store::empty();
    let changes: Vec<AuthChange> = decode(&store.state.to_changes().encode()).unwrap();
    changes.iter().for_each(|change| replica.state.apply(change));
    assert_eq!(replica.state, store.state);
    assert_eq!(replica.check(&alice, put("late", false)), Ok(()));
    assert_eq!(replica.check(&alice, put("later", false)), DENIED);
}

#[test]
fn a_token_dies_with_its_password_its_user_or_its_key() {
    for requests in [
        vec![UserChangePassword { user: "alice".into(), password: hashed("alice") }],
        vec![UserDelete { user: "alice".into() }],
        vec![UserDelete { user: "alice".into() }, add_user("alice"), grant_role("alice", "app")],
        vec![Disable, Enable],
    ] {
        let mut store = Store::with_alice();
        let alice = store.log_in("alice");
        store.run_all([add_user("bob"), Enable]);
        assert_eq!(store.check(&alice, put("w/k", false)), Ok(()));
        store.run_all(requests);
        assert_eq!(store.check(&alice, put("w/k", false)), Err(Error::InvalidToken));
        let log_in_again = Request::Auth(Authenticate { user: "alice".into(), password: Password::None });
        assert_eq!(store.state.authorize(&alice, &log_in_again, NOW), Ok(()));
    }
}

#[test]
fn an_expired_or_damaged_token_is_invalid() {
    let store = Store::with_alice();
    let Caller::Token(token) = store.log_in(ROOT) else { unreachable!() };
    let check = |token: &[u8], at| store.state.authorize_root(&Caller::Token(token.to_vec().into()), at);
    assert_eq!(check(&token, NOW + TTL.as_secs()), Ok(()));
    assert_eq!(check(&token, NOW + TTL.as_secs() + 1), Err(Error::InvalidToken));
    assert_eq!(check(&[b'A'; 1 << 20], NOW), Err(Error::InvalidToken));
    for at in 0..token.len() {
        let mut damaged = token.to_vec();
        damaged[at] = if damaged[at] == b'B' { b'C' } else { b'B' };
        assert_eq!(check(&damaged, NOW), Err(Error::InvalidToken));
        assert_eq!(check(&token[..at], NOW), Err(Error::InvalidToken));
    }
}

#[test]
fn only_the_stored_hash_logs_in() {
    let mut store = Store::with_alice();
    store.run_all([
        UserAdd { user: "robot".into(), password: Password::None },
        UserChangePassword { user: "robot".into(), password: hashed("robot") },
        UserChangePassword { user: ROOT.into(), password: Password::None },
    ]);
    for (user, password) in [
        ("alice", hashed("other")),
        ("alice", Password::Plain(Secret("hash of alice".into()))),
        ("alice", Password::None),
        ("robot", hashed("robot")),
        ("nobody", hashed("nobody")),
        (ROOT, Password::Hashed(Secret::default())),
    ] {
        assert_eq!(store.ask(Authenticate { user: user.into(), password }), Err(Error::AuthFailed), "{user}");
    }
    store.run_all([Disable]);
    assert_eq!(store.ask(Authenticate { user: "alice".into(), password: hashed("alice") }), Err(Error::AuthNotEnabled));
}

#[test]
fn taking_a_permission_away_binds_a_live_token_at_once() {
    for requests in [
        vec![grant("app", Access::Read, Span::prefix("w/"))],
        vec![RoleRevokePermission { role: "app".into(), span: Span::prefix("w/") }],
        vec![UserRevokeRole { user: "alice".into(), role: "app".into() }],
        vec![
            RoleDelete { role: "app".into() },
            RoleAdd { role: "app".into() },
            grant("app", Access::Write, Span::all()),
        ],
    ] {
        let mut store = Store::with_alice();
        let alice = store.log_in("alice");
        store.run_all(requests);
        assert_eq!(store.check(&alice, put("w/k", false)), DENIED);
    }
}

#[test]
fn bad_management_gets_its_error() {
    let mut store = Store::empty();
    assert_eq!(store.run(Enable), Err(Error::RootUserMissing));
    store.run_all([add_user(ROOT)]);
    assert_eq!(store.run(Enable), Err(Error::RootRoleMissing));

    let mut store = Store::with_alice();
    let long = "n".repeat(PERMISSION_KEY_BYTES_MAX + 1);
    for (request, error) in [
        (add_user(""), Error::UserNameEmpty),
        (add_user("alice"), Error::UserExists),
        (add_user(&long), Error::AuthLimit),
        (UserAdd { user: "bob".into(), password: Password::Plain(Secret("plain".into())) }, Error::Malformed),
        (UserDelete { user: ROOT.into() }, Error::InvalidAuthManagement),
        (UserDelete { user: "bob".into() }, Error::UserNotFound),
        (grant_role("alice", "none"), Error::RoleNotFound),
        (UserRevokeRole { user: ROOT.into(), role: ROOT.into() }, Error::InvalidAuthManagement),
        (UserRevokeRole { user: "alice".into(), role: ROOT.into() }, Error::RoleNotGranted),
        (RoleAdd { role: String::new() }, Error::RoleNameEmpty),
        (RoleAdd { role: "app".into() }, Error::RoleExists),
        (RoleAdd { role: long.clone() }, Error::AuthLimit),
        (RoleDelete { role: ROOT.into() }, Error::InvalidAuthManagement),
        (grant("none", Access::Read, Span::key("k")), Error::RoleNotFound),
        (grant("app", Access::Read, Span::key("")), Error::InvalidAuthManagement),
        (grant("app", Access::Read, Span::between("b", "b")), Error::InvalidAuthManagement),
        (grant("app", Access::Read, Span::key(long.clone())), Error::AuthLimit),
        (RoleRevokePermission { role: "app".into(), span: Span::key("r/") }, Error::PermissionNotGranted),
    ] {
        assert_eq!(store.run(request.clone()), Err(error), "{request:?}");
    }
}

#[test]
fn a_full_role_takes_no_new_span_but_may_change_a_listed_one() {
    let mut store = Store::empty();
    let permission = |number: usize| Permission { access: Access::Read, span: Span::key(number.to_string()) };
    let permissions = (0..PERMISSIONS_PER_ROLE_MAX).map(permission).collect();
    store.state.apply(&AuthChange::SetRole { name: "full".into(), permissions });
    assert_eq!(store.run(grant("full", Access::Write, Span::key("new"))), Err(Error::AuthLimit));
    assert_eq!(store.run(grant("full", Access::Write, Span::key("7"))), Ok(()));
}

#[test]
fn the_revision_counts_changes_as_etcd_does() {
    let mut store = Store::with_alice();
    store.run_all([Enable, grant_role("alice", "app")]);
    assert_eq!(store.ask(Status), Ok(AuthResponse::Status { enabled: true, revision: 9 }));
    store.run_all([Disable, Disable]);
    assert_eq!(store.ask(Status), Ok(AuthResponse::Status { enabled: false, revision: 10 }));
}

#[test]
fn debug_output_hides_hashes_and_the_signing_key() {
    let mut store = Store::with_alice();
    store.state.apply(&AuthChange::Enable(token::SigningKey([171; 32])));
    let text = format!("{:?} {:?}", store.state, store.state.to_changes());
    assert!(text.contains("alice") && !text.contains("hash of") && !text.contains("171, 171"), "{text}");
}

#[test]
fn a_use_prolongs_a_live_token_and_never_a_dead_one() {
    let (mut store, uses) = (Store::with_alice(), TokenUses::new(TTL));
    let [used, idle, late] = [1, 2, 3].map(|nonce| {
        Caller::Token(store.state.issue_token(ROOT, uses.new_life(&store.state, nonce)).unwrap().0.into())
    });
    let (laggard, stale) = (TokenUses::new(TTL), store.state.clone());
    let step = |state: &mut AuthState| state.apply(&state.age_tokens(TTL * 2 / 3, uses.unlogged(state)));
    step(&mut store.state);
    uses.note(&store.state, &used);
    laggard.note(&store.state, &late);
    step(&mut store.state);
    assert_eq!(store.state.authorize_root(&used, u64::MAX), Ok(()), "the time of day plays no part");
    let mut replica = AuthState::default();
    store.state.to_changes().iter().chain(&store.state.token_changes()).for_each(|change| replica.apply(change));
    assert_eq!(replica, store.state);

    store.state.apply(&store.state.age_tokens(Duration::ZERO, laggard.unlogged(&stale)));
    for dead in [&idle, &late] {
        assert_eq!(store.state.authorize_root(dead, 0), Err(Error::InvalidToken));
        assert_eq!(store.state.authorize_root(&dead.held(), 0), Ok(()));
    }
    step(&mut store.state);
    assert_eq!(store.state.authorize_root(&used, 0), Err(Error::InvalidToken));
    assert!(store.state.permits_as(&stale) && uses.unlogged(&store.state).is_empty());
}

#[test]
fn a_change_is_about_as_large_as_it_says() {
    let mut store = Store::with_alice();
    for role in (0..50).map(|number| format!("{number:1000}")) {
        let span = Span::key(role.clone());
        store.run_all([RoleAdd { role: role.clone() }, grant_role("alice", &role), grant("app", Access::Read, span)]);
    }
    for change in store.state.to_changes() {
        assert!(change.encode().len() <= change.size_bytes() + 128, "{change:?}");
    }
}
