---
# Gives the hosts back to the stock agent. See docs/ansible.md.
- name: Go back to the stock agent
  hosts: "{{ ferrule_hosts | default('neutron_openvswitch_agent') }}"
  serial: "{{ ferrule_batches | default([1, '10%', '25%']) }}"
  become: true
  gather_facts: false
  tasks:
    - name: Stop after a batch in which a host failed
      ansible.builtin.meta: end_play
      when: ansible_play_hosts | length < ansible_play_hosts_all | length

    - name: Give the host back
      ansible.builtin.import_role:
        name: ferrule
        tasks_from: rollback
