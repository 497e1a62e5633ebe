---
- name: Read the host's name in Neutron
  ferrule_name_info:
    release: "{{ ferrule_asking_release }}"
  register: ferrule_name

- name: Ask the server about the host
  ferrule_server_info:
    client: "{{ ferrule_openstack }}"
    host: "{{ ferrule_name.host }}"
    details: "{{ ferrule_details }}"
  register: ferrule_before
  when: ferrule_ask_server | bool
  delegate_to: "{{ ferrule_openstack_host }}"
  become: false
  environment: "{{ ferrule_openstack_environment }}"
