//! A real libvirtd on a hypervisor.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::emulator;
use crate::hypervisor::Hypervisor;
use crate::namespace;
use crate::neutron::Port;
use crate::process::{Daemon, Place, output};

/// Hides the machine's own libvirt, devices and state. Debian's build insists on its own user.
const SETUP: &str = r#"
    mount --mkdir -t tmpfs libvirt /run/libvirt
    cd /run/libvirt
    mkdir etc work dev dev/net dev/pts dev/shm drivers
    mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=work etc /etc
    mount --mkdir -t tmpfs libvirt /etc/libvirt
    mount -t tmpfs var /var
    ln -s /run /var/run
    cp -a --parents /dev/null /dev/zero /dev/random /dev/urandom /dev/net/tun .
    mount --bind dev /dev
    mount -t devpts -o newinstance devpts /dev/pts
    ln -s pts/ptmx /proc/self/fd /dev
    echo libvirt-qemu:x:0:0::/:/bin/false >>/etc/passwd
    echo libvirt-qemu:x:0: >>/etc/group
    printf '%s\n' 'auth_unix_rw = "none"' 'auth_tcp = "none"' 'listen_tcp = 1' 'listen_tls = 0' \
        "host_uuid = \"$(cat /proc/sys/kernel/random/uuid)\"" >/etc/libvirt/libvirtd.conf
    printf '%s\n' 'user = "root"' 'group = "root"' 'security_driver = "none"' 'namespaces = []' \
        'cgroup_controllers = []' 'stdio_handler = "file"' >/etc/libvirt/qemu.conf
    ln -s /usr/lib/*/libvirt/connection-driver/libvirt_driver_qemu.so drivers
    export LIBVIRT_DRIVER_DIR=/run/libvirt/drivers"#;

const CONNECTION: &str = "--connect=qemu:///system";

/// It and its domains end with their hypervisor.
pub struct Libvirt {
    daemon: Daemon,
    place: Place,
    logs: PathBuf,
}

impl Libvirt {
    pub fn start(host: &Hypervisor) -> Result<Self> {
        Self::start_in(host, host.switch().place())
    }

    /// libvirt looks for QEMU on the `PATH` of `place`.
    pub(crate) fn start_in(host: &Hypervisor, place: &Place) -> Result<Self> {
        let logs = host.logs().to_owned();
        let daemon = Daemon::new("libvirtd", &logs);
        // It listens for the other hypervisors' migrations.
        let program = "libvirtd --listen --pid-file /run/libvirt/libvirtd.pid";
        daemon.start(emulator::command(place, SETUP, program)?)?;
        let pid = daemon.pid()?;
        let socket = format!("/proc/{pid}/root/run/libvirt/libvirt-sock");
        let program = || fs::read_to_string(format!("/proc/{pid}/comm"));
        daemon.wait_ready(|| {
            program().is_ok_and(|name| name == "libvirtd\n") && Path::new(&socket).exists()
        })?;
        Ok(Self {
            daemon,
            place: namespace::place_of(pid),
            logs,
        })
    }

    /// Where commands see libvirt's files.
    pub(crate) fn place(&self) -> &Place {
        &self.place
    }

    pub(crate) fn pid(&self) -> Result<u32> {
        self.daemon.pid()
    }

    /// Defines a domain with Nova's XML for the port. Having nothing to boot, it halts at once.
    pub fn define(&self, name: &str, port: &Port) -> Result<()> {
        let (id, mac, tap) = (&port.id, port.mac, port.tap());
        let xml = format!(
            "<domain type='qemu'>
               <name>{name}</name>
               <memory unit='MiB'>32</memory>
               <os><type arch='x86_64' machine='pc'>hvm</type></os>
               <devices>
                 <interface type='bridge'>
                   <mac address='{mac}'/>
                   <source bridge='br-int'/>
                   <virtualport type='openvswitch'><parameters interfaceid='{id}'/></virtualport>
                   <target dev='{tap}'/>
                   <model type='virtio'/>
                   <driver name='qemu'/>
                   <rom enabled='no'/>
                 </interface>
               </devices>
             </domain>"
        );
        let kept = self.logs.join(format!("{name}.xml"));
        fs::write(&kept, xml)?;
        // The log folder may be under /var, which libvirt does not see.
        let mut command = self.place.command("virsh");
        command.args([CONNECTION, "define", "/proc/self/fd/0"]);
        output(command.stdin(fs::File::open(kept)?)).map(drop)
    }

    pub fn virsh(&self, args: &[&str]) -> Result<String> {
        self.place.run(&[&["virsh", CONNECTION], args].concat())
    }
}
