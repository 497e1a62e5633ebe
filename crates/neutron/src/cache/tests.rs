use model::{Binding, MacAddr, NetworkId, VifType};

use super::*;
use crate::Version;

const PORT: Uuid = Uuid::from_u128(1);
const NETWORK: Uuid = Uuid::from_u128(2);

fn bound_to(host: &str, revision: u64) -> Objects {
    let port = Port {
        id: PortId(PORT),
        network: NetworkId(NETWORK),
        mac: MacAddr::nil(),
        admin_state_up: true,
        active: false,
        device_owner: "compute:nova".into(),
        fixed_ips: Default::default(),
        address_pairs: vec![],
        port_security: true,
        security_groups: BTreeSet::new(),
        qos_policy: None,
        bindings: vec![Binding {
            vnic: model::Vnic::Normal,
            host: host.into(),
            active: true,
            migrating_to: None,
            vif_type: VifType::Ovs,
        }],
        levels: vec![],
        tx_steering: None,
        dhcp: Default::default(),
        labels: model::Labels::default(),
    };
    let body = Body::Port(Known::Is(port.into()));
    Objects(vec![Object {
        id: PORT,
        version: Version(1, 11),
        revision,
        body,
    }])
}

#[test]
fn a_binding_here_fetches_the_network_before_the_plug() {
    let mut cache = Cache::new("here".into(), &Kinds::default());
    cache.pushed(bound_to("here", 1));
    assert!(cache.take_changes().contains(&Change::Missing(
        Query::ById(ResourceType::Network),
        NETWORK
    )));
    cache.set_plugged(PortId(PORT), true);
    assert_eq!(cache.take_changes(), []);
}

#[test]
fn nothing_is_kept_of_a_port_that_moved_away() {
    let mut cache = Cache::new("here".into(), &Kinds::default());
    cache.pushed(bound_to("here", 1));
    cache.set_plugged(PortId(PORT), true);
    cache.pushed(bound_to("there", 3));
    assert_eq!(cache.kept().count(), 2, "it is still plugged");
    cache.set_plugged(PortId(PORT), false);
    cache.pushed(bound_to("here", 2));
    assert_eq!(
        cache.kept().count(),
        0,
        "a late push must not bring it back"
    );
}

#[test]
fn absent_from_a_pull_means_deleted() {
    let mut cache = Cache::new("here".into(), &Kinds::default());
    cache.pushed(bound_to("here", 1));
    cache.set_plugged(PortId(PORT), true);
    cache.take_changes();
    let sent = cache.begin_pull();
    cache.pulled(
        Query::ById(ResourceType::Port),
        &[PORT],
        sent,
        Objects::default(),
    );
    assert_eq!(
        cache.take_changes()[0],
        Change::Resource(Update::new::<Port>(PortId(PORT), Known::Absent))
    );
}
