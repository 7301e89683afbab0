"""A Harbor task's environment as a group: its Compose file, with the `main` service that Harbor adds for Docker."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

COMPOSE_FILE = "docker-compose.yaml"
VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")


@dataclass(frozen=True)
class Group:
    name: str
    file: Path
    vars: dict[str, str]


def declare(
    task: str,
    folder: Path,
    content_hash: str,
    *,
    image: str | None,
    cpus: float | None,
    memory_mb: int | None,
    variables: Mapping[str, str],
) -> Group:
    """Writes its files into the user's cache. Without an `image`, `main` is built from the folder's Dockerfile."""
    main: dict[str, object] = {"command": ["sh", "-c", "sleep infinity"]}
    main |= {"image": _literal(image)} if image else {"build": "."}
    limits = {"cpus": cpus, "mem_limit": memory_mb and f"{memory_mb}m"}
    own = folder / COMPOSE_FILE
    text = own.read_text(encoding="utf-8-sig") if own.exists() else ""
    services = _with_main(text, main, {key: value for key, value in limits.items() if value})

    # Only what the file asks for reaches the server, since values end up in a snapshot.
    used = {name: variables[name] for name in sorted(set(VARIABLE.findall(text))) if name in variables}
    digest = hashlib.sha256(json.dumps([content_hash, services, used]).encode()).hexdigest()[:16]
    name = f"harbor-{re.sub(r'[^A-Za-z0-9]+', '-', task)[-32:].strip('-')}-{digest}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "aenv/harbor" / name
    cache.mkdir(parents=True, exist_ok=True)
    _write(cache / "services.yaml", services)
    # An include is the one way to say that its paths start in the task's folder.
    include = {"path": "services.yaml", "project_directory": _literal(str(folder.resolve()))}
    _write(cache / "compose.yaml", yaml.safe_dump({"include": [include]}))
    lines = [f'var "v{index}"' for index in range(len(used))]
    lines += [f'group "{name}" compose="compose.yaml" {{']
    lines += [f'    arg "{variable}"="{{{{v{index}}}}}"' for index, variable in enumerate(used)]
    _write(file := cache / f"{name}.aenv.kdl", "\n".join([*lines, "}\n"]))
    return Group(name, file, {f"v{index}": value for index, value in enumerate(used.values())})


def _with_main(text: str, defaults: Mapping[str, object], limits: Mapping[str, object]) -> str:
    """It edits nodes and not values, as PyYAML would read `no` and `22:22` otherwise than Compose does."""
    given = ((yaml.safe_load(text) or {}).get("services") or {}).get("main") or {}
    added = dict(defaults)
    if "image" in given or "build" in given:
        added = {"command": defaults["command"]}
    if "deploy" not in given:
        added |= limits
    root = yaml.compose(text, yaml.SafeLoader) or _node({})
    main = _child(_child(root, "services"), "main")
    main.value += _node({key: value for key, value in added.items() if key not in given}).value
    return str(yaml.serialize(root))


def _child(parent: yaml.Node, key: str) -> yaml.Node:
    """A copy takes its place, so that no alias of it changes."""
    old = next((value for name, value in parent.value if name.value == key), None)
    new = _node({})
    new.value = list(old.value) if isinstance(old, yaml.MappingNode) else []
    parent.value = [pair for pair in parent.value if pair[0].value != key] + [(_node({key: 0}).value[0][0], new)]
    return new


def _node(mapping: Mapping[str, object]) -> yaml.MappingNode:
    node: yaml.MappingNode = yaml.compose(json.dumps(mapping), yaml.SafeLoader)
    node.flow_style = False
    return node


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _write(path: Path, text: str) -> None:
    """Another process may be applying it."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as partial:
        partial.write(text)
    os.replace(partial.name, path)
