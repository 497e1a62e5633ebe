"""Waits until the server has heard from the expected agent, and shows the given ports ACTIVE."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_server import Server
from ansible.module_utils.ferrule_wait import Failure, NotYet, wait

PAUSE_SECONDS = 3


def named(version: str) -> str:
    return f"Ferrule {version}" if version else "the stock agent"


def probe(server: Server, wanted: dict[str, Any]) -> None:
    agent = server.agent(wanted["agent"])
    if agent["version"] != wanted["version"]:
        found, expected = named(agent["version"]), named(wanted["version"])
        raise NotYet(f"the server knows {found} on {server.host}, not {expected}")
    # An agent stays alive for a while after its end, so only a new start proves a new report.
    if agent["started_at"] == wanted["earlier_start"] or not agent["alive"]:
        raise NotYet(f"the server has not heard from the new agent on {server.host}")
    # A port that is no longer listed was deleted, or has moved.
    statuses = server.port_statuses()
    lost = [
        f"{port} is {statuses[port]}"
        for port in wanted["ports"]
        if statuses.get(port, "ACTIVE") != "ACTIVE"
    ]
    if lost:
        raise NotYet(f"ports are no longer ACTIVE: {', '.join(lost)}")


def main() -> None:
    module = AnsibleModule(
        {
            "client": {"type": "list", "elements": "str", "required": True},
            "host": {"type": "str", "required": True},
            "agent": {"type": "str", "required": True},
            # Ferrule's, or empty for the stock agent.
            "version": {"type": "str", "required": True},
            "earlier_start": {"type": "str", "required": True},
            "ports": {"type": "list", "elements": "str", "required": True},
            "timeout": {"type": "int", "required": True},
        },
        supports_check_mode=True,
    )
    params = module.params
    server = Server(params["client"], params["host"])
    try:
        wait(params["timeout"], lambda: probe(server, params), PAUSE_SECONDS)
        module.exit_json()
    except Failure as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
