//! The client's errors, as the exceptions in `flotilla/errors.py`.

use flotilla::client::{Cause, Error};
use pyo3::{PyErr, import_exception};

import_exception!(flotilla.errors, Refused);
import_exception!(flotilla.errors, NotApplied);
import_exception!(flotilla.errors, OutcomeUnknown);
import_exception!(flotilla.errors, Compacted);

pub const CLOSED: Error = Error::NotApplied(Cause::Stopped);

pub fn exception(error: Error) -> PyErr {
    let (message, code) = (error.to_string(), error.server_error().map(|error| error.code()));
    match error {
        Error::Refused(_) => Refused::new_err((message, code)),
        Error::NotApplied(_) => NotApplied::new_err((message, code)),
        Error::OutcomeUnknown(_) => OutcomeUnknown::new_err((message, code)),
        Error::Compacted(revision) => Compacted::new_err((message, code, revision.0)),
    }
}
