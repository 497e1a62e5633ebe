---
# Leaves the host as it was, and so runs in full under --check.
- name: Require an archive
  ansible.builtin.assert:
    that: ferrule_archive is defined and ferrule_archive is abs and ferrule_archive is file
    fail_msg: Set ferrule_archive to the full path of ferrule-VERSION-linux-x86_64.tar.gz
    quiet: true

- name: Require its checksum
  ansible.builtin.assert:
    that: ferrule_sha256 is match('[0-9a-fA-F]{64}$')
    fail_msg: Set ferrule_sha256, or put a SHA256SUMS that names the archive beside it
    quiet: true

- name: Look at the agent's unit
  ferrule_unit_info:
    wanted: "{{ ferrule_release_dir }}"
  register: ferrule_unit

- name: Refuse an agent that someone has stopped
  ansible.builtin.assert:
    that: ferrule_unit.state != 'inactive'
    fail_msg: The agent is stopped. Start it, or leave the host out with --limit
    quiet: true

- name: Check with a passing copy of the release
  when: not ferrule_unit.is_current
  check_mode: false
  block:
    # /tmp is often mounted noexec.
    - name: Make a folder for the copy
      ansible.builtin.tempfile:
        state: directory
        path: /opt
        prefix: ferrule-check.
      register: ferrule_scratch
      changed_when: false

    - name: Let the agent's user into it
      ansible.builtin.file:
        path: "{{ ferrule_scratch.path }}"
        mode: "0755"
      changed_when: false

    - name: Upload the archive for the check
      ansible.builtin.copy:
        src: "{{ ferrule_archive }}"
        dest: "{{ ferrule_scratch.path }}/archive"
        mode: "0600"
      changed_when: false

    - name: Unpack the copy
      ferrule_release:
        archive: "{{ ferrule_scratch.path }}/archive"
        sha256: "{{ ferrule_sha256 }}"
        files: "{{ ferrule_files }}"
        dest: "{{ ferrule_scratch.path }}/release"
      changed_when: false

    - name: Run ferrule check
      ferrule_check:
        release: "{{ ferrule_scratch.path }}/release"
        listen: "{{ ferrule_listen }}"
        accept: "{{ ferrule_accepted }}"

    - name: Find the host on the server
      ansible.builtin.import_tasks: ask_server.yml
      vars:
        ferrule_asking_release: "{{ ferrule_scratch.path }}/release"
        ferrule_details: false
  always:
    - name: Remove the copy
      ansible.builtin.file:
        path: "{{ ferrule_scratch.path }}"
        state: absent
      when: ferrule_scratch.path is defined
      changed_when: false

- name: Require a host that has this release already to be ready
  ferrule_ready:
    release: "{{ ferrule_release_dir }}"
    timeout: "{{ ferrule_timeout_seconds }}"
  when: ferrule_unit.is_current
