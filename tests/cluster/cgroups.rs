//! Members that are filled to their quota, each under a memory limit, survive all that a full store has to do.
//!
//! They take minutes, and need a control group in which they may make others: see docs/contributing.md.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use flotilla::api::{AlarmRequest, Error, LeaseId, LeaseRequest, Put, Request, Span};
use flotilla::client::{self, Client, Wait};
use futures::future::join_all;

use crate::support::snapshot::{save, succeeds};
use crate::support::{Cluster, Node, eventually, scratch, wait_until};

const PARENT_VARIABLE: &str = "FLOTILLA_TEST_CGROUP";
const LEASE_TTL_SECONDS: i64 = 86_400;

/// A control group, which is removed once its process has ended.
pub struct Limit(PathBuf);

impl Limit {
    pub fn new(mib: u64) -> Self {
        let parent = std::env::var_os(PARENT_VARIABLE).unwrap_or_else(|| panic!("{PARENT_VARIABLE} is not set"));
        let limit = Self(Path::new(&parent).join(format!("flotilla-{:x}", fastrand::u64(..))));
        fs::create_dir(&limit.0).unwrap();
        let files = ["memory.max", "memory.limit_in_bytes"].map(|name| limit.0.join(name));
        let file = files.iter().find(|file| file.exists()).expect("the group has the memory controller");
        fs::write(file, (mib << 20).to_string()).unwrap();
        limit
    }

    pub fn start(&self, node: &mut Node) {
        let mut command = Command::new("sh");
        command.args(["-c", r#"echo $$ > "$GROUP/cgroup.procs" && exec "$0" serve "$@""#]);
        command.arg(crate::support::program()).env("GROUP", &self.0);
        node.start_with(command);
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        fs::remove_dir(&self.0).ok();
    }
}

#[derive(Clone, Copy)]
enum Shape {
    SmallKeys,
    LargeValues,
    History,
    Leases,
}

impl Shape {
    async fn write(self, client: &Client, number: u32) -> client::Result<()> {
        let key = format!("key{number:09}");
        match self {
            Self::SmallKeys => client.put(key, "v").await.map(drop),
            Self::LargeValues => client.put(key, vec![7; 1 << 20]).await.map(drop),
            Self::History => client.put(format!("key{}", number % 1000), [7; 256]).await.map(drop),
            Self::Leases => {
                let lease = LeaseId(i64::from(number) + 1);
                let grant = LeaseRequest::Grant { id: lease, ttl_seconds: LEASE_TTL_SECONDS };
                client.call(Request::Lease(grant)).await?;
                client.execute(Put { lease, ..Put::new(key, "v") }).await.map(drop)
            }
        }
    }

    fn fill(self, client: &Client) {
        let at_once = if matches!(self, Self::LargeValues) { 4 } else { 1000 };
        for first in (0..u32::MAX - at_once).step_by(at_once as usize) {
            let outcomes = join_all((first..first + at_once).map(|number| self.write(client, number))).wait();
            if let Some(error) = outcomes.into_iter().find_map(Result::err) {
                return assert_eq!(error, Error::NoSpace.into());
            }
        }
        panic!("the quota was never reached");
    }
}

fn survive(mib: u64, shards: usize, shape: Shape) {
    let limits = [(); 3].map(|()| Limit::new(mib));
    let mut cluster = Cluster::plan(3, "http", &[&format!("--shards={shards}")]);
    let bring_up = |cluster: &mut Cluster, index: usize| {
        limits[index].start(&mut cluster[index]);
        cluster[index].wait_until_serving();
    };
    limits.iter().zip(&mut cluster.nodes).for_each(|(limit, node)| limit.start(node));
    cluster.start_all();
    let (client, away) = (cluster.client(), cluster.follower());

    cluster[away].kill();
    shape.fill(&client);
    bring_up(&mut cluster, away);

    let primary = cluster.primary();
    cluster[primary].kill();
    bring_up(&mut cluster, primary);

    cluster[away].kill();
    fs::remove_dir_all(cluster[away].data_dir()).unwrap();
    bring_up(&mut cluster, away);

    succeeds(&mut save(&scratch().path().join("backup"), &cluster[away]));

    client.delete(Span::all()).wait().unwrap();
    client.call(Request::Compact { revision: client.revision(), physical: true }).wait().unwrap();
    eventually("a write is taken again", || {
        for alarm in client.execute(AlarmRequest::List).wait()?.result {
            client.execute(AlarmRequest::Disarm(alarm)).wait()?;
        }
        client.put("cured", "").wait()
    });
    for node in &mut cluster.nodes {
        node.wait_until_serving();
        wait_until("the member has the write", || node.client().get("cured").wait().is_ok_and(|kv| kv.is_some()));
    }
}

macro_rules! cases {
    ($($name:ident: $mib:literal, $shards:literal;)*) => {$(
        mod $name {
            cases!(@ $mib, $shards: small_keys SmallKeys, large_values LargeValues, history History, leases Leases);
        }
    )*};
    (@ $mib:literal, $shards:literal: $($name:ident $shape:ident),*) => {$(
        #[test]
        #[ignore = "it needs a control group"]
        fn $name() {
            super::survive($mib, $shards, super::Shape::$shape);
        }
    )*};
}

cases! {
    in_256_mib_with_1_shard: 256, 1;
    in_256_mib_with_15_shards: 256, 15;
    in_1_gib_with_1_shard: 1024, 1;
    in_1_gib_with_15_shards: 1024, 15;
}
