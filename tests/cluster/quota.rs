//! Past its quota a store refuses to grow, and does all else.

use flotilla::api::{AlarmKind, AlarmRequest, Error, Request, Span};
use flotilla::client::Wait;

use crate::support::{Cluster, wait_until};

const QUOTA_BYTES: usize = 4 << 20;
const VALUE_BYTES: usize = 64 << 10;

#[test]
fn nospace_holds_on_every_member_until_room_is_made_and_the_alarm_disarmed() {
    let cluster = Cluster::start(3, &[&format!("--quota-backend-bytes={QUOTA_BYTES}")]);
    let client = cluster.client();
    let mut puts =
        (0..2 * QUOTA_BYTES / VALUE_BYTES).map(|index| client.put(index.to_string(), [7; VALUE_BYTES]).wait());
    assert_eq!(puts.find_map(Result::err), Some(Error::NoSpace.into()));
    assert_eq!(client.execute(AlarmRequest::List).wait().unwrap()[0].kind, AlarmKind::NoSpace);
    for node in &cluster.nodes {
        let client = node.client();
        assert_eq!(client.put("small", "").wait(), Err(Error::NoSpace.into()));
        assert_eq!(client.grant(60).wait().unwrap_err(), Error::NoSpace.into());
        assert!(client.get("0").wait().unwrap().is_some());
        assert_eq!(node.metric("flotilla_alarm{alarm=\"NOSPACE\"}"), 1.0);
    }

    assert!(client.delete(Span::all()).wait().unwrap() as usize > QUOTA_BYTES / VALUE_BYTES / 2);
    client.call(Request::Compact { revision: client.revision(), physical: true }).wait().unwrap();
    for node in &cluster.nodes {
        wait_until("the memory is given back", || {
            node.metric("etcd_mvcc_db_total_size_in_bytes") < (QUOTA_BYTES / 4) as f64
        });
    }
    assert_eq!(client.put("small", "").wait(), Err(Error::NoSpace.into()));
    for alarm in client.execute(AlarmRequest::List).wait().unwrap().result {
        client.execute(AlarmRequest::Disarm(alarm)).wait().unwrap();
    }
    client.put("small", "").wait().unwrap();
}
