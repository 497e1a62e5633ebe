"""Waits until `ferrule fleet` shows the given hosts as ready. The others do not count."""

from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_host import Ferrule
from ansible.module_utils.ferrule_wait import Failure, NotYet, wait

# Each look asks every Ferrule host.
PAUSE_SECONDS = 5


def probe(ferrule: Ferrule, hosts: list[str]) -> None:
    fleet = {entry["host"]: entry for entry in ferrule.ask("fleet")["hosts"]}
    faults = []
    for host in hosts:
        entry = fleet.get(host)
        if not entry:
            faults.append(f"{host} is not known to the server as Ferrule")
        elif not entry["answers"]:
            faults.append(f"{host}: {entry['error']}")
        elif not entry["status"]["ready"]:
            faults.append(f"{host} awaits {', '.join(entry['status']['awaiting'])}")
    if faults:
        raise NotYet(f"`ferrule fleet` says: {'; '.join(faults)}")


def main() -> None:
    module = AnsibleModule(
        {
            "release": {"type": "path", "required": True},
            "hosts": {"type": "list", "elements": "str", "required": True},
            "timeout": {"type": "int", "required": True},
        },
        supports_check_mode=True,
    )
    params = module.params
    try:
        if params["hosts"]:
            ferrule, hosts = Ferrule(params["release"]), params["hosts"]
            wait(params["timeout"], lambda: probe(ferrule, hosts), PAUSE_SECONDS)
        module.exit_json()
    except Failure as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
