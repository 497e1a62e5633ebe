---
galaxy_info:
  role_name: ferrule
  namespace: ferrule
  author: The Ferrule project
  description: Runs Ferrule in the place of Neutron's Open vSwitch agent, under the site's own unit
  license: Apache-2.0
  min_ansible_version: "2.15"
dependencies: []
