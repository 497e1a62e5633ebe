//! The switch and the broker on their own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use anyhow::{Result, ensure};
use lab::{Broker, Switch};

#[test]
fn a_switch_keeps_its_flows_only_when_they_are_restored() -> Result<()> {
    // The switch must outlive the thread that made it.
    let switch = thread::spawn(Switch::sandbox).join().unwrap()?;
    let dummy = ["datapath_type=dummy", "fail_mode=secure"];
    switch.vsctl(&[&["add-br", "br0", "--", "set", "Bridge", "br0"], &dummy[..]].concat())?;
    switch.ofctl(&[
        "add-flow",
        "br0",
        "cookie=7,table=3,priority=5,actions=drop",
    ])?;

    switch.restart_vswitchd_restoring_flows(|| Ok(()))?;
    assert_eq!(switch.flows("br0")?, "table=3, priority=5 actions=drop\n");
    switch.restart_ovsdb()?;
    switch.restart_vswitchd()?;
    assert_eq!(switch.flows("br0")?, "");

    let process = format!("/proc/{}", switch.vswitchd_pid()?);
    drop(switch);
    assert!(!Path::new(&process).exists());
    Ok(())
}

#[test]
fn a_starting_stock_agent_costs_the_database_no_client() -> Result<()> {
    let switch = Switch::sandbox()?;
    let mut client = UnixStream::connect(switch.db_socket())?;
    client.set_read_timeout(Some(lab::PATIENCE))?;
    let mut echo = || {
        client.write_all(br#"{"id":0,"method":"echo","params":[]}"#)?;
        ensure!(client.read(&mut [0; 1024])? > 0, "the client was dropped");
        Ok(())
    };
    echo()?;

    // What the stock agent runs. It too goes on if that fails.
    let target = format!("target=\"punix:{}\"", switch.db_socket().display());
    let create = ["--id=@new", "create", "Manager", &target];
    let add = ["--", "add", "Open_vSwitch", ".", "manager_options", "@new"];
    let _ = switch.vsctl(&[&["--"], &create[..], &add].concat());
    switch.wait_until_applied()?;
    echo()
}

#[test]
fn a_broker_returns_on_its_port_with_its_data() -> Result<()> {
    let broker = Broker::sandbox()?;
    let address = ("127.0.0.1", broker.port());
    broker.ctl(&["add_vhost", "kept"])?;
    broker.stop()?;
    assert!(TcpStream::connect(address).is_err());
    broker.start()?;
    assert!(broker.ctl(&["list_vhosts"])?.contains("kept"));
    drop(broker);
    assert!(TcpStream::connect(address).is_err());
    Ok(())
}
