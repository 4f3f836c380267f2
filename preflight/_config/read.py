"""From a file, or a mapping, and the overrides to an OmegaConf tree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from preflight._config.mistakes import Key, Mistakes
from preflight._errors import ConfigError

MOST_BYTES = 2**20
MOST_DEPTH = 32
_MOST_VALUES = 10_000
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")} | {"!"}


def read_file(path: Path, mistakes: Mistakes) -> DictConfig:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise ConfigError(f"{path}: a config may be 1 MiB at most. Is this the right file?")
    try:
        _refuse_excess(content, mistakes)
        root = yaml.compose(content, yaml.SafeLoader)
        if root is None:
            return OmegaConf.create({})
        if not isinstance(root, yaml.MappingNode):
            mistakes.add((), "a config is a mapping of keys such as dataset, loader and model", 1)
            raise mistakes.error()
        _index_keys(root, (), mistakes, set())
        return OmegaConf.create(yaml.serialize(root, allow_unicode=True))  # type: ignore[return-value]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, (error.context, error.problem))).split(". See ")[0]
        if error.context_mark and mark and error.context_mark.line != mark.line:
            problem += f" (this part starts on line {error.context_mark.line + 1})"
        if "but got '{'" in problem:
            problem += '. Inside {...} or [...], put a reference in quotes: "${name}"'
        if "\N{NO-BREAK SPACE}".encode() in content or b"\n\t" in content:
            problem += ". The file has tabs or no-break spaces, where YAML wants plain spaces."
        # A mark in the serialized text says nothing about the user's lines.
        ours = isinstance(error, yaml.constructor.ConstructorError)
        mistakes.add((), f"bad YAML: {problem}", mark.line + 1 if mark and not ours else None)
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        mistakes.add((), f"not readable as text ({error.reason}). Save the file as UTF-8.", line)
    except (OmegaConfBaseException, ValueError, KeyError) as error:
        note(error, mistakes)
    raise mistakes.error()


def read_mapping(config: Mapping[Any, Any], mistakes: Mistakes) -> DictConfig:
    try:
        return OmegaConf.create(config if isinstance(config, DictConfig) else dict(config))
    except (OmegaConfBaseException, RecursionError) as error:
        note(error, mistakes)
        raise mistakes.error() from None


def apply_overrides(tree: DictConfig, overrides: Sequence[str], mistakes: Mistakes) -> None:
    for override in overrides:
        name, equals, value = override.partition("=")
        key = tuple(name.split("."))
        mistakes.overridden.add(key)
        if not equals or not name or len(key) > MOST_DEPTH:
            mistakes.add(key, "an override is written key.path=value")
            continue
        try:
            _refuse_excess(value.encode(errors="replace"), mistakes)
            tree.merge_with_dotlist([override])
        except (OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError) as error:
            mistakes.add(key, f"cannot be set to {value}: {str(error).splitlines()[0]}")


def note(error: Exception, mistakes: Mistakes, key: Key = ()) -> None:
    """Record an error of OmegaConf's, whose first line says what is wrong."""
    if not key and (full_key := getattr(error, "full_key", None)):
        key = tuple(str(full_key).replace("[", ".").replace("]", "").split("."))
    mistakes.add(key, str(error).partition("\n")[0])


def _refuse_excess(content: bytes, mistakes: Mistakes) -> None:
    """Look at the stream of events first: composing a document recurses as deep as it nests."""
    depth = 0
    for number, event in enumerate(yaml.parse(content, yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        tag = getattr(event, "tag", None)
        if depth > MOST_DEPTH:
            problem = f"nests more than {MOST_DEPTH} levels deep"
        elif number > _MOST_VALUES:
            problem = f"holds more than {_MOST_VALUES:,} keys and values. Keep long lists in a file of their own."
        elif tag and tag not in _PLAIN_TAGS:
            problem = f"YAML tags such as {tag.replace('tag:yaml.org,2002:', '!!')} are not read. Use _target_."
        else:
            continue
        mistakes.add((), problem, event.start_mark.line + 1 if event.start_mark else None)
        raise mistakes.error()


def _index_keys(node: yaml.Node, key: Key, mistakes: Mistakes, seen: set[int]) -> None:
    """Note each key's line. Report and drop repeated keys, so that the other mistakes can still be found."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        for position, item in enumerate(node.value):
            mistakes.lines[(*key, str(position))] = item.start_mark.line + 1
            _index_keys(item, (*key, str(position)), mistakes, seen)
    elif isinstance(node, yaml.MappingNode):
        kept = []
        for name, value in node.value:
            line = name.start_mark.line + 1
            if not isinstance(name, yaml.ScalarNode):
                mistakes.add(key, "a key must be a name", line)
            elif (child := (*key, name.value)) in mistakes.lines:
                mistakes.add(child, f"repeated key; it is first given on line {mistakes.lines[child]}", line)
            else:
                mistakes.lines[child] = line
                kept.append((name, value))
                _index_keys(value, child, mistakes, seen)
        node.value = kept
