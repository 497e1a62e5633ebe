"""Gives the host's name in Neutron, which need not be its name in the inventory."""

from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_host import Ferrule
from ansible.module_utils.ferrule_wait import Failure


def main() -> None:
    module = AnsibleModule(
        {"release": {"type": "path", "required": True}}, supports_check_mode=True
    )
    try:
        module.exit_json(host=Ferrule(module.params["release"]).host())
    except Failure as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
