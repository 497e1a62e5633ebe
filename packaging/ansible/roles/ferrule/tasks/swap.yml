---
- name: Say that the agent would be swapped
  ansible.builtin.debug:
    msg: "{{ 'Ferrule would be upgraded' if ferrule_unit.kept else 'Ferrule would replace the stock agent' }}"
  when: ansible_check_mode
  changed_when: true

- name: Swap the agent
  when: not ansible_check_mode
  block:
    - name: Install the release beside the running agent
      ansible.builtin.import_tasks: install.yml

    - name: Require the hosts of earlier batches to be ready still
      ferrule_fleet:
        release: "{{ ferrule_release_dir }}"
        hosts: >-
          {{ ansible_play_hosts_all | map('extract', hostvars) | selectattr('ferrule_swapped_as', 'defined')
             | map(attribute='ferrule_swapped_as') | list }}
        timeout: "{{ ferrule_timeout_seconds }}"

    # In a large fleet, the first check is hours old by now.
    - name: Run ferrule check again
      ferrule_check:
        release: "{{ ferrule_release_dir }}"
        accept: "{{ ferrule_accepted }}"

    - name: Note what the server shows
      ansible.builtin.import_tasks: ask_server.yml
      vars:
        ferrule_asking_release: "{{ ferrule_release_dir }}"
        ferrule_details: true

    - name: Try the release
      ansible.builtin.import_tasks: trial.yml
