//! `lease`.

use std::num::ParseIntError;
use std::time::Duration;

use clap::Subcommand;
use serde_json::{Value, json};

use crate::api::{Error, Header, LeaseId, LeaseInfo};
use crate::cli::output::{Printer, bytes_json, header_json};
use crate::client::{Answer, Client};

#[derive(Subcommand)]
pub enum LeaseCommand {
    /// Creates a lease that lasts this many seconds
    Grant { ttl: i64 },
    /// Ends a lease, and deletes its keys
    Revoke {
        #[arg(value_parser = parse_lease)]
        id: LeaseId,
    },
    /// Shows how long a lease has left
    Timetolive {
        #[arg(value_parser = parse_lease)]
        id: LeaseId,
        /// List its keys too
        #[arg(long)]
        keys: bool,
    },
    /// Lists every lease
    List,
    /// Renews a lease until interrupted
    KeepAlive {
        #[arg(value_parser = parse_lease)]
        id: LeaseId,
        /// Renew it once, and exit
        #[arg(long)]
        once: bool,
    },
}

pub fn parse_lease(text: &str) -> Result<LeaseId, ParseIntError> {
    u64::from_str_radix(text, 16).map(|id| LeaseId(id.cast_signed()))
}

/// For leases, etcdctl puts the header's fields beside the others.
fn beside_header(header: Header, mut fields: Value) -> Value {
    if let (Value::Object(fields), Value::Object(header)) = (&mut fields, header_json(header)) {
        fields.extend(header);
    }
    fields
}

fn print_renewal(lease: &Answer<LeaseInfo>, verb: &str, unit: &str, out: &mut Printer) -> std::io::Result<()> {
    let LeaseInfo { id, ttl_seconds, .. } = lease.result;
    let json = || beside_header(lease.header, json!({ "ID": id.0, "TTL": ttl_seconds }));
    out.show(json, |out| out.line(format_args!("lease {id} {verb} with TTL({ttl_seconds}{unit})")))
}

fn print_time_to_live(lease: &Answer<LeaseInfo>, id: LeaseId, keys: bool, out: &mut Printer) -> std::io::Result<()> {
    let LeaseInfo { ttl_seconds: left, granted_ttl_seconds: granted, .. } = lease.result;
    let json = || {
        let keys = Value::from_iter(lease.keys.iter().map(|key| bytes_json(key)));
        beside_header(lease.header, json!({ "id": id.0, "ttl": left, "granted-ttl": granted, "keys": keys }))
    };
    let mut line = format!("lease {id} granted with TTL({granted}s), remaining({left}s)").into_bytes();
    if left < 0 {
        line = format!("lease {id} already expired").into();
    } else if keys {
        line = [&line[..], b", attached keys([", &lease.keys.join(&b' '), b"])"].concat();
    }
    out.show(json, |out| out.bytes(&line))
}

impl LeaseCommand {
    pub async fn run(self, client: &Client, out: &mut Printer) -> anyhow::Result<()> {
        match self {
            Self::Grant { ttl } => print_renewal(&client.grant(ttl).await?, "granted", "s", out)?,
            Self::Revoke { id } => out.done(client.revoke(id).await?, format_args!("lease {id} revoked"))?,
            Self::Timetolive { id, keys } => print_time_to_live(&client.time_to_live(id, keys).await?, id, keys, out)?,
            Self::List => {
                let Answer { header, result: ids } = client.leases().await?;
                let leases = || Value::from_iter(ids.iter().map(|id| json!({ "id": id.0 })));
                let print = |out: &mut Printer| {
                    out.line(format_args!("found {} leases", ids.len()))?;
                    ids.iter().try_for_each(|id| out.line(id))
                };
                out.show(|| beside_header(header, json!({ "leases": leases() })), print)?;
            }
            Self::KeepAlive { id, once } => {
                let mut client = client.clone();
                loop {
                    let lease = match client.keep_alive(id).await {
                        Err(error) if !once && error.server_error() == Some(Error::LeaseNotFound) => {
                            anyhow::bail!("lease {id} expired or revoked")
                        }
                        lease => lease?,
                    };
                    print_renewal(&lease, "keepalived", "", out)?;
                    if once {
                        break;
                    }
                    let ttl = Duration::from_secs(lease.ttl_seconds.unsigned_abs());
                    client = client.with_timeout(ttl);
                    client.sleep(ttl / 3).await;
                }
            }
        }
        Ok(())
    }
}
