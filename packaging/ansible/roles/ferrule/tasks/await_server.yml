---
- name: Wait for the server to show the agent, and the ports that were ACTIVE
  ferrule_server_wait:
    client: "{{ ferrule_openstack }}"
    host: "{{ ferrule_name.host }}"
    agent: "{{ ferrule_before.agent }}"
    version: "{{ ferrule_expected_version }}"
    earlier_start: "{{ ferrule_before.started_at }}"
    ports: "{{ ferrule_ports_to_keep }}"
    timeout: "{{ ferrule_timeout_seconds }}"
  when: ferrule_ask_server | bool
  delegate_to: "{{ ferrule_openstack_host }}"
  become: false
  environment: "{{ ferrule_openstack_environment }}"
