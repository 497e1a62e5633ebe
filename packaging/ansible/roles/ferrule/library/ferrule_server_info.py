"""Gives the id of a host's agent and, with `details`, its record and the host's ACTIVE ports."""

from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_server import Server
from ansible.module_utils.ferrule_wait import Failure


def main() -> None:
    module = AnsibleModule(
        {
            "client": {"type": "list", "elements": "str", "required": True},
            "host": {"type": "str", "required": True},
            "details": {"type": "bool", "default": False},
        },
        supports_check_mode=True,
    )
    params = module.params
    server = Server(params["client"], params["host"])
    try:
        agent = server.agent_id()
        if not params["details"]:
            module.exit_json(agent=agent)
        statuses = server.port_statuses()
        active = [port for port, status in statuses.items() if status == "ACTIVE"]
        module.exit_json(agent=agent, active_ports=active, **server.agent(agent))
    except Failure as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
