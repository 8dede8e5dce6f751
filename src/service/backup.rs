//! An online backup.

use std::rc::Rc;

use bytes::Bytes;
use futures::Stream;

use super::Service;
use crate::api::Error;
use crate::types::Caller;

impl Service {
    pub fn backup(self: &Rc<Self>, _caller: Caller) -> impl Stream<Item = Result<Bytes, Error>> + use<> {
        futures::stream::iter([Err(Error::Unsupported)])
    }
}
