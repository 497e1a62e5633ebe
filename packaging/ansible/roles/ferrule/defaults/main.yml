---
# docs/ansible.md describes each of these.

# ferrule_archive has no default. Its checksum is taken from the SHA256SUMS beside it.
ferrule_sha256: >-
  {{ lookup('ansible.builtin.file', ferrule_archive | realpath | dirname ~ '/SHA256SUMS')
     | regex_findall('(?m)^([0-9a-f]{64}) [ *](?:\./)?' ~ ferrule_archive | realpath | basename | regex_escape ~ '$')
     | first | default('') }}

ferrule_accept: []
ferrule_listen: 3s

ferrule_timeout_seconds: 180
ferrule_settle_seconds: 30
ferrule_trial_seconds: 1200

ferrule_ask_server: true
ferrule_openstack: [openstack]
ferrule_openstack_host: localhost
ferrule_openstack_environment: {}
