//! Why a request failed. etcd's clients match on the exact texts, so they are part of the interface.

/// The kind of a failure, numbered as gRPC numbers its status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorClass {
    InvalidArgument = 3,
    NotFound = 5,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    OutOfRange = 11,
    Unimplemented = 12,
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
}

macro_rules! errors {
    ($($name:ident = $code:literal, $class:ident, $text:literal;)*) => {
        /// A refusal by the server. Nothing was applied, unless [`Error::is_outcome_unknown`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
        #[cfg_attr(feature = "engine", derive(rkyv::Archive, rkyv::Serialize, rkyv::Deserialize))]
        pub enum Error {
            $(#[error($text)] $name = $code,)*
        }

        impl Error {
            pub const ALL: &[Self] = &[$(Self::$name),*];

            pub const fn class(self) -> ErrorClass {
                match self {
                    $(Self::$name => ErrorClass::$class,)*
                }
            }

            /// The error with this [`Error::code`].
            pub const fn from_code(code: u16) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

errors! {
    EmptyKey = 1, InvalidArgument, "etcdserver: key is not provided";
    KeyNotFound = 2, InvalidArgument, "etcdserver: key not found";
    ValueProvided = 3, InvalidArgument, "etcdserver: value is provided";
    LeaseProvided = 4, InvalidArgument, "etcdserver: lease is provided";
    TooManyOps = 5, InvalidArgument, "etcdserver: too many operations in txn request";
    DuplicateKey = 6, InvalidArgument, "etcdserver: duplicate key given in txn request";
    InvalidSortOption = 7, InvalidArgument, "etcdserver: invalid sort option";
    RequestTooLarge = 8, InvalidArgument, "etcdserver: request is too large";
    InvalidMemberUrls = 9, InvalidArgument, "etcdserver: given member URLs are invalid";
    UserNameEmpty = 10, InvalidArgument, "etcdserver: user name is empty";
    RoleNameEmpty = 11, InvalidArgument, "etcdserver: role name is empty";
    AuthFailed = 12, InvalidArgument, "etcdserver: authentication failed, invalid user ID or password";
    PermissionNotGiven = 13, InvalidArgument, "etcdserver: permission not given";
    InvalidAuthManagement = 14, InvalidArgument, "etcdserver: invalid auth management";
    WatchRangeEmpty = 15, InvalidArgument, "mvcc: watcher range is empty";
    DuplicateWatchId = 16, InvalidArgument, "mvcc: duplicate watch ID provided on the WatchStream";
    Malformed = 17, InvalidArgument, "flotilla: malformed request";
    AuthLimit = 19, InvalidArgument, "flotilla: past a limit on the size or number of users, roles or permissions";
    LeaseNotFound = 20, NotFound, "etcdserver: requested lease not found";
    MemberNotFound = 21, NotFound, "etcdserver: member not found";
    PermissionDenied = 25, PermissionDenied, "etcdserver: permission denied";
    NoSpace = 30, ResourceExhausted, "etcdserver: mvcc: database space exceeded";
    TooManyRequests = 31, ResourceExhausted, "etcdserver: too many requests";
    ResponseTooLarge = 32, ResourceExhausted, "flotilla: response is too large; set a limit or stream the range";
    TooManyKeysRead = 39, ResourceExhausted, "flotilla: the transaction reads too many keys; narrow its ranges and compares";
    LeaseExists = 40, FailedPrecondition, "etcdserver: lease already exists";
    NotPrimary = 41, FailedPrecondition, "etcdserver: not leader";
    BadTransferee = 42, FailedPrecondition, "etcdserver: bad leader transferee";
    NotForLearner = 43, FailedPrecondition, "etcdserver: rpc not supported for learner";
    MemberExists = 44, FailedPrecondition, "etcdserver: member ID already exist";
    PeerUrlsExist = 45, FailedPrecondition, "etcdserver: Peer URLs already exists";
    NotEnoughStarted = 46, FailedPrecondition, "etcdserver: re-configuration failed due to not enough started members";
    NotLearner = 47, FailedPrecondition, "etcdserver: can only promote a learner member";
    LearnerNotReady = 48, FailedPrecondition, "etcdserver: can only promote a learner member which is in sync with leader";
    TooManyLearners = 49, FailedPrecondition, "etcdserver: too many learner members in cluster";
    RootUserMissing = 50, FailedPrecondition, "etcdserver: root user does not exist";
    RootRoleMissing = 51, FailedPrecondition, "etcdserver: root user does not have root role";
    UserExists = 52, FailedPrecondition, "etcdserver: user name already exists";
    UserNotFound = 53, FailedPrecondition, "etcdserver: user name not found";
    RoleExists = 54, FailedPrecondition, "etcdserver: role name already exists";
    RoleNotFound = 55, FailedPrecondition, "etcdserver: role name not found";
    RoleNotGranted = 56, FailedPrecondition, "etcdserver: role is not granted to the user";
    PermissionNotGranted = 57, FailedPrecondition, "etcdserver: permission is not granted to the role";
    AuthNotEnabled = 58, FailedPrecondition, "etcdserver: authentication is not enabled";
    NotAnInteger = 59, FailedPrecondition, "flotilla: the value is not a decimal 64-bit integer";
    Compacted = 70, OutOfRange, "etcdserver: mvcc: required revision has been compacted";
    FutureRevision = 71, OutOfRange, "etcdserver: mvcc: required revision is a future revision";
    LeaseTtlTooLarge = 72, OutOfRange, "etcdserver: too large lease TTL";
    IntegerOverflow = 73, OutOfRange, "flotilla: the sum does not fit in a 64-bit integer";
    Unsupported = 75, Unimplemented, "flotilla: the request is not supported";
    NoPrimary = 80, Unavailable, "etcdserver: no leader";
    Stopped = 81, Unavailable, "etcdserver: server stopped";
    Unhealthy = 82, Unavailable, "etcdserver: unhealthy cluster";
    TimedOut = 83, Unavailable, "etcdserver: request timed out";
    PrimaryLost = 84, Unavailable, "etcdserver: request timed out, possibly due to previous leader failure";
    ConnectionLost = 85, Unavailable, "etcdserver: request timed out, possibly due to connection lost";
    ReceiptLapsed = 86, Unavailable, "flotilla: the record of an earlier attempt has lapsed, so the outcome is unknown";
    Corrupt = 90, DataLoss, "etcdserver: corrupt cluster";
    InvalidToken = 95, Unauthenticated, "etcdserver: invalid auth token";
    PasswordTooLong = 18, InvalidArgument, "bcrypt: password length exceeds 72 bytes";
    CallReused = 60, FailedPrecondition, "flotilla: the session has used this call number for another request";
    ResultTooLarge = 87, ResourceExhausted, "flotilla: the write was applied, but its result is too large to send";
    VerifyOnlyKey = 61, FailedPrecondition, "auth: token signing attempted with verify-only key";
    TtlTooShort = 74, OutOfRange, "flotilla: a time to live must be at least 100 ms";
}

impl Error {
    /// The error's number in the native protocol.
    pub const fn code(self) -> u16 {
        self as u16
    }

    /// True if a write that got this error may have been applied, or may yet be.
    pub const fn is_outcome_unknown(self) -> bool {
        matches!(
            self,
            Self::TimedOut | Self::PrimaryLost | Self::ConnectionLost | Self::ReceiptLapsed | Self::ResultTooLarge
        )
    }
}
