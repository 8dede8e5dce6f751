//! The connection, and the calls that it starts.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use flotilla::api::{LeaseId, Put, Range, Reply, Request, Response, Revision, Secret, WatchCreate};
use flotilla::client::{Cause, Client, Config, Credentials, Error, Result, tls_config};
use futures::{StreamExt, TryStreamExt, stream};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::{CLOSED, exception};
use crate::handles::{CacheCore, Feed, LeaseCore, LockCore};
use crate::ops::{Data, Keys, Op};
use crate::process::Process;
use crate::results::{Changes, KeyValue, OpResult, key_values};
use crate::task::{Task, locked, value};

fn invalid(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

fn duration(name: &str, seconds: f64) -> PyResult<Duration> {
    let duration = Duration::try_from_secs_f64(seconds).ok().filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| invalid(format!("{name} must be a positive number of seconds, not {seconds}")))
}

fn whole_seconds(ttl: f64) -> PyResult<i64> {
    Ok(duration("ttl", ttl)?.as_secs_f64().ceil() as i64)
}

#[pyclass(frozen, module = "flotilla._native")]
pub struct Core {
    client: Mutex<Option<Client>>,
    process: Process,
}

impl Core {
    fn client(&self) -> PyResult<Client> {
        self.process.check()?;
        let client = locked(&self.client).clone();
        client.ok_or_else(|| exception(CLOSED))
    }

    fn task<T, F>(&self, call: impl FnOnce(Client) -> F) -> PyResult<Task>
    where
        F: Future<Output = Result<T>> + Send + 'static,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        Ok(Task::new(call(self.client()?)))
    }
}

#[pymethods]
impl Core {
    #[new]
    fn new(
        endpoints: Vec<String>,
        timeout: f64,
        credentials: Option<(String, String)>,
        ca: Option<PathBuf>,
        identity: Option<(PathBuf, PathBuf)>,
        read_from_followers: bool,
    ) -> PyResult<Self> {
        let mut config = Config::new(endpoints).map_err(invalid)?;
        config.timeout = duration("timeout", timeout)?;
        config.read_from_followers = read_from_followers;
        config.credentials = credentials.map(|(user, password)| Credentials { user, password: Secret(password) });
        let identity = identity.as_ref().map(|(certificate, key)| (&**certificate, &**key));
        config.tls = ca.map(|ca| tls_config(&ca, identity)).transpose().map_err(invalid)?;
        if config.tls.is_none() && (identity.is_some() || config.endpoints.iter().any(|endpoint| endpoint.requires_tls))
        {
            return Err(invalid("TLS needs ca, to check the server's certificate"));
        }
        Ok(Self { client: Mutex::new(Some(Client::blocking(config)?)), process: Process::current() })
    }

    fn close(&self) {
        locked(&self.client).take();
    }

    fn execute(&self, op: &Op) -> PyResult<Task> {
        let request = Request::Kv(op.op.clone());
        self.task(|client| async move {
            match client.call(request).await? {
                Reply { header, response: Response::Kv(result) } => Ok(OpResult::new(header.revision, result)),
                _ => Err(Error::OutcomeUnknown(Cause::Protocol)),
            }
        })
    }

    fn put(&self, key: Data, value: Data, lease: i64, ttl: Option<f64>) -> PyResult<Task> {
        let put = Put { lease: LeaseId(lease), ..Put::new(key.0, value.0) };
        let ttl = ttl.map(|ttl| duration("ttl", ttl)).transpose()?;
        self.task(|client| async move {
            let answer =
                if let Some(ttl) = ttl { client.execute_with_ttl(put, ttl).await } else { client.execute(put).await };
            Ok(answer?.header.revision.0)
        })
    }

    fn add(&self, key: Data, delta: i64, ttl: Option<f64>) -> PyResult<Task> {
        let ttl = ttl.map(|ttl| duration("ttl", ttl)).transpose()?;
        self.task(|client| async move {
            if let Some(ttl) = ttl {
                client.add_with_ttl(key.0, delta, ttl).await
            } else {
                client.add(key.0, delta).await
            }
        })
    }

    fn get(&self, key: Data, local: bool) -> PyResult<Task> {
        self.task(|client| async move {
            Ok(if local { client.get_local(key.0).await? } else { client.get(key.0).await? }.map(KeyValue))
        })
    }

    fn list(&self, keys: Keys) -> PyResult<Task> {
        self.task(|client| async move { client.list(keys.0).await.map(key_values) })
    }

    fn delete(&self, keys: Keys) -> PyResult<Task> {
        self.task(|client| async move { client.delete(keys.0).await })
    }

    fn take(&self, keys: Keys) -> PyResult<Task> {
        self.task(|client| async move { Ok(client.take(keys.0).await?.map(KeyValue)) })
    }

    fn compact(&self, revision: i64) -> PyResult<Task> {
        self.task(|client| async move { client.compact(Revision(revision)).await.map(|()| None::<bool>) })
    }

    /// Its items are lists of keys.
    fn scan(&self, keys: Keys, revision: i64, keys_only: bool) -> PyResult<Feed> {
        let range = Range { revision: Revision(revision), keys_only, ..Range::new(keys.0) };
        Ok(Feed::new(self.client()?.range_stream(range).map_ok(|chunk| value(key_values(chunk.result.kvs)))))
    }

    fn watch(&self, keys: Keys, start_revision: i64, previous: bool) -> PyResult<Task> {
        let start_revision = Revision(start_revision);
        let create = WatchCreate { span: keys.0, start_revision, prev_kv: previous, ..WatchCreate::default() };
        self.task(|client| async move {
            let mut watch = client.watch_with(create).await?;
            watch.notify_stale();
            Ok(Feed::new(stream::poll_fn(move |context| {
                watch.poll_next_unpin(context).map_ok(|changes| value(Changes::new(changes, watch.is_stale())))
            })))
        })
    }

    fn cache(&self, keys: Keys) -> PyResult<Task> {
        self.task(|client| async move { Ok(CacheCore::new(client.cache(keys.0).await?)) })
    }

    fn lease(&self, ttl: f64) -> PyResult<Task> {
        let ttl_seconds = whole_seconds(ttl)?;
        self.task(
            |client| async move { client.lease(ttl_seconds).await.map(|lease| LeaseCore::new(client.clone(), lease)) },
        )
    }

    fn lock(&self, name: Data, ttl: f64) -> PyResult<Task> {
        let ttl_seconds = whole_seconds(ttl)?;
        self.task(|client| async move {
            let lock = client.lock(name.0, ttl_seconds).await?;
            Ok(LockCore::new(client, lock))
        })
    }
}
