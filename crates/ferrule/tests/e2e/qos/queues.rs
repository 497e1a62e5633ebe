//! The flows that choose a queue, and a queue that has nowhere to go.

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, NetworkType, Test, wait_until};

use super::support::*;
use crate::operators::says;
use crate::support::{Log, same, vsctl};

const NO_UPLINK: &str = "bridge br-phys1 has no uplink";

pub fn tests() -> Vec<Test> {
    vec![Test::shared(
        queues_have_the_stock_flows_and_a_missing_uplink_is_told,
    )]
}

fn queues_have_the_stock_flows_and_a_missing_uplink_is_told(cloud: &Cloud) -> Result<()> {
    let host = with_qos(cloud, Agent::Ferrule).start()?;
    let network = crate::support::bare(cloud, NetworkType::Vlan)?;
    let guest = host.boot_with(&network, Policy::with_every_rule(cloud)?.field())?;
    let (port, explain) = (guest.port(), format!("explain {}", guest.port().id));
    let actions = |bridge, matching| {
        let dump = (host.switch()).ofctl(&["-OOpenFlow13", "dump-flows", bridge, matching])?;
        let actions = dump.lines().filter_map(|line| line.split_once("actions="));
        anyhow::Ok(Vec::from_iter(actions.map(|(_, text)| text.to_owned())))
    };

    // Release 0.1.0 set the whole register.
    host.terminate_agent()?;
    let earlier = "table=0,reg3=0,actions=set_queue:0,set_field:1->reg3,resubmit(,0)";
    (host.switch()).ofctl(&["-OOpenFlow13", "mod-flows", "br-int", earlier])?;
    let log = Log::from_now(&host);
    host.start_agent()?;
    log.wait_for(&[&port.id, "is up"])?;
    same(
        "the ingress queue's flow",
        actions("br-int", "table=0,reg3=0")?,
        ["set_queue:0,load:0x1->NXM_NX_REG3[0],resubmit(,0)"],
    )?;
    let queue = host.ofport(port)?;
    same(
        "the uplink queue's flow",
        actions("br-phys1", "table=0,reg4=0")?,
        [format!(
            "set_queue:{queue},load:0x1->NXM_NX_REG4[0],resubmit(,0)"
        )],
    )?;
    same("the warnings", log.lines(&[NO_UPLINK]), [""; 0])?;

    vsctl(&host, "del-port br-phys1 physnet1")?;
    log.wait_for(&["WARNING", NO_UPLINK])?;
    says(&host, &explain, 0, &[NO_UPLINK])?;
    vsctl(&host, "add-port br-phys1 physnet1")?;
    wait_for_limits(&host, &all_limits(&host, port)?)?;
    wait_until("the warning to go", || {
        Ok(!says(&host, &explain, 0, &[])?.contains(NO_UPLINK))
    })?;
    ensure!(log.lines(&[NO_UPLINK]).len() == 1, "{}", log.text());
    Ok(())
}
