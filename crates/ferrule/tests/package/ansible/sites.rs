//! Hosts on which Debian, RDO or openstack-ansible has installed the stock agent.

use anyhow::Result;
use lab::{Agent, Cloud, Hypervisor, Systemd, venv, wait_for};

use crate::support::{install_debians_agent, main_pid, prepare_for_neutron};

pub const UNIT: &str = "neutron-openvswitch-agent.service";

pub struct Site {
    /// In Ansible's inventory. Neutron knows the host by another name.
    pub name: &'static str,
    pub system: Systemd,
    pub host: Hypervisor,
}

impl Site {
    fn boot(cloud: &Cloud, name: &'static str, firewall: &str) -> Result<Self> {
        let host = (cloud.host(Agent::Stock).ovsdb_over_tcp())
            .set("securitygroup", "firewall_driver", firewall)
            .set("agent", "root_helper", "sudo")
            .build()?;
        let system = Systemd::boot(&host)?;
        Ok(Self { name, system, host })
    }

    pub fn debian(cloud: &Cloud) -> Result<Self> {
        let site = Self::boot(cloud, "debian", "openvswitch")?;
        install_debians_agent(&site.system, &site.host)?;
        Ok(site)
    }

    /// RDO's unit has a step that needs root, names no group, and kills only its main process.
    /// This site has added a drop-in, which names the host by a variable.
    pub fn rdo(cloud: &Cloud) -> Result<Self> {
        let site = Self::boot(cloud, "rdo", "iptables_hybrid")?;
        prepare_for_neutron(&site.system, &site.host)?;
        let venv = venv().display().to_string();
        site.system.shell(&format!(
            r"ln -s {venv}/bin/neutron-openvswitch-agent /usr/bin
mkdir -p /etc/neutron/conf.d/common /usr/share/neutron; touch /usr/share/neutron/neutron-dist.conf
cat >/lib/systemd/system/{UNIT} <<END
[Service]
User=neutron
KillMode=process
PrivateTmp=true
Restart=on-failure
PermissionsStartOnly=true
ExecStartPre=/usr/bin/touch /run/bridge-firewall
ExecStart=/usr/bin/neutron-openvswitch-agent --config-file /usr/share/neutron/neutron-dist.conf \\
  --config-file /etc/neutron/neutron.conf  --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini \\
  --config-dir /etc/neutron/conf.d/common --log-file /var/log/neutron/openvswitch-agent.log
[Install]
WantedBy=multi-user.target
END
sed -n 's/^host *= *\(.*\)/OS_DEFAULT__HOST=\x22\1\x22/p' /etc/neutron/neutron.conf >/etc/default/site
sed -i '/^host *=/d' /etc/neutron/neutron.conf; mkdir /etc/systemd/system/{UNIT}.d
printf '[Service]\nEnvironmentFile=/etc/default/site' >/etc/systemd/system/{UNIT}.d/override.conf
systemctl daemon-reload; systemctl enable --now {UNIT}"
        ))?;
        Ok(site)
    }

    pub fn openstack_ansible(cloud: &Cloud) -> Result<Self> {
        let site = Self::boot(cloud, "osa", "iptables_hybrid")?;
        prepare_for_neutron(&site.system, &site.host)?;
        site.system.shell("mv /etc/neutron /root/settings")?;
        site.run_os_neutron("30.0.0", "")?;
        Ok(site)
    }

    /// What the roles os_neutron and systemd_service do to the agent for a new release, in their
    /// order: a new virtualenv with the settings in it; the unit, written through any link; a
    /// start; and their handlers, which stop the agent, point /etc/neutron at the virtualenv and
    /// start it. They touch no drop-in but override.conf.
    pub fn run_os_neutron(&self, release: &str, more_flags: &str) -> Result<()> {
        let venv = venv().display().to_string();
        let script = format!(
            r"new=/openstack/venvs/neutron-{release}
mkdir -p $new/bin $new/etc; ln -s {venv}/bin/neutron-openvswitch-agent $new/bin
cp -r /root/settings $new/etc/neutron; touch $new/etc/neutron/plugins/ml2/ml2_conf.ini
[ -e /etc/neutron ] || ln -s $new/etc/neutron /etc/neutron
cat >/etc/systemd/system/{UNIT} <<END
[Service]
Type = simple
User = neutron
Group = neutron
ExecStart = $new/bin/neutron-openvswitch-agent --config-file /etc/neutron/neutron.conf --config-file /etc/neutron/plugins/ml2/ml2_conf.ini --config-file /etc/neutron/plugins/ml2/openvswitch_agent.ini {more_flags}
ExecReload = /bin/kill -HUP \$MAINPID
TimeoutSec = 120
Restart = on-failure
RestartSec = 2
Slice = neutron.slice
[Install]
WantedBy = multi-user.target
END
systemctl daemon-reload; systemctl enable --now {UNIT}
systemctl stop {UNIT}
old=$(readlink /etc/neutron); ln -sfn $new/etc/neutron /etc/neutron
systemctl daemon-reload; systemctl enable --now {UNIT}
[ $old = $new/etc/neutron ] || rm -r ${{old%/etc/neutron}}"
        );
        self.system.shell(&script).map(drop)
    }

    pub fn wait_for_report(&self) -> Result<()> {
        wait_for("the stock agent to report", || self.host.agent_record()).map(drop)
    }

    /// All that the role could leave behind, and the site's own unit.
    pub fn files(&self) -> Result<String> {
        self.system.shell(&format!(
            "find /opt /usr/local/bin -maxdepth 3 -path '*ferrule*' ! -path /opt/ferrule | sort
             find /etc/systemd/system /run/systemd/system /run/systemd/transient -name '*ferrule*' | sort
             systemctl cat {UNIT}"
        ))
    }

    /// Differs if the agent was restarted, or a file changed.
    pub fn state(&self) -> Result<String> {
        Ok(format!("{}\n{}", main_pid(&self.system)?, self.files()?))
    }

    pub fn program(&self) -> Result<String> {
        let pid = main_pid(&self.system)?;
        self.system.shell(&format!("readlink /proc/{pid}/exe"))
    }

    /// Whether a Ferrule other than `earlier`, the program that ran before, has become ready.
    pub fn has_replaced(&self, earlier: &str) -> Result<bool> {
        let program = self.program()?;
        let is_new = program != earlier && program.ends_with("/ferrule");
        Ok(is_new && self.system.shell(&format!("{program} status")).is_ok())
    }
}
