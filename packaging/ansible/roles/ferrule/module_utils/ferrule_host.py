"""The site's unit, and running a release's commands as that unit would."""

from __future__ import annotations

import json
import os
import pwd
import shlex
import subprocess
from pathlib import Path
from typing import Any

from ansible.module_utils.ferrule_wait import Failure, NotYet

UNIT = "neutron-openvswitch-agent.service"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CAPABILITIES = "-all,+net_admin,+net_raw"
QUESTION_SECONDS = 90


def run(
    words: list[str],
    environment: dict[str, str] | None = None,
    seconds: int | None = QUESTION_SECONDS,
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            words,
            env={"PATH": PATH, **(environment or {})},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=seconds,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(str(error)) from None


def output(words: list[str]) -> str:
    result = run(words)
    if result.returncode:
        raise Failure(result.stderr.strip() or f"{words[0]} failed")
    return result.stdout.strip()


def unit_has(name: str, unit: str = UNIT) -> str:
    return output(["systemctl", "show", "--value", "--property", name, unit])


def running_program() -> str | None:
    try:
        return os.readlink(f"/proc/{unit_has('MainPID')}/exe")
    except OSError:
        return None


def unit_environment() -> dict[str, str]:
    """Of the unit's variables, those that configure the agent."""
    settings = shlex.split(unit_has("Environment"))
    for entry in unit_has("EnvironmentFiles").splitlines():
        file = Path(entry.rpartition(" (")[0])
        if file.is_file():
            settings += file.read_text(errors="replace").splitlines()
    environment = {}
    for setting in settings:
        name, _, value = (part.strip() for part in setting.partition("="))
        if name.startswith(("OS_", "SSL_CERT_")):
            is_quoted = value[:1] in ("'", '"') and value[-1] == value[0]
            environment[name] = value[1:-1] if is_quoted else value
    return environment


def as_the_units_user() -> list[str]:
    name = unit_has("User") or "root"
    user = pwd.getpwuid(int(name)) if name.isdigit() else pwd.getpwnam(name)
    groups = [str(group) for group in os.getgrouplist(user.pw_name, user.pw_gid)]
    groups += unit_has("SupplementaryGroups").split()
    return [
        "setpriv",
        f"--reuid={user.pw_uid}",
        f"--regid={unit_has('Group') or user.pw_gid}",
        f"--groups={','.join(groups)}",
        f"--inh-caps={CAPABILITIES}",
        f"--ambient-caps={CAPABILITIES}",
    ]


class Ferrule:
    """A release's binary, with the unit's user, rights, variables and flags."""

    def __init__(self, release: str) -> None:
        self.program = f"{release}/bin/ferrule"
        self.flags = output([f"{release}/stock-command"]).split()[1:]
        self.environment = unit_environment()
        self.prefix = as_the_units_user()

    def run(
        self, *words: str, seconds: int | None = QUESTION_SECONDS
    ) -> subprocess.CompletedProcess[str]:
        command = [*self.prefix, self.program, *words, *self.flags]
        return run(command, self.environment, seconds)

    def ask(self, command: str) -> Any:
        """The answer counts whatever the exit status, which is 3 for a no."""
        result = self.run(command, "--json")
        try:
            answer = json.loads(result.stdout)
        except ValueError:
            answer = {"error": result.stderr.strip()}
        if isinstance(answer, dict) and "error" in answer:
            raise NotYet(f"`ferrule {command}` fails: {answer['error']}")
        return answer

    def host(self) -> str:
        """This host's name in Neutron."""
        return str(self.ask("config")["DEFAULT.host"])
