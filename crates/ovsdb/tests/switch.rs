//! The client against a real Open vSwitch.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use lab::Switch;
use ovsdb::{
    BridgeSettings, Changes, Client, Controller, Endpoint, Error, Event, Map, Replica, Transaction,
    Updates, Uuid,
};

struct Database {
    client: Client,
    updates: Updates,
    replica: Replica,
    changes: Changes,
}

impl Database {
    async fn connect(endpoint: &Endpoint) -> Self {
        let (client, updates) = Client::connect(endpoint, lab::PATIENCE, None)
            .await
            .unwrap();
        let mut database = Self {
            client,
            updates,
            replica: Replica::default(),
            changes: Changes::default(),
        };
        database.step().await;
        database
    }

    async fn step(&mut self) -> Option<Result<(), Error>> {
        let event = tokio::time::timeout(lab::PATIENCE, self.updates.next());
        match event.await.unwrap().unwrap() {
            Event::Done(result) => Some(result),
            Event::Update(update) => {
                let changes = self.replica.apply(update);
                self.changes.bridges.extend(changes.bridges);
                self.changes.ports.extend(changes.ports);
                None
            }
        }
    }

    async fn commit(&mut self, edit: impl FnOnce(&mut Transaction)) -> Result<(), Error> {
        let mut transaction = Transaction::default();
        edit(&mut transaction);
        self.client.submit(transaction);
        loop {
            if let Some(result) = self.step().await {
                return result;
            }
        }
    }

    /// Waits until ovs-vswitchd has applied everything, and returns what changed since last time.
    async fn settle(&mut self) -> Changes {
        self.commit(Transaction::request_reconfigure).await.unwrap();
        while self.replica.root().is_some_and(|r| r.cur_cfg < r.next_cfg) {
            self.step().await;
        }
        std::mem::take(&mut self.changes)
    }

    fn port(&self, name: &str) -> Uuid {
        self.replica.port_named(name).unwrap().0
    }
}

fn unix(switch: &Switch) -> Endpoint {
    format!("unix:{}", switch.db_socket().display())
        .parse()
        .unwrap()
}

fn vsctl(switch: &Switch, command: &str) -> String {
    switch.vsctl(&Vec::from_iter(command.split(' '))).unwrap()
}

fn map<const N: usize>(pairs: [(&str, &str); N]) -> Map {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

fn names<const N: usize>(names: [&str; N]) -> BTreeSet<String> {
    names.map(String::from).into()
}

/// A switch with a bridge `br0` and a port `p0`.
async fn start() -> (Switch, Database, Uuid) {
    let switch = Switch::sandbox().unwrap();
    vsctl(&switch, "add-br br0 -- set Bridge br0 datapath_type=dummy");
    vsctl(&switch, "add-port br0 p0 -- set Interface p0 type=dummy");
    let mut database = Database::connect(&unix(&switch)).await;
    database.settle().await;
    let bridge = database.replica.bridge_named("br0").unwrap().0;
    (switch, database, bridge)
}

#[tokio::test]
async fn a_bridge_is_created_and_edited() {
    let (switch, mut db, _) = start().await;
    let mut controller = Controller {
        target: format!("unix:{}/controller", switch.run_dir().display()),
        max_backoff: Some(1000),
        inactivity_probe: Some(0),
        connection_mode: Some("out-of-band".into()),
        controller_rate_limit: None,
        controller_burst_limit: None,
    };
    let settings = BridgeSettings {
        fail_mode: Some("standalone".into()),
        datapath_type: Some("dummy".into()),
        protocols: names(["OpenFlow10"]),
        other_config: map([
            ("datapath-id", "80000000000000ab"),
            ("mac-table-size", "10"),
        ]),
    };
    db.commit(|t| t.add_bridge("br1", &settings, controller.clone()))
        .await
        .unwrap();
    let changes = db.settle().await;
    assert_eq!(
        (changes.bridges, changes.ports),
        (names(["br1"]), names(["br1"]))
    );
    let (bridge, row) = db.replica.bridge_named("br1").unwrap();
    assert_eq!(row.datapath_id, Some(0x8000_0000_0000_00ab));
    assert_eq!(
        db.replica.interface_named("br1").unwrap().1.ofport,
        Some(65534)
    );
    let first = *row.controller.first().unwrap();
    assert_eq!(db.replica.controller(first), Some(&controller));

    let settings = BridgeSettings {
        fail_mode: Some("secure".into()),
        datapath_type: None,
        protocols: names(["OpenFlow14"]),
        other_config: map([("mac-table-size", "20")]),
    };
    db.commit(|t| t.set_bridge(bridge, &settings))
        .await
        .unwrap();
    assert_eq!(
        vsctl(
            &switch,
            "get Bridge br1 fail_mode datapath_type protocols other_config"
        ),
        "secure\ndummy\n[OpenFlow10, OpenFlow14]\n{datapath-id=\"80000000000000ab\", mac-table-size=\"20\"}"
    );
    assert_eq!(db.settle().await.bridges, names(["br1"]));

    controller.inactivity_probe = None;
    db.commit(|t| t.update_controller(first, controller.clone()))
        .await
        .unwrap();
    assert_eq!(db.replica.controller(first), Some(&controller));
    assert_eq!(db.settle().await.bridges, names(["br1"]));

    controller.target.push('2');
    db.commit(|t| t.add_controller(bridge, controller.clone()))
        .await
        .unwrap();
    assert_eq!(vsctl(&switch, "get-controller br1"), controller.target);
    assert_eq!(db.replica.controller(first), None);
}

#[tokio::test]
async fn a_port_is_created_edited_and_deleted() {
    let (switch, mut db, bridge) = start().await;
    db.commit(|t| {
        t.comment("a patch");
        t.add_port(
            bridge,
            "p1",
            "patch",
            &map([("peer", "old"), ("stray", "1")]),
        );
    })
    .await
    .unwrap();
    let (port, interface) = (db.port("p1"), db.replica.interface_named("p1").unwrap().0);
    vsctl(
        &switch,
        "set Port p1 tag=4095 trunks=4095 vlan_mode=trunk other_config={a=1,b=2,c=3}",
    );
    let awkward = "\"}\\ é";
    db.commit(|t| {
        t.set_interface(interface, "patch", &map([("peer", "new")]));
        t.set_port_vlan(port, Some(7), None, &[]);
        t.edit_port_other_config(port, &map([("a", awkward), ("d", "4")]), ["b", "absent"]);
    })
    .await
    .unwrap();
    assert_eq!(
        vsctl(&switch, "get Port p1 tag trunks vlan_mode"),
        "7\n[]\n[]"
    );
    assert_eq!(vsctl(&switch, "get Interface p1 options"), "{peer=new}");
    let other_config = &db.replica.port(port).unwrap().other_config;
    assert_eq!(*other_config, map([("a", awkward), ("c", "3"), ("d", "4")]));

    db.commit(|t| {
        t.delete_port(bridge, port);
        t.add_port(bridge, "p1", "dummy", &Map::new());
    })
    .await
    .unwrap();
    assert_ne!(db.port("p1"), port);
    let changes = db.settle().await;
    assert_eq!((changes.bridges, changes.ports), (names([]), names(["p1"])));
}

#[tokio::test]
async fn a_bridge_that_has_gained_a_port_is_not_deleted() {
    let (switch, mut db, bridge) = start().await;
    let ports = |db: &Database| db.replica.bridge(bridge).unwrap().ports.clone();
    let seen = ports(&db);
    vsctl(
        &switch,
        "add-port br0 late -- set Interface late type=dummy",
    );
    let outcome = db.commit(|t| t.delete_bridge(bridge, &seen)).await;
    assert!(outcome.unwrap_err().is_conflict());
    db.settle().await;
    let seen = ports(&db);
    db.commit(|t| t.delete_bridge(bridge, &seen)).await.unwrap();
    assert_eq!(vsctl(&switch, "list-br"), "");
}

#[tokio::test]
async fn edits_of_vanished_rows_do_nothing() {
    let (switch, mut db, bridge) = start().await;
    let (port, interface) = (db.port("p0"), db.replica.interface_named("p0").unwrap().0);
    vsctl(&switch, "del-br br0");
    db.commit(|t| {
        let other_config = map([("a", "1")]);
        t.set_port_vlan(port, Some(1), Some("trunk"), &[2, 2]);
        t.edit_port_other_config(port, &other_config, ["b"]);
        t.set_interface(interface, "dummy", &Map::new());
        t.delete_port(bridge, port);
        t.add_port(bridge, "orphan", "dummy", &Map::new());
        t.add_controller(bridge, Controller::default());
        t.update_controller(Uuid::max(), Controller::default());
        t.set_bridge(
            bridge,
            &BridgeSettings {
                other_config,
                ..Default::default()
            },
        );
    })
    .await
    .unwrap();
    assert_eq!(
        db.replica.ports().count() + db.replica.interfaces().count(),
        0
    );
    assert_eq!(vsctl(&switch, "list Controller"), "");
}

#[tokio::test]
async fn a_failed_precondition_is_a_conflict_and_writes_nothing() {
    let (switch, mut db, bridge) = start().await;
    vsctl(
        &switch,
        "set Interface p0 ofport_request=9 external_ids={iface-id=x,other=y}",
    );
    let (port, interface) = (db.port("p0"), db.replica.interface_named("p0").unwrap().0);
    for (interface, ofport, id, holds) in [
        (interface, 8, "x", false),
        (interface, 9, "y", false),
        (Uuid::max(), 9, "x", false),
        (interface, 9, "x", true),
    ] {
        let result = db
            .commit(|t| {
                t.set_port_vlan(port, Some(5), None, &[]);
                t.expect_interface(interface, ofport, ("iface-id", id));
            })
            .await;
        assert_eq!(
            result.map_err(|e| e.is_conflict()),
            if holds { Ok(()) } else { Err(true) }
        );
        assert_eq!(db.replica.port(port).unwrap().tag, holds.then_some(5));
    }

    let at_commit = db
        .commit(|t| t.add_port(bridge, "p0", "dummy", &Map::new()))
        .await;
    let at_once = db
        .commit(|t| t.set_port_vlan(port, Some(5000), None, &[]))
        .await;
    for error in [at_commit.unwrap_err(), at_once.unwrap_err()] {
        assert!(!error.is_conflict());
        assert!(
            error.to_string().contains("constraint violation"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn outcomes_come_in_order_and_after_their_effects() {
    let (_switch, mut db, _) = start().await;
    let port = db.port("p0");
    for tag in 1..=300 {
        let mut transaction = Transaction::default();
        transaction.set_port_vlan(port, Some(tag), None, &[]);
        db.client.submit(transaction);
    }
    let mut tags = Vec::new();
    while tags.len() < 300 {
        if let Some(result) = db.step().await {
            result.unwrap();
            tags.push(db.replica.port(port).unwrap().tag.unwrap());
        }
    }
    assert_eq!(tags, Vec::from_iter(1..=300));
}

#[tokio::test]
async fn the_replica_follows_other_writers() {
    let (switch, mut db, _) = start().await;
    for (command, port) in [
        ("set Port p0 tag=1 trunks=1,2 vlan_mode=trunk", "p0"),
        ("set Port p0 tag=2 trunks=2,3 vlan_mode=access", "p0"),
        ("clear Port p0 tag trunks vlan_mode", "p0"),
        ("set Interface p0 external_ids={a=1,b=2}", "p0"),
        ("set Interface p0 external_ids={b=3,c=4}", "p0"),
        ("set Interface p0 type=unheard-of", "p0"),
        ("set Interface p0 type=dummy", "p0"),
        (
            "del-port p0 -- add-port br0 p0 -- set Interface p0 type=dummy",
            "p0",
        ),
        (
            "add-bond br0 bond a b -- set Interface a type=dummy -- set Interface b type=dummy",
            "bond",
        ),
        ("set Interface b external_ids:a=1", "bond"),
        ("del-bond-iface bond b", "bond"),
        ("del-port bond", "bond"),
    ] {
        vsctl(&switch, command);
        assert_eq!(db.settle().await.ports, names([port]), "{command}");
        let fresh = Database::connect(&unix(&switch)).await;
        assert_eq!(db.replica, fresh.replica, "{command}");
    }
}

#[tokio::test]
async fn a_snapshot_after_a_restart_reports_only_what_was_missed() {
    let (switch, mut db, _) = start().await;
    switch.stop_vswitchd().unwrap();
    // The server does not store these, and ovs-vswitchd may or may not have set them yet.
    vsctl(
        &switch,
        "--no-wait clear Interface br0 ifindex link_state mtu -- clear Interface p0 ifindex link_state mtu -- add-port br0 p1",
    );
    while db.replica.port_named("p1").is_none() {
        db.step().await;
    }
    db.changes = Changes::default();
    switch.stop_ovsdb().unwrap();
    let error = loop {
        match db.updates.next().await {
            Ok(Event::Update(update)) => drop(db.replica.apply(update)),
            other => break other.unwrap_err(),
        }
    };
    assert!(matches!(error, Error::Closed), "{error}");
    let refused = Client::connect(&unix(&switch), lab::PATIENCE, None)
        .await
        .unwrap_err();
    assert!(refused.to_string().contains("db.sock"), "{refused}");

    switch.start_ovsdb().unwrap();
    vsctl(&switch, "--no-wait del-port p1");
    (db.client, db.updates) = Client::connect(&unix(&switch), lab::PATIENCE, None)
        .await
        .unwrap();
    db.step().await;
    // The server does not store datapath ids, and ovs-vswitchd is not there to set them again.
    assert_eq!(db.replica.bridge_named("br0").unwrap().1.datapath_id, None);
    assert_eq!(db.replica.port_named("p1"), None);
    assert_eq!(
        (db.changes.bridges, db.changes.ports),
        (names(["br0"]), names(["p1"]))
    );
}

#[tokio::test]
async fn tcp_is_reached_by_name_down_a_list_and_survives_the_servers_probes() {
    let (switch, _, _) = start().await;
    switch.set_manager("ptcp:0:127.0.0.1").unwrap();
    vsctl(
        &switch,
        "set Manager ptcp:0:127.0.0.1 inactivity_probe=1000",
    );
    let port: u16 = lab::wait_for("the port of the manager", || {
        let port = vsctl(
            &switch,
            "--if-exists get Manager ptcp:0:127.0.0.1 status:bound_port",
        );
        Ok(port.trim_matches('"').parse().ok())
    })
    .unwrap();
    let list = format!(
        "unix:{}/absent,tcp:localhost:{port}",
        switch.run_dir().display()
    );
    let mut db = Database::connect(&list.parse().unwrap()).await;
    // The server hangs up on a client that is silent for two of its intervals.
    tokio::time::sleep(Duration::from_millis(3000)).await;
    let port = db.port("p0");
    db.commit(|t| t.set_port_vlan(port, Some(3), None, &[]))
        .await
        .unwrap();
    assert_eq!(vsctl(&switch, "get Port p0 tag"), "3");
}

#[tokio::test]
async fn a_lock_admits_one_client_at_a_time() {
    let (switch, mut db, _) = start().await;
    let endpoint = unix(&switch);
    let connect = async |lock| {
        Client::connect(&endpoint, lab::PATIENCE, Some(lock))
            .await
            .unwrap()
    };
    let (_, mut first) = connect("agent").await;
    assert!(matches!(first.next().await, Ok(Event::Update(_))));

    let (client, mut second) = connect("agent").await;
    let mut transaction = Transaction::default();
    transaction.set_port_vlan(db.port("p0"), Some(3), None, &[]);
    client.submit(transaction);
    assert!(matches!(second.next().await, Err(Error::Locked)));
    assert!(matches!(second.next().await, Err(Error::Closed)));
    db.settle().await;
    assert_eq!(vsctl(&switch, "get Port p0 tag"), "[]");
    let (_, mut unrelated) = connect("other").await;
    assert!(matches!(unrelated.next().await, Ok(Event::Update(_))));

    // Neither a client that has left nor one that was refused stands in the way.
    drop(first);
    db.settle().await;
    let (_, mut third) = connect("agent").await;
    assert!(matches!(third.next().await, Ok(Event::Update(_))));

    let mut thief = UnixStream::connect(switch.db_socket()).unwrap();
    let steal = br#"{"id":1,"method":"steal","params":["agent"]}"#;
    thief.write_all(steal).unwrap();
    let ending = async {
        loop {
            if let Err(error) = third.next().await {
                break error;
            }
        }
    };
    let error = tokio::time::timeout(lab::PATIENCE, ending).await.unwrap();
    assert!(matches!(error, Error::Locked), "{error}");
}

#[tokio::test]
async fn any_text_stays_data() {
    let (switch, mut db, bridge) = start().await;
    let odd = "a\"}]},{\"op\":\"abort\"}\\\n\x1b\x7f\u{2028}\u{1f600}";
    let pairs = map([(odd, odd), ("set", r#"["set",[]]"#)]);
    db.commit(|t| {
        t.add_port(bridge, odd, "dummy", &pairs);
        t.comment(odd);
    })
    .await
    .unwrap();
    assert_eq!(db.replica.interface_named(odd).unwrap().1.options, pairs);

    // The server would hang up on a NUL, and so fail every other port's transaction too.
    let port = db.port("p0");
    let setting = |value| {
        let mut transaction = Transaction::default();
        transaction.edit_port_other_config(port, &map([("key", value)]), [""; 0]);
        transaction
    };
    db.client.submit(setting(r"\u0000"));
    let earlier = db.commit(|t| *t = setting("a\0b")).await;
    assert!(earlier.is_ok(), "{earlier:?}");
    let error = db.commit(|_| ()).await.unwrap_err();
    assert!(error.to_string().contains("NUL"), "{error}");
    assert_eq!(
        vsctl(&switch, "get Port p0 other_config:key"),
        r#""\\u0000""#
    );
}

#[tokio::test]
async fn policing_and_queues_are_written_changed_and_deleted() {
    let (switch, mut db, _) = start().await;
    let (port, interface) = (db.port("p0"), db.replica.interface_named("p0").unwrap().0);
    let qos = ovsdb::Qos {
        kind: "linux-htb".into(),
        external_ids: map([("id", "p0")]),
        ..Default::default()
    };
    let queue = |rate| ovsdb::Queue {
        other_config: map([("max-rate", rate)]),
        ..Default::default()
    };
    let written = db.commit(|t| {
        let queues = [0, 7].map(|number| (number, t.put_queue(None, &queue("1"))));
        let row = t.put_qos(None, &qos, &queues.into());
        t.set_port_qos(port, Some(&row));
        t.set_policing(interface, 1000, 800);
    });
    written.await.unwrap();
    let policing = "get Interface p0 ingress_policing_rate ingress_policing_burst";
    assert_eq!(vsctl(&switch, policing), "1000\n800");
    let found = db.replica.interface(interface).unwrap();
    assert_eq!((found.policing_rate, found.policing_burst), (1000, 800));
    let row = db.replica.port(port).unwrap().qos.unwrap();
    assert_eq!(Vec::from_iter(db.replica.ports_with_qos(row)), [port]);
    let [first, second] = [0, 7].map(|number| db.replica.qos(row).unwrap().queues[&number]);

    let changed = db.commit(|t| {
        let queues = [(0, t.put_queue(Some(second), &queue("2")))];
        t.put_qos(Some(row), &qos, &queues.into());
        t.delete_queue(first);
    });
    changed.await.unwrap();
    assert_eq!(db.replica.qos(row).unwrap().queues, [(0, second)].into());
    assert_eq!(Vec::from_iter(db.replica.queues()), [(second, &queue("2"))]);

    assert!(db.commit(|t| t.delete_qos(row)).await.is_err());
    let deleted = db.commit(|t| {
        t.set_port_qos(port, None);
        t.delete_qos(row);
    });
    deleted.await.unwrap();
    assert_eq!(db.replica.ports_with_qos(row).count(), 0);
    assert_eq!(vsctl(&switch, "list QoS"), "");
}
