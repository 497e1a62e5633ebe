"""Waits until the unit runs a release that is ready, and has closed none of the given ports."""

from __future__ import annotations

from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_host import Ferrule, running_program, unit_has
from ansible.module_utils.ferrule_wait import Failure, NotYet, wait


def probe(ferrule: Ferrule, wanted: dict[str, Any]) -> None:
    invocation, ports = wanted["invocation"], set(wanted["ports"])
    if invocation and unit_has("InvocationID") != invocation:
        raise Failure("Ferrule has ended since it was started")
    if running_program() != ferrule.program:
        reason = f"the unit does not run {ferrule.program}"
        raise Failure(f"Ferrule has ended: {reason}") if invocation else NotYet(reason)
    status = ferrule.ask("status")
    if not status["ready"]:
        raise NotYet(f"Ferrule awaits {', '.join(status['awaiting'])}")
    closed = [
        f"{port['id']} ({port['reason']})"
        for port in ferrule.ask("ports")
        if port["id"] in ports and port["state"] == "down"
    ]
    if closed:
        raise Failure(f"Ferrule has closed ports that were ACTIVE: {', '.join(closed)}")
    if status["uptime_seconds"] < wanted["uptime"]:
        raise NotYet(f"Ferrule has run for only {status['uptime_seconds']} s")


def main() -> None:
    module = AnsibleModule(
        {
            "release": {"type": "path", "required": True},
            # systemd's id of the start that must still be running.
            "invocation": {"type": "str"},
            "ports": {"type": "list", "elements": "str", "default": []},
            "uptime": {"type": "int", "default": 0},
            "timeout": {"type": "int", "required": True},
        },
        supports_check_mode=True,
    )
    params = module.params
    try:
        ferrule = Ferrule(params["release"])
        wait(params["timeout"] + params["uptime"], lambda: probe(ferrule, params))
        module.exit_json()
    except Failure as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
