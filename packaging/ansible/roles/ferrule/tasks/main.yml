---
# For a play of your own. Unlike rollout.yml, it checks only the hosts of the batch.
- name: Check the host
  ansible.builtin.import_tasks: check.yml

- name: Swap the host
  ansible.builtin.import_tasks: swap.yml
  when: not ferrule_unit.is_current
