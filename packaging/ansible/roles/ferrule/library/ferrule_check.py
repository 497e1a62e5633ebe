"""Runs `ferrule check` as the unit would run the agent."""

from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_host import Ferrule
from ansible.module_utils.ferrule_wait import Failure


def main() -> None:
    module = AnsibleModule(
        {
            "release": {"type": "path", "required": True},
            "listen": {"type": "str", "default": "3s"},
            "accept": {"type": "str", "default": ""},
        },
        supports_check_mode=True,
    )
    params = module.params
    try:
        ferrule = Ferrule(params["release"])
        if params["accept"]:
            ferrule.environment["OS_AGENT__ACCEPT_ON_TAKEOVER"] = params["accept"]
        # The check bounds its own waits, and may be told to listen for long.
        result = ferrule.run("check", "--listen", params["listen"], seconds=None)
        findings = (result.stdout + result.stderr).splitlines()
        if result.returncode:
            module.fail_json(msg="`ferrule check` did not pass", findings=findings)
        module.exit_json(findings=findings)
    except Failure as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
