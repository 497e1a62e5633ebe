"""Says what the stock agent's unit runs, and fails if the role must leave it alone."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_host import UNIT, running_program, unit_has
from ansible.module_utils.ferrule_wait import Failure

KEPT = Path(f"/etc/systemd/system/{UNIT}.d/zz-ferrule.conf")
TRIAL = Path(f"/run/systemd/system/{UNIT}.d/zz-ferrule_trial.conf")


def release_in(drop_in: Path) -> str:
    if not drop_in.exists():
        return ""
    found = re.search(r"(?m)^ExecStart=(\S+)/bin/ferrule ", drop_in.read_text())
    if not found:
        raise Failure(f"{drop_in} is not as this role wrote it")
    return found[1]


def inspect(wanted: str | None) -> dict[str, Any]:
    packaged = unit_has("ActiveState", "ferrule.service")
    if unit_has("Id") != UNIT or packaged not in ("inactive", "failed"):
        raise Failure(
            "Ferrule's package runs this host's agent: "
            "leave the host out with --limit, or run `ferrule-swap out` on it"
        )
    if unit_has("LoadState") != "loaded":
        raise Failure(f"{UNIT} is {unit_has('LoadState')}")
    kept, trial = release_in(KEPT), release_in(TRIAL)
    runs_wanted = running_program() == f"{wanted}/bin/ferrule"
    return {
        "state": unit_has("ActiveState"),
        "kept": kept,
        "release": trial or kept,
        "is_current": kept == wanted and not trial and runs_wanted,
    }


def main() -> None:
    module = AnsibleModule({"wanted": {"type": "str"}}, supports_check_mode=True)
    try:
        module.exit_json(**inspect(module.params["wanted"]))
    except Failure as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
