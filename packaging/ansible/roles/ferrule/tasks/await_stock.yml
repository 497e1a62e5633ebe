---
# Its unit counts as started at once, even if the agent then fails to load.
- name: Require the stock agent to keep running
  ansible.builtin.shell: | # noqa: command-instead-of-module
    set -e
    start=$(systemctl show --value --property InvocationID neutron-openvswitch-agent)
    sleep {{ ferrule_settle_seconds | int }}
    systemctl is-active neutron-openvswitch-agent
    test "$start" = "$(systemctl show --value --property InvocationID neutron-openvswitch-agent)"
  changed_when: false
