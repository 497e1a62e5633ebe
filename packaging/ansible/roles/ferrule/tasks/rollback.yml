---
- name: Look at the agent's unit
  ferrule_unit_info:
  register: ferrule_unit

- name: Say that the stock agent would return
  ansible.builtin.debug:
    msg: The stock agent would replace Ferrule
  when: ansible_check_mode and ferrule_unit.release != ''
  changed_when: true

- name: Run the stock agent
  when: not ansible_check_mode and ferrule_unit.release != ''
  block:
    - name: Note what the server shows
      ansible.builtin.import_tasks: ask_server.yml
      vars:
        ferrule_asking_release: "{{ ferrule_unit.release }}"
        ferrule_details: true
      when: ferrule_ask_server | bool

    - name: Restart the unit without Ferrule
      ansible.builtin.command:
        argv: ["{{ ferrule_unit.release }}/switch", out]
      register: ferrule_out
      changed_when: true

    - name: Show its warnings
      ansible.builtin.debug:
        var: ferrule_out.stderr_lines
      when: ferrule_out.stderr != ''

    - name: Verify by the server
      ansible.builtin.import_tasks: await_server.yml
      vars:
        ferrule_expected_version: ""

- name: Look for releases
  ansible.builtin.stat:
    path: /opt/ferrule/releases
  register: ferrule_releases

# An earlier run may have removed the drop-in and then failed.
- name: Keep them unless the stock agent runs
  ansible.builtin.import_tasks: await_stock.yml
  when: ferrule_releases.stat.exists

- name: Look for the role's link to the command
  ansible.builtin.stat:
    path: /usr/local/bin/ferrule
  register: ferrule_link

- name: Remove that link
  ansible.builtin.file:
    path: /usr/local/bin/ferrule
    state: absent
  when: ferrule_link.stat.lnk_target | default('') == '/opt/ferrule/current/bin/ferrule'

# Not the folder itself: a site may keep files of its own there.
- name: Remove the releases
  ansible.builtin.file:
    path: /opt/ferrule/{{ item }}
    state: absent
  loop: [current, flags, releases]
