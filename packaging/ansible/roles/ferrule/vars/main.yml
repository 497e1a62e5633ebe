---
ferrule_files:
  drop-in.conf: "{{ lookup('ansible.builtin.file', role_path ~ '/files/drop-in.conf', rstrip=false) }}"
  stock-command: "{{ lookup('ansible.builtin.file', role_path ~ '/files/stock-command', rstrip=false) }}"
  switch: "{{ lookup('ansible.builtin.file', role_path ~ '/files/switch', rstrip=false) }}"

# A release is named by all that is in it, so it never changes under a running agent.
ferrule_release_dir: >-
  /opt/ferrule/releases/{{ ((ferrule_sha256 | lower ~ ferrule_files.values() | join) | hash('sha256'))[:16] }}

ferrule_accepted: "{{ ferrule_accept if ferrule_accept is string else ferrule_accept | join(',') }}"
ferrule_ports_to_keep: "{{ [] if 'closed_ports' in ferrule_accepted else ferrule_before.active_ports | default([]) }}"
