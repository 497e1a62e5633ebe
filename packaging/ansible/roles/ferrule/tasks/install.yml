---
- name: Make Ferrule's folder
  ansible.builtin.file:
    path: /opt/ferrule
    state: directory
    owner: root
    group: root
    mode: "0755"

- name: Upload the archive
  ansible.builtin.copy:
    src: "{{ ferrule_archive }}"
    dest: /opt/ferrule/archive
    mode: "0600"

- name: Unpack the release
  ferrule_release:
    archive: /opt/ferrule/archive
    sha256: "{{ ferrule_sha256 }}"
    files: "{{ ferrule_files }}"
    dest: "{{ ferrule_release_dir }}"
  register: ferrule_installed

- name: Remove the archive
  ansible.builtin.file:
    path: /opt/ferrule/archive
    state: absent
