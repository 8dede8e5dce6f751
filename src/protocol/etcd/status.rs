//! How a call fails, in gRPC's terms.

use std::borrow::Cow;

use http::StatusCode;

use super::framing::FramingError;
use crate::api::{Error, ErrorClass};

/// gRPC's status codes, but for success. `Debug` spells them as Go does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Unknown = 2,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    NotFound = 5,
    PermissionDenied = 7,
    ResourceExhausted = 8,
    FailedPrecondition = 9,
    OutOfRange = 11,
    Unimplemented = 12,
    Internal = 13,
    Unavailable = 14,
    DataLoss = 15,
    Unauthenticated = 16,
}

impl Code {
    /// What the gateway answers.
    pub fn http_status(self) -> StatusCode {
        match self {
            Self::InvalidArgument | Self::FailedPrecondition | Self::OutOfRange => StatusCode::BAD_REQUEST,
            Self::Unauthenticated => StatusCode::UNAUTHORIZED,
            Self::PermissionDenied => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Self::Unknown | Self::Internal | Self::DataLoss => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub code: Code,
    pub message: Cow<'static, str>,
}

impl Status {
    pub const DEADLINE_EXCEEDED: Self = Self::fixed(Code::DeadlineExceeded, "context deadline exceeded");

    pub const fn fixed(code: Code, message: &'static str) -> Self {
        Self { code, message: Cow::Borrowed(message) }
    }

    pub fn new(code: Code, message: impl ToString) -> Self {
        Self { code, message: message.to_string().into() }
    }

    /// The number that reports how a call ended.
    pub fn number_of<T>(ending: &Result<T, Self>) -> u32 {
        ending.as_ref().map_or_else(|status| status.code as u32, |_| 0)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.class() {
            ErrorClass::InvalidArgument => Code::InvalidArgument,
            ErrorClass::NotFound => Code::NotFound,
            ErrorClass::PermissionDenied => Code::PermissionDenied,
            ErrorClass::ResourceExhausted => Code::ResourceExhausted,
            ErrorClass::FailedPrecondition => Code::FailedPrecondition,
            ErrorClass::OutOfRange => Code::OutOfRange,
            ErrorClass::Unimplemented => Code::Unimplemented,
            ErrorClass::Unavailable => Code::Unavailable,
            ErrorClass::DataLoss => Code::DataLoss,
            ErrorClass::Unauthenticated => Code::Unauthenticated,
        };
        Self::new(code, error)
    }
}

impl From<FramingError> for Status {
    fn from(error: FramingError) -> Self {
        match error {
            FramingError::TooLarge { .. } => Self::new(Code::ResourceExhausted, error),
            FramingError::Compressed => Self::new(Code::Unimplemented, error),
        }
    }
}

impl From<prost::DecodeError> for Status {
    fn from(error: prost::DecodeError) -> Self {
        Self::new(Code::Internal, format_args!("grpc: error unmarshalling request: {error}"))
    }
}
