---
# A host that Ansible loses gets no rescue. Its own timer ends the trial.
- name: Run the release on trial
  block:
    - name: Restart the unit with Ferrule
      ansible.builtin.command:
        argv: ["{{ ferrule_release_dir }}/switch", try, "{{ ferrule_trial_seconds }}", "{{ ferrule_accepted }}"]
      register: ferrule_trial
      changed_when: true

    - name: Wait for Ferrule to be ready
      ferrule_ready: &ready
        release: "{{ ferrule_release_dir }}"
        invocation: "{{ ferrule_trial.stdout }}"
        ports: "{{ ferrule_ports_to_keep }}"
        uptime: "{{ ferrule_settle_seconds }}"
        timeout: "{{ ferrule_timeout_seconds }}"

    - name: Verify by ferrule fleet
      ferrule_fleet:
        release: "{{ ferrule_release_dir }}"
        hosts: ["{{ ferrule_name.host }}"]
        timeout: "{{ ferrule_timeout_seconds }}"

    - name: Verify by the server
      ansible.builtin.import_tasks: await_server.yml
      vars:
        ferrule_expected_version: "{{ ferrule_installed.version }}"

    - name: Require that Ferrule has run all the while
      ferrule_ready: *ready

    - name: Keep the release
      ansible.builtin.command:
        argv: ["{{ ferrule_release_dir }}/switch", keep]
      changed_when: true

    - name: Note the host for later batches
      ansible.builtin.set_fact:
        ferrule_swapped_as: "{{ ferrule_name.host }}"
  rescue:
    - name: Note what failed
      ansible.builtin.set_fact:
        ferrule_failure: "{{ ansible_failed_task.name }}: {{ ansible_failed_result.stderr | default(ansible_failed_result.msg, true) }}"

    - name: Read the unit's journal
      ansible.builtin.command: journalctl --unit neutron-openvswitch-agent --lines 30 --no-pager --quiet
      register: ferrule_journal
      changed_when: false
      failed_when: false

    - name: Swap back
      ansible.builtin.command:
        argv: ["{{ ferrule_release_dir }}/switch", back]
      register: ferrule_back
      changed_when: "'Restarted' in ferrule_back.stdout_lines"

    - name: Wait for the earlier Ferrule to be ready
      ferrule_ready:
        release: "{{ ferrule_unit.kept }}"
        timeout: "{{ ferrule_timeout_seconds }}"
      when: ferrule_back is changed and ferrule_unit.kept != ''

    - name: Wait for the stock agent # noqa: no-handler
      ansible.builtin.import_tasks: await_stock.yml
      when: ferrule_back is changed and ferrule_unit.kept == ''

    - name: Verify the swap back by the server # noqa: no-handler
      ansible.builtin.import_tasks: await_server.yml
      vars:
        ferrule_expected_version: "{{ ferrule_before.version if ferrule_unit.kept else '' }}"
      when: ferrule_back is changed

    - name: Fail the host, which stops the roll-out
      ansible.builtin.fail:
        msg:
          failure: "{{ ferrule_failure }}"
          outcome: "{{ 'The host was swapped back' if ferrule_back is changed else 'There was no trial to end' }}"
          warnings: "{{ ferrule_back.stderr_lines }}"
          journal: "{{ ferrule_journal.stdout_lines | default([]) }}"
