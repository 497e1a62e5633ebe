//! The Ansible role, on three hosts with three kinds of unit, while their guests talk.

mod archives;
mod controller;
mod sites;

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Agent, Cloud, Guest, NetworkType, Stream, Test, json, wait_until, wait_until_within};

use self::archives::Archive;
use self::controller::Controller;
use self::sites::{Site, UNIT};
use crate::support::{built, ensure_only, main_pid};

/// Slow enough for a stream to outlast the runs.
const INTERVAL: Duration = Duration::from_millis(25);
const UNTIL_THE_SWAP: Duration = Duration::from_secs(400);

pub fn tests() -> Vec<Test> {
    vec![Test::exclusive(the_role_rolls_out_upgrades_and_rolls_back)]
}

struct Fleet {
    osa: Site,
    rdo: Site,
    debian: Site,
    ansible: Controller,
}

impl Fleet {
    fn start(cloud: &Cloud) -> Result<Self> {
        let osa = Site::openstack_ansible(cloud)?;
        let (rdo, debian) = (Site::rdo(cloud)?, Site::debian(cloud)?);
        let ansible = Controller::new(cloud, &[&osa, &rdo, &debian])?;
        let fleet = Self {
            osa,
            rdo,
            debian,
            ansible,
        };
        fleet.each(Site::wait_for_report)?;
        Ok(fleet)
    }

    /// In the inventory's order.
    fn each<T>(&self, action: impl Fn(&Site) -> Result<T>) -> Result<Vec<T>> {
        let sites = [&self.osa, &self.rdo, &self.debian];
        sites.into_iter().map(action).collect()
    }

    fn changes_nothing(&self, action: impl FnOnce() -> Result<String>) -> Result<String> {
        let before = self.each(Site::state)?;
        let said = action()?;
        let after = self.each(Site::state)?;
        ensure!(before == after, "{before:#?} became {after:#?}");
        Ok(said)
    }
}

/// By its processes, and by the server's record.
fn ensure_runs(site: &Site, agent: Agent) -> Result<()> {
    ensure_only(&site.system, agent)?;
    let record = site.host.agent_record()?.unwrap_or_default();
    let is_ferrule = record["configurations"]["implementation"] == "ferrule";
    ensure!(is_ferrule == (agent == Agent::Ferrule), "{record}");
    Ok(())
}

fn without_loss(guests: &[Guest], action: impl FnOnce() -> Result<()>) -> Result<()> {
    let ring = guests.iter().zip(guests.iter().cycle().skip(1));
    let streams = ring.map(|(from, to)| Stream::start_every(INTERVAL, from, to));
    let streams = streams.collect::<Result<Vec<_>>>()?;
    action()?;
    (streams.into_iter()).try_for_each(|stream| stream.finish()?.ensure_no_loss())
}

fn the_role_rolls_out_upgrades_and_rolls_back(cloud: &Cloud) -> Result<()> {
    let (fleet, neutron) = (Fleet::start(cloud)?, cloud.neutron());
    let network = neutron.network(NetworkType::Vxlan)?;
    let guests = fleet.each(|site| site.host.boot(&network))?;
    let wires_new_guests = || fleet.each(|site| site.host.boot(&network)?.ping(&guests[0]));
    // The stock agent lets in its replies, and Ferrule will not.
    let stateless = neutron.create("security_group", json!({"stateful": false}))?;
    let fields = json!({"security_groups": [stateless["id"]]});
    let leaning = fleet.debian.host.boot_with(&network, fields)?;

    without_loss(&guests, || {
        a_fault_anywhere_changes_no_host(&fleet)?;
        a_host_that_fails_is_swapped_back_and_ends_the_run(&fleet)?;
        a_second_run_finishes_and_a_third_does_nothing(&fleet)
    })?;
    neutron.update_port(leaning.port(), json!({"security_groups": []}))?;
    wires_new_guests()?;
    without_loss(&guests, || {
        ferrule_outlasts_openstack_ansibles_next_run(&fleet.osa)?;
        an_upgrade_is_kept_only_if_it_is_verified(cloud, &fleet, &guests[1])?;
        the_rollback_leaves_nothing_behind(&fleet)
    })?;
    wires_new_guests()?;
    a_host_that_the_package_swapped_is_left_alone(&fleet)
}

fn a_fault_anywhere_changes_no_host(fleet: &Fleet) -> Result<()> {
    let ansible = &fleet.ansible;
    fleet.changes_nothing(|| {
        let problem = ["PROBLEM", "security group rule create"];
        ansible.fails("rollout.yml", json!({}), &problem)?;
        let hosts = json!({"ferrule_hosts": "osa:lost"});
        ansible.fails("rollout.yml", hosts, &["UNREACHABLE"])?;
        let checksum = json!({"ferrule_sha256": "0".repeat(64)});
        ansible.fails("rollout.yml --limit osa", checksum, &["checksum is"])?;
        let dry_run = ansible.start("rollout.yml --check --limit osa", json!({}))?;
        dry_run.end(true, &["would replace the stock agent", "changed=1 "])
    })?;
    Ok(())
}

fn a_host_that_fails_is_swapped_back_and_ends_the_run(fleet: &Fleet) -> Result<()> {
    let Fleet {
        osa, rdo, debian, ..
    } = fleet;
    let (stock, untouched) = (rdo.program()?, debian.state()?);
    let accepting = json!({
        "ferrule_accept": ["stopped_traffic"],
        "ferrule_settle_seconds": 15,
        "ferrule_batches": [2, 1],
    });
    let run = fleet.ansible.start("rollout.yml", accepting)?;
    wait_until_within("the second host's takeover", UNTIL_THE_SWAP, || {
        rdo.has_replaced(&stock)
    })?;
    (rdo.system).shell(&format!("kill -KILL {}", main_pid(&rdo.system)?))?;
    run.end(false, &["Ferrule has ended", "The host was swapped back"])?;

    ensure_runs(osa, Agent::Ferrule)?;
    ensure_runs(rdo, Agent::Stock)?;
    ensure!(!rdo.files()?.contains("zz-ferrule"), "a drop-in stayed");
    ensure!(!osa.files()?.contains("_trial"), "its batch was abandoned");
    ensure!(debian.state()? == untouched, "the next batch was begun");
    Ok(())
}

fn a_second_run_finishes_and_a_third_does_nothing(fleet: &Fleet) -> Result<()> {
    let (ansible, canary) = (&fleet.ansible, fleet.osa.state()?);
    fleet.rdo.system.shell("rm /run/bridge-firewall")?;
    let named = json!({"ferrule_accept": ["stopped_traffic"], "ferrule_hosts": "osa,rdo,debian"});
    let said = ansible.passes("rollout.yml", named)?;
    ensure!(said.matches("PLAY [Swap a canary").count() == 2, "{said}");
    fleet.each(|site| ensure_runs(site, Agent::Ferrule))?;
    ensure!(fleet.osa.state()? == canary, "the canary was swapped again");
    fleet.rdo.system.shell("test -e /run/bridge-firewall")?;
    (fleet.debian.system).shell("/usr/local/bin/ferrule fleet")?;
    ensure!(!fleet.debian.files()?.contains("ACCEPT_ON_TAKEOVER"));

    let said = fleet.changes_nothing(|| ansible.passes("rollout.yml", json!({})))?;
    ensure!(said.matches("changed=0 ").count() == 3, "{said}");
    Ok(())
}

fn ferrule_outlasts_openstack_ansibles_next_run(osa: &Site) -> Result<()> {
    let (program, pid) = (osa.program()?, main_pid(&osa.system)?);
    osa.run_os_neutron("31.0.0", "--log-file /var/log/neutron/new-flag.log")?;
    ensure!(osa.program()? == program && main_pid(&osa.system)? != pid);
    wait_until("Ferrule to be ready", || {
        (osa.system.shell("/usr/local/bin/ferrule status")).map(|_| true)
    })?;
    (osa.system).shell("grep -q 'Ferrule .* is starting' /var/log/neutron/new-flag.log")?;
    ensure_runs(osa, Agent::Ferrule)
}

/// `guest` is on the host with RDO's unit.
fn an_upgrade_is_kept_only_if_it_is_verified(
    cloud: &Cloud,
    fleet: &Fleet,
    guest: &Guest,
) -> Result<()> {
    const UPGRADE: &str = "rollout.yml --limit rdo";
    let Fleet { rdo, ansible, .. } = fleet;
    let earlier = rdo.program()?;
    let await_the_trial =
        || wait_until_within("the upgrade", UNTIL_THE_SWAP, || rdo.has_replaced(&earlier));

    let broken = Archive::edited(&format!(
        r#"printf '#!/bin/sh\n[ $1 != run ] || exit 3\nexec {earlier} "$@"\n' >bin/ferrule"#
    ))?;
    let saying = ["Restart the unit with Ferrule: ", "was swapped back"];
    let unasked = json!({"ferrule_ask_server": false, "ferrule_openstack": ["false"]});
    ansible.fails(UPGRADE, broken.with(unasked), &saying)?;
    ensure!(rdo.program()? == earlier, "a release that cannot start");

    // Behind the agent's back, so that only the server can tell.
    let later = Archive::edited("touch later")?;
    let patience = json!({"ferrule_settle_seconds": 10, "ferrule_timeout_seconds": 30});
    let run = ansible.start(UPGRADE, later.with(patience))?;
    await_the_trial()?;
    let port = &guest.port().id;
    // A new agent reports its ports up just after it is ready, which would undo a single change.
    wait_until("the verification to begin", || {
        let has_begun = run.has_said("Verify by ferrule fleet")?;
        cloud.sql(&format!(
            "UPDATE ports SET status = 'ERROR' WHERE id = '{port}'"
        ))?;
        Ok(has_begun)
    })?;
    run.end(false, &[&format!("{port} is ERROR"), "was swapped back"])?;
    ensure!(rdo.program()? == earlier, "a port that is not ACTIVE");

    let brief = json!({"ferrule_settle_seconds": 600, "ferrule_trial_seconds": 20});
    let run = ansible.start(UPGRADE, later.with(brief))?;
    await_the_trial()?;
    let tried = rdo.program()?;
    drop(run);
    wait_until("the host to end the trial by itself", || {
        Ok(rdo.has_replaced(&tried)? && rdo.program()? == earlier)
    })?;

    ansible.passes(UPGRADE, later.with(json!({})))?;
    ensure!(rdo.program()? == tried, "the upgrade was not kept");
    let restart = format!("test ! -e {earlier}; systemctl restart {UNIT}");
    rdo.system.shell(&restart)?;
    ensure!(rdo.program()? == tried, "the upgrade did not last");
    Ok(())
}

fn the_rollback_leaves_nothing_behind(fleet: &Fleet) -> Result<()> {
    let (ansible, stock) = (&fleet.ansible, "/usr/bin/neutron-openvswitch-agent");
    fleet.changes_nothing(|| {
        fleet.rdo.system.shell(&format!("mv {stock} /root"))?;
        let unasked = json!({"ferrule_ask_server": false});
        ansible.fails(
            "rollback.yml --limit rdo",
            unasked,
            &["would have no agent"],
        )
    })?;
    (fleet.rdo.system).shell("mv /root/neutron-openvswitch-agent /usr/bin")?;

    let said = ansible.passes("rollback.yml --verbose", json!({"ferrule_batches": [1, 2]}))?;
    let hybrid_hosts = said.matches(r#"["Ending revoked connections""#).count();
    ensure!(hybrid_hosts == 2, "{said}");
    fleet.each(|site| {
        let files = site.files()?;
        ensure!(!files.contains("ferrule"), "{files}");
        ensure_runs(site, Agent::Stock)
    })?;
    Ok(())
}

fn a_host_that_the_package_swapped_is_left_alone(fleet: &Fleet) -> Result<()> {
    let install = format!("dpkg --install {}", built(".deb")?);
    let said = fleet.debian.system.shell(&install)?;
    ensure!(said.contains("Ferrule has taken over"), "{said}");
    for playbook in ["rollout.yml", "rollback.yml"] {
        let words = format!("{playbook} --limit debian");
        fleet.changes_nothing(|| fleet.ansible.fails(&words, json!({}), &["package runs"]))?;
    }
    Ok(())
}
