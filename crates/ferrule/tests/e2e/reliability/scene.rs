//! The scene on which every promise is tested: a host under each firewall, joined by a VLAN and an
//! l2population VXLAN network, with traffic both ways for as long as the scene lasts.
//!
//! The hosts are each other's peers. So interrupt one at a time: while a sender's host is down, the
//! forbidden stream cannot show a leak at the other.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Mutex;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use lab::{
    Agent, Cloud, Guest, HostBuilder, Hypervisor, Network, NetworkType, Neutron, PATIENCE, Port,
    json, wait_until,
};
use serde_json::Value;

use super::traffic::{Kind, Traffic};

const TCP_PORT: u16 = 4000;

/// Something that allows one stream to each guest, and can be revoked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Grant {
    /// A rule of the guests' group.
    Rule,
    /// A port on no host, in a group that the guests' group admits.
    Member,
}

/// A network, with its guest on each host.
pub struct Link {
    pub network: Network,
    pub native: Guest,
    pub hybrid: Guest,
}

pub struct Scene<'a> {
    traffic: Traffic,
    connections: Vec<Connection>,
    neutron: &'a Neutron,
    pub vlan: Link,
    pub vxlan: Link,
    pub native: Hypervisor,
    pub hybrid: Hypervisor,
    /// The group of all four guests.
    pub group: String,
    /// The id of [`Grant::Rule`].
    pub rule: Mutex<String>,
    /// The port that is [`Grant::Member`], and its group.
    pub member: Port,
    pub friends: String,
}

impl<'a> Scene<'a> {
    pub fn start(cloud: &'a Cloud) -> Result<Self> {
        Self::start_with(cloud, Agent::Ferrule, |host| host)
    }

    /// `adjust` is applied to both hosts.
    pub fn start_with(
        cloud: &'a Cloud,
        agent: Agent,
        adjust: impl Fn(HostBuilder<'a>) -> HostBuilder<'a>,
    ) -> Result<Self> {
        let spawn = |driver| {
            let host = cloud.host(agent).ovsdb_over_tcp();
            let host = adjust(host.set("securitygroup", "firewall_driver", driver)).build()?;
            host.spawn_agent().map(|()| host)
        };
        let (native, hybrid) = (spawn("openvswitch")?, spawn("iptables_hybrid")?);

        let neutron = cloud.neutron();
        let (group, friends) = (neutron.security_group(&[])?, neutron.security_group(&[])?);
        let rule = create_rules(neutron, &group, &friends)?;
        let vlan = neutron.network(NetworkType::Vlan)?;
        let vxlan = neutron.network(NetworkType::Vxlan)?;
        let vouching = json!({
            "security_groups": [friends], "allowed_address_pairs": [{"ip_address": "10.0.0.0/8"}],
        });
        let member = neutron.create_port(&vlan, vouching)?;

        native.wait_for_agent()?;
        hybrid.wait_for_agent()?;
        let link = |network: Network| {
            let [native, hybrid] = side_by_side([&native, &hybrid], |host| {
                host.plug(&host.create_port_with(&network, json!({"security_groups": [group]}))?)
            })?;
            anyhow::Ok(Link {
                network,
                native,
                hybrid,
            })
        };
        let (vlan, vxlan) = (link(vlan)?, link(vxlan)?);
        let mut paths = Vec::new();
        for (name, link) in [("VLAN", &vlan), ("VXLAN", &vxlan)] {
            paths.push((format!("{name} to hybrid"), &link.native, &link.hybrid));
            paths.push((format!("{name} to native"), &link.hybrid, &link.native));
        }
        for (_, from, to) in &paths {
            // A guest that waited for ARP would send nothing just when its path returns.
            from.set_neighbour(to.ip()?, to.mac())?;
            neutron.wait_for_status(from.port(), "ACTIVE")?;
        }
        wait_for_entry(&native, vxlan.hybrid.port())?;
        wait_for_entry(&hybrid, vxlan.native.port())?;
        let traffic = Traffic::start(&paths)?;
        wait_until("the traffic to start", || traffic.settle(0).map(|()| true))?;
        let connections = paths.iter().map(Connection::open).collect::<Result<_>>()?;
        Ok(Self {
            traffic,
            connections,
            neutron,
            vlan,
            vxlan,
            native,
            hybrid,
            group,
            rule: Mutex::new(rule),
            member,
            friends,
        })
    }

    pub fn hosts(&self) -> [&Hypervisor; 2] {
        [&self.native, &self.hybrid]
    }

    /// A host's guests: on the VLAN, and on the VXLAN network.
    pub fn guests(&self, host: &Hypervisor) -> [&Guest; 2] {
        [&self.vlan, &self.vxlan].map(|link| match host.name() == self.native.name() {
            true => &link.native,
            false => &link.hybrid,
        })
    }

    /// Runs `action` for both hosts at the same time.
    pub fn on_both<T: Send>(
        &self,
        action: impl Fn(&Hypervisor) -> Result<T> + Sync,
    ) -> Result<[T; 2]> {
        side_by_side(self.hosts(), action)
    }

    /// Runs `action`, which may cost no datagram and no connection, and let nothing forbidden pass.
    pub fn without_loss<T>(&self, what: &str, action: impl FnOnce() -> Result<T>) -> Result<T> {
        self.traffic.set_loss_counts(true);
        let (start, (stop, stopped)) = (self.traffic.now(), channel::<()>());
        let outcome = thread::scope(|scope| {
            let talk = scope.spawn(move || {
                while stopped.recv_timeout(Duration::from_millis(50))
                    == Err(RecvTimeoutError::Timeout)
                {
                    self.connections.iter().try_for_each(Connection::ask)?;
                }
                self.connections.iter().try_for_each(Connection::ask)
            });
            let outcome = action();
            drop(stop);
            let (value, end) = (outcome?, self.traffic.now());
            self.wait_until_flowing()?;
            self.traffic.ensure_no_loss(start..end)?;
            join(talk).map(|()| value)
        });
        self.traffic.set_loss_counts(false);
        outcome.with_context(|| format!("while {what}"))
    }

    /// Runs `action`, which may interrupt the traffic, and waits until all of it flows again. Nothing
    /// forbidden may pass meanwhile.
    pub fn with_interruption<T>(
        &self,
        what: &str,
        action: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let outcome = action().and_then(|value| {
            self.wait_until_flowing()?;
            self.connections.iter().try_for_each(Connection::resume)?;
            Ok(value)
        });
        outcome.with_context(|| format!("while {what}"))
    }

    fn wait_until_flowing(&self) -> Result<()> {
        let now = self.traffic.now();
        let flowing = wait_until("all traffic to flow", || {
            self.traffic.ensure_flowing(now).map(|()| true)
        });
        self.ensure_no_leak().and(flowing)
    }

    /// Fails if a forbidden datagram has ever arrived, or one whose revocation was seen enforced.
    pub fn ensure_no_leak(&self) -> Result<()> {
        self.traffic.ensure_no_leak()
    }

    /// Tells the server, and does not wait for the agents.
    pub fn revoke(&self, grant: Grant) -> Result<()> {
        self.expect(grant, false);
        match grant {
            Grant::Rule => {
                let rule = self.rule.lock().map_err(|_| anyhow!("poisoned"))?;
                self.neutron.delete(&format!("security-group-rules/{rule}"))
            }
            Grant::Member => self.put_member_in(&[]),
        }
    }

    /// Tells the server, and does not wait for the agents.
    pub fn restore(&self, grant: Grant) -> Result<()> {
        self.expect(grant, true);
        match grant {
            Grant::Rule => {
                let fields = udp_rule(&self.group, Kind::ByRule, None);
                let rule = id_of(&self.neutron.create("security_group_rule", fields)?)?;
                *self.rule.lock().map_err(|_| anyhow!("poisoned"))? = rule;
                Ok(())
            }
            Grant::Member => self.put_member_in(&[&self.friends]),
        }
    }

    fn put_member_in(&self, groups: &[&str]) -> Result<()> {
        let fields = json!({"security_groups": groups});
        self.neutron.update_port(&self.member, fields).map(drop)
    }

    /// Announces a revocation or restoration that the caller is about to make by other means.
    pub fn expect(&self, grant: Grant, passes: bool) {
        let kind = match grant {
            Grant::Rule => Kind::ByRule,
            Grant::Member => Kind::ByMember,
        };
        self.traffic.expect(kind, passes);
    }

    /// Waits until every revocation and restoration is in force for all four guests, which takes
    /// some 0.4 s to see. From then on, what is revoked counts as forbidden.
    pub fn wait_until_enforced(&self) -> Result<()> {
        let now = self.traffic.now();
        let enforced = wait_until("the policy to be enforced", || {
            self.traffic.settle(now).map(|()| true)
        });
        self.ensure_no_leak().and(enforced)
    }
}

/// Returns the id of the rule that can be revoked.
fn create_rules(neutron: &Neutron, group: &str, friends: &str) -> Result<String> {
    let rules = [
        udp_rule(group, Kind::ByRule, None),
        udp_rule(group, Kind::ByMember, Some(friends)),
        udp_rule(group, Kind::Allowed, Some(group)),
        udp_rule(group, Kind::Broadcast, Some(group)),
        json!({
            "security_group_id": group, "direction": "ingress", "protocol": "tcp",
            "port_range_min": TCP_PORT, "port_range_max": TCP_PORT, "remote_group_id": group,
        }),
    ];
    let created = neutron.post(
        "security-group-rules",
        json!({"security_group_rules": rules}),
    )?;
    id_of(&created["security_group_rules"][0])
}

fn udp_rule(group: &str, kind: Kind, remote: Option<&str>) -> Value {
    json!({
        "security_group_id": group, "direction": "ingress", "protocol": "udp",
        "port_range_min": kind.ports().start, "port_range_max": kind.ports().end - 1,
        "remote_group_id": remote,
    })
}

fn id_of(resource: &Value) -> Result<String> {
    Ok(resource["id"].as_str().context("no id")?.to_owned())
}

/// Waits for a host's l2population entry for a port on another.
pub fn wait_for_entry(host: &Hypervisor, port: &Port) -> Result<()> {
    let address = format!("dl_dst={}", port.mac).to_lowercase();
    wait_until("the l2population entry", || {
        let flows = host.flows("br-tun")?;
        let mut entries = flows.lines().filter(|flow| flow.contains("priority=2,"));
        Ok(entries.any(|flow| flow.contains(&address)))
    })
}

fn side_by_side<T: Send>(
    [native, hybrid]: [&Hypervisor; 2],
    action: impl Fn(&Hypervisor) -> Result<T> + Sync,
) -> Result<[T; 2]> {
    thread::scope(|scope| {
        let first = scope.spawn(|| action(native));
        let second = action(hybrid).context("on the hybrid host");
        Ok([join(first).context("on the native host")?, second?])
    })
}

fn join<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread panicked"))?
}

/// No rule admits what the server sends, so it passes only while the connection is tracked.
struct Connection {
    name: String,
    client: TcpStream,
    server: TcpStream,
}

impl Connection {
    fn open((name, from, to): &(String, &Guest, &Guest)) -> Result<Self> {
        let listener = to.enter(|| Ok(TcpListener::bind((to.ip()?, TCP_PORT))?))?;
        let address = listener.local_addr()?;
        let client = from.enter(|| Ok(TcpStream::connect_timeout(&address, PATIENCE)?))?;
        let server = listener.accept()?.0;
        for end in [&client, &server] {
            end.set_read_timeout(Some(PATIENCE))?;
            end.set_nodelay(true)?;
        }
        Ok(Self {
            name: name.clone(),
            client,
            server,
        })
    }

    fn ask(&self) -> Result<()> {
        self.exchange(&self.server, &self.client)
    }

    /// The client speaks first, since the userspace datapath's conntrack ends with ovs-vswitchd.
    fn resume(&self) -> Result<()> {
        self.exchange(&self.client, &self.server)
    }

    fn exchange(&self, first: &TcpStream, second: &TcpStream) -> Result<()> {
        for (mut from, mut to) in [(first, second), (second, first)] {
            from.write_all(b"!")
                .and_then(|()| to.read_exact(&mut [0]))
                .with_context(|| format!("{}: the TCP connection is lost", self.name))?;
        }
        Ok(())
    }
}
