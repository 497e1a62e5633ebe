//! The codec and the connection against a real Open vSwitch.

mod bundles;
mod foreign_flows;
mod generate;
mod meters;
mod packets;
mod round_trip;
mod watch;

use std::time::Duration;

use openflow::{Error, Flow, FlowMod, Switch, Timeouts};
use tokio::net::TcpListener;

const BRIDGE: &str = "br-test";
const COOKIE: u64 = 0xfe00_0000_0000_0001;

/// One bridge of a private switch, with us as its controller.
struct Bridge {
    ovs: lab::Switch,
    listener: TcpListener,
}

impl Bridge {
    async fn with_protocols(protocols: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let bridge = Self {
            ovs: lab::Switch::sandbox().unwrap(),
            listener,
        };
        bridge.vsctl(&format!(
            "add-br {BRIDGE} -- --id=@c create Controller target=\"tcp:{address}\" \
             inactivity_probe=0 max_backoff=1000 connection_mode=out-of-band \
             -- set Bridge {BRIDGE} datapath_type=dummy fail_mode=secure controller=@c \
             protocols={protocols} other_config:datapath-id=00000000000000ab"
        ));
        bridge
    }

    async fn connected() -> (Self, Switch) {
        let bridge = Self::with_protocols("OpenFlow10,OpenFlow13,OpenFlow14,OpenFlow15").await;
        let switch = bridge.handshake(None).await.unwrap();
        (bridge, switch)
    }

    async fn handshake(&self, probe: Option<Duration>) -> Result<Switch, Error> {
        let request = Duration::from_secs(120);
        let incoming = tokio::time::timeout(request, self.listener.accept()).await;
        let (stream, _) = incoming.expect("the switch connects")?;
        Switch::handshake(stream, Timeouts { request, probe }).await
    }

    fn vsctl(&self, command: &str) {
        let words: Vec<_> = command.split_whitespace().collect();
        self.ovs.vsctl(&words).unwrap();
    }

    /// Runs `ovs-ofctl add-flows` in one OpenFlow version.
    fn load(&self, version: &str, lines: impl IntoIterator<Item = impl ToString>) {
        let text: String = lines.into_iter().map(|l| l.to_string() + "\n").collect();
        let file = self.ovs.run_dir().join("flows.txt");
        std::fs::write(&file, text).unwrap();
        let args = ["-O", version, "add-flows", BRIDGE, file.to_str().unwrap()];
        self.ovs.ofctl(&args).unwrap();
    }

    /// Lets the connection's task run until the switch has logged `text`.
    async fn wait_for_log(&self, text: &str) {
        let logged = async {
            while !self.ovs.vswitchd_log().contains(text) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        let waited = tokio::time::timeout(lab::PATIENCE, logged).await;
        waited.unwrap_or_else(|_| panic!("the switch never logged {text}"));
    }
}

fn add(flow: Flow) -> FlowMod {
    let cookie = COOKIE;
    FlowMod::Add { flow, cookie }
}

fn add_all(flows: &[Flow]) -> Vec<FlowMod> {
    flows.iter().cloned().map(add).collect()
}

fn delete_all(flows: &[Flow]) -> Vec<FlowMod> {
    let keys = flows.iter().map(|flow| flow.key.clone());
    keys.map(FlowMod::DeleteStrict).collect()
}

async fn sorted_dump(switch: &Switch) -> Vec<Flow> {
    let dump = switch.dump_flows().await.unwrap();
    let mut flows: Vec<_> = dump.into_iter().map(|installed| installed.flow).collect();
    flows.sort();
    flows
}

/// `expected` is sorted.
async fn assert_holds(switch: &Switch, expected: &[Flow]) {
    let found = sorted_dump(switch).await;
    for (found, expected) in found.iter().zip(expected) {
        assert!(found == expected, "\nfound    {found}\nexpected {expected}");
    }
    assert_eq!(found.len(), expected.len(), "first: {:?}", found.first());
}

#[tokio::test]
async fn the_handshake_names_the_bridge() {
    let (bridge, switch) = Bridge::connected().await;
    assert_eq!(switch.datapath_id(), 0xab);
    assert_eq!(switch.local_port_name(), Some(BRIDGE));

    bridge.vsctl(&format!("del-br {BRIDGE}"));
    let reason = switch.closed().await;
    assert!(matches!(reason, Error::Disconnected), "{reason}");
    assert!(switch.dump_flows().await.is_err());
}

#[tokio::test]
async fn a_bridge_without_our_version_is_told_apart() {
    let bridge = Bridge::with_protocols("OpenFlow10,OpenFlow13,OpenFlow15").await;
    assert_eq!(
        bridge.handshake(None).await.unwrap_err().to_string(),
        "the switch offers OpenFlow 1.0, OpenFlow 1.3, OpenFlow 1.5 but not OpenFlow 1.4; \
         add OpenFlow14 to the bridge's protocols"
    );
}

#[tokio::test]
async fn probes_are_answered_both_ways() {
    let bridge = Bridge::with_protocols("OpenFlow14").await;
    bridge.ovs.appctl(&["vlog/set", "vconn:dbg"]).unwrap();
    let probe = Duration::from_secs(2);
    let switch = bridge.handshake(Some(probe)).await.unwrap();
    bridge.wait_for_log("sent (Success): OFPT_ECHO_REPLY").await;
    assert_holds(&switch, &[]).await;

    switch.close();
    bridge.vsctl(&format!("set Controller {BRIDGE} inactivity_probe=5000"));
    let switch = bridge.handshake(None).await.unwrap();
    bridge.wait_for_log("received: OFPT_ECHO_REPLY").await;
    assert_holds(&switch, &[]).await;
}

#[tokio::test]
async fn a_conntrack_flush_empties_one_zone() {
    let (bridge, switch) = Bridge::connected().await;
    bridge.vsctl(&format!(
        "add-port {BRIDGE} p -- set Interface p type=dummy"
    ));
    let track = "ip actions=ct(commit,zone=7),ct(commit,zone=8)";
    bridge.load("OpenFlow14", [track]);
    let packet = "eth(src=02:00:00:00:00:01,dst=02:00:00:00:00:02),eth_type(0x0800),\
                  ipv4(src=192.0.2.1,dst=192.0.2.2,proto=17,tos=0,ttl=9,frag=no),udp(src=1,dst=2)";
    let appctl = |args| bridge.ovs.appctl(args).unwrap();
    let receive = ["netdev-dummy/receive", "p", packet];
    appctl(&receive);
    let connections = || appctl(&["dpctl/dump-conntrack"]);
    lab::wait_until("tracking", || Ok(connections().lines().count() == 2)).unwrap();

    switch.flush_conntrack_zone(7).await.unwrap();
    let left = connections();
    assert!(
        left.contains("zone=8") && !left.contains("zone=7"),
        "{left}"
    );
}
