---
# Puts Ferrule in the stock agent's place, or upgrades it. See docs/ansible.md.
- name: Check every host
  hosts: "{{ ferrule_hosts | default('neutron_openvswitch_agent') }}"
  become: true
  gather_facts: false
  tasks:
    - name: Check the host
      ansible.builtin.import_role:
        name: ferrule
        tasks_from: check

    # Not any_errors_fatal: every host gets to name its problems, and to clean up.
    - name: Go on only if every host has passed
      ansible.builtin.group_by:
        key: ferrule_to_swap
      when:
        - ansible_play_hosts | length == ansible_play_hosts_all | length
        - not ferrule_unit.is_current
      changed_when: false

# Hosts that are done are left out, so that the canary of a resumed roll-out is a real one.
- name: Swap a canary, and then batches
  hosts: ["{{ ferrule_hosts | default('neutron_openvswitch_agent') }}", "&ferrule_to_swap"]
  serial: "{{ ferrule_batches | default([1, '10%', '25%']) }}"
  become: true
  gather_facts: false
  tasks:
    # Not max_fail_percentage: it would abandon the rest of a batch halfway.
    - name: Stop after a batch in which a host failed
      ansible.builtin.meta: end_play
      when: ansible_play_hosts | length < ansible_play_hosts_all | length

    - name: Swap the host
      ansible.builtin.import_role:
        name: ferrule
        tasks_from: swap
