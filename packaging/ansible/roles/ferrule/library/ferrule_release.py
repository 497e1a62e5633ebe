"""Makes a release's folder from the archive, if that has the right checksum, and the role's files."""

from __future__ import annotations

import hashlib
import os
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

from ansible.module_utils.basic import AnsibleModule
from ansible.module_utils.ferrule_host import output
from ansible.module_utils.ferrule_wait import Failure


def binary_in(archive: Path, sha256: str) -> bytes:
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if found != sha256.lower():
        raise Failure(f"the archive's checksum is {found}, and should be {sha256}")
    with tarfile.open(archive) as tar:
        for member in tar:
            if PurePosixPath(member.name).parts[1:] == ("bin", "ferrule"):
                content = tar.extractfile(member)
                if content:
                    return content.read()
    raise Failure("the archive has no bin/ferrule")


def write(path: Path, content: bytes, mode: int) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    path.chmod(mode)


def install(release: Path, binary: bytes, files: dict[str, str]) -> None:
    """The folder appears whole or not at all."""
    os.umask(0o022)
    release.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=release.parent))
    try:
        (draft / "bin").mkdir()
        write(draft / "bin/ferrule", binary, 0o755)
        for name, text in files.items():
            mode = 0o755 if text.startswith("#!") else 0o644
            write(draft / name, text.encode(), mode)
        draft.chmod(0o755)
        draft.rename(release)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def main() -> None:
    module = AnsibleModule(
        {
            "archive": {"type": "path", "required": True},
            "sha256": {"type": "str", "required": True},
            "files": {"type": "dict", "required": True},
            "dest": {"type": "path", "required": True},
        }
    )
    params = module.params
    release = Path(params["dest"])
    is_new = not release.exists()
    try:
        if is_new:
            binary = binary_in(Path(params["archive"]), params["sha256"])
            install(release, binary, params["files"])
        version = output([f"{release}/bin/ferrule", "--version"]).split()[1]
        module.exit_json(changed=is_new, version=version)
    except (Failure, OSError, tarfile.TarError) as failure:
        module.fail_json(msg=str(failure))


if __name__ == "__main__":
    main()
