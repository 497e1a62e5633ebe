"""What the Networking API says of a host, through the `openstack` client."""

from __future__ import annotations

import json
import subprocess
from typing import Any

from ansible.module_utils.ferrule_wait import Failure, NotYet

CLIENT_SECONDS = 120


class Server:
    def __init__(self, client: list[str], host: str) -> None:
        self.client = client
        self.host = host

    def ask(self, *words: str) -> Any:
        command = [*self.client, *words, "--format=json"]
        shown = f"`openstack {' '.join(words)}`"
        try:
            result = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                timeout=CLIENT_SECONDS,
                check=False,
            )
        except OSError as error:
            raise Failure(f"{error}: set ferrule_openstack") from None
        except subprocess.TimeoutExpired:
            raise NotYet(f"{shown} does not answer") from None
        if result.returncode:
            raise NotYet(f"{shown} fails: {result.stderr.strip()}")
        return json.loads(result.stdout)

    def agent_id(self) -> str:
        filters = ["--agent-type=open-vswitch", f"--host={self.host}"]
        agents = self.ask("network", "agent", "list", *filters)
        if len(agents) != 1:
            count = len(agents)
            raise Failure(f"the server has {count} Open vSwitch agents on {self.host}")
        return str(agents[0]["ID"])

    def agent(self, agent_id: str) -> dict[str, Any]:
        """Its `version` is Ferrule's, and empty for the stock agent."""
        record = self.ask("network", "agent", "show", agent_id)
        reported = record["configuration"]
        is_ferrule = reported.get("implementation") == "ferrule"
        return {
            "alive": record["alive"] is True,
            "started_at": record["started_at"],
            "version": reported["implementation_version"] if is_ferrule else "",
        }

    def port_statuses(self) -> dict[str, str]:
        ports = self.ask("port", "list", f"--host={self.host}")
        return {port["ID"]: port["Status"] for port in ports}
