"""YAML parsing with limits on nesting depth and alias expansion."""

from typing import Any

import yaml

MAX_DEPTH = 32
MAX_EXPANSION_RATIO = 100  # size with aliases expanded, divided by the document's length


def load_yaml(content: bytes | str, loader: Any = yaml.SafeLoader) -> Any:
    """Parse one document. Raises `yaml.YAMLError` for all invalid input."""
    _check_limits(content)
    try:
        return yaml.load(content, loader)
    except (ValueError, KeyError, AttributeError) as error:  # from a scalar constructor, as for the date 2024-13-45
        raise yaml.YAMLError(f"it has an invalid value ({error}). Put the value in quotes if it is text.") from error


def _check_limits(content: bytes | str) -> None:
    """Measure the expanded document on the event stream, which PyYAML produces without recursion."""
    size = 0
    stack: list[tuple[str | None, int]] = []  # anchor and starting size of each open collection
    max_depths = [0]  # greatest depth reached in the document and in each open collection
    anchors: dict[str | None, tuple[int, int]] = {}  # expanded size and height of each complete node
    for event in yaml.parse(content, yaml.BaseLoader):
        line = f"line {event.start_mark.line + 1}"  # type: ignore[union-attr]
        match event:
            case yaml.CollectionStartEvent():
                stack.append((event.anchor, size))
                max_depths.append(len(stack))
                size += 1
            case yaml.CollectionEndEvent():
                (anchor, start_size), depth = stack.pop(), max_depths.pop()
                anchors[anchor] = size - start_size, depth - len(stack)
                max_depths[-1] = max(max_depths[-1], depth)
            case yaml.ScalarEvent():
                anchors[event.anchor] = len(event.value) + 1, 0
                size += len(event.value) + 1
            case yaml.AliasEvent():
                if event.anchor not in anchors:
                    raise yaml.YAMLError(f"{line} has the undefined or recursive alias *{event.anchor}. Remove it.")
                alias_size, height = anchors[event.anchor]
                size += alias_size
                max_depths[-1] = max(max_depths[-1], len(stack) + height)
        if max_depths[-1] > MAX_DEPTH:
            raise yaml.YAMLError(f"{line} is nested more than {MAX_DEPTH} levels deep. Check brackets and indentation.")
        if size > MAX_EXPANSION_RATIO * len(content):
            raise yaml.YAMLError(
                f"the aliases up to {line} expand it to over {MAX_EXPANSION_RATIO} times its size. Use fewer aliases."
            )
