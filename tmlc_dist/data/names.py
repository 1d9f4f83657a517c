"""Role patterns for the names of columns, variables and files, and utilities for matching and formatting names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

_SEPARATOR = r"[_. -]?"
LABEL = re.compile(
    rf"((class|true|target){_SEPARATOR})?labels?|(label|class|target){_SEPARATOR}(id|idx|index|name)s?|class(es)?|targets?"
    rf"|gt|gnd|truth|ground{_SEPARATOR}truth"
)
_ENTITY = "sample|patient|subject|participant|case|cell|row|record|item|image"
ID = re.compile(
    r"id|uu?id|mrn|ptid|rid|patno|seqn|u?subjid|samples?|patient|subject|participant|barcode"
    rf"|({_ENTITY}){_SEPARATOR}(ids?|names?|no|number|#|barcode)|(patient|subject|participant){_SEPARATOR}(nr|num)"
)
GROUP = re.compile(
    rf"(patient|subject|donor|participant|individual|speaker)({_SEPARATOR}(id|name|no|nr|num|number|#|barcode|code))?"
    rf"|(case|person|animal|mouse|rat|user|family|writer|subj|pat|pt){_SEPARATOR}(id|no|#|barcode)|mrn|rid|usubjid"
    r"|.+[_. :-](patient|subject|donor)[_. -]?(id|barcode)"
)
# Either a group or an ordinary feature: an `animal` can be M12 or "cat".
POSSIBLE_GROUP = re.compile(
    rf"(person|animal|mouse|rat|user|writer|subj|volunteer|customer|proband)({_SEPARATOR}(name|nr|num|number|code|tag))?|pid"
)
OTHER_ID = re.compile(r".+[_. -]id|.*[a-z]I[Dd]")
TEXT_NAME = re.compile(r"(.*[_. -])?(text|title|body|message|sentence|query|review|abstract|description|summary)")
REMARK = re.compile(r"(remark|comment|note)s?")
MASK = re.compile(r"(.*[_. -])?(masks?|missing|absent|present|observed|folds)([_. -].*)?")
# Row names as pandas and R write them.
INDEX = re.compile(r"|index|level_0|unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1|row\.names")
SPLIT = re.compile(
    rf"(data{_SEPARATOR})?split|train{_SEPARATOR}test({_SEPARATOR}split)?|subset|partition|fold|train|holdout"
    rf"|is{_SEPARATOR}(train(ing)?|test|holdout)"
)
SPLIT_IF_TEXT = re.compile(rf"(data{_SEPARATOR})?set|usage")  # SET is also a gene
PART_ORDER = ("train", "validation", "test")
PART_BY_ALIAS = {
    **dict.fromkeys(("train", "training", "trn", "tr"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "tst", "te", "holdout"), "test"),
}
_PART = re.compile(
    rf"(?:^|[_. -])({'|'.join(PART_BY_ALIAS)})(?=$|[_. -])|(?<=^[xy])(tr|te)$|^(val)(?=idx|ind)"
    # Without a separator: trainIdx, XTest1, testlabel.
    r"|(?:^|(?<=^[xy])|(?-i:(?=T[a-z])))(train|test)(?:ing)?"
    r"(?=$|[\d_. -]|(?-i:[A-Z][a-z])|[xy]\d*$|data|label|set|i[nd])",
    re.IGNORECASE,
)


def normalize_name(name: str) -> str:
    """Strip whitespace from `name` and fold its case."""
    return name.strip().casefold()


def filter_by_role(role: re.Pattern[str], names: Iterable[str]) -> list[str]:
    return [name for name in names if role.fullmatch(normalize_name(name)) or role.fullmatch(name)]


def has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def match_patterns(patterns: Sequence[str], names: Iterable[str]) -> list[str]:
    """Return the `names` that equal a pattern. A pattern with no exact match is applied as a case-insensitive glob."""
    names = list(names) if patterns else []
    exact = set(patterns).intersection(names)
    normalized = {normalize_name(pattern) for pattern in patterns if pattern not in exact}
    globs = list(filter(has_wildcard, normalized))
    return [
        n
        for n in names
        if n in exact or normalize_name(n) in normalized or any(fnmatchcase(normalize_name(n), p) for p in globs)
    ]


def find_name_indices(names: Sequence[str], available: Sequence[str]) -> list[int | None]:
    """Return the index in `available` of each of `names`, or None. An exact match precedes a case-insensitive one."""
    exact = {name: i for i, name in enumerate(available)}
    if None not in (indices := list(map(exact.get, names))):
        return indices
    requested = set(names)
    normalized = {normalize_name(name): i for i, name in enumerate(available) if name not in requested}
    return [exact[name] if name in exact else normalized.get(normalize_name(name)) for name in names]


def deduplicate_names(names: Sequence[str], subject: str, notes: list[str]) -> list[str]:
    """Make `names` unique as pandas does: a second TP53 becomes TP53.1, and an empty name 'Unnamed: 4'."""
    result, used, counts = [], set(names), Counter[str]()
    if len(used) == len(names) and "" not in used:
        return list(names)
    for i, name in enumerate(names):
        unique_name = name or f"Unnamed: {i}"
        while name and counts[name] and unique_name in used:
            unique_name = f"{name}.{counts[name]}"
            counts[name] += unique_name in used
        counts[name] += 1
        used.add(unique_name)
        result.append(unique_name)
    if renamed := [
        unique_name for name, unique_name in zip(names, result, strict=True) if name and unique_name != name
    ]:
        notes.append(f"{subject} repeats names. The duplicates are renamed to {format_list(renamed, 3)}, in order.")
    return result


def split_part_name(name: str) -> tuple[str, str | None]:
    """Split the train, validation or test marker from `name`: 'x1_train' gives ('x1', 'train'), 'x1' ('x1', None)."""
    match = _PART.search(name)
    if match is None:
        return name, None
    return (name[: match.start()] + name[match.end() :]).strip("_. -"), PART_BY_ALIAS[
        match[match.lastindex or 0].lower()
    ]


def get_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key under which part-2 precedes part-10."""
    return [int(token) if i % 2 else token for i, token in enumerate(re.split(r"([0-9]+)", name))]


def generate_view_names(count: int) -> list[str]:
    return [f"view{i}" for i in range(count)]


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Format `items` for a message: quoted, and truncated after `max_items`."""
    items = list(items)
    text = ", ".join(repr(str(item)[:60]) for item in items[:max_items])
    return f"{text} and {len(items) - max_items:,} more" if len(items) > max_items else text or "none"
