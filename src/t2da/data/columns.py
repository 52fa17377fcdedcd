"""Assignment of a table's columns to roles, and the names of its features."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from t2da.data.diagnostics import Diagnostics, NotALogError
from t2da.data.options import ReadOptions
from t2da.data.strings import format_names
from t2da.data.table import Columns, Features, Table
from t2da.errors import UserError, make_unknown_name_error
from t2da.feature_names import normalize_name

FEATURE_ROLES = ("observations", "actions")
LABEL_ROLES = ("environment", "episode", "task", "task_id", "instruction", "split")
FLAG_ROLES = ("terminated", "truncated", "done", "first")
SCALAR_ROLES = ("reward", *FLAG_ROLES, "time", "step")
DEFAULT_OPTIONS = ReadOptions()
# The patterns that replace a default option. Stored runs record the defaults, which therefore stay fixed.
DEFAULT_PATTERNS = {
    "terminated": (*DEFAULT_OPTIONS.terminated, "termination", "is_terminal"),
    "truncated": ("truncated", "timeout", "timeouts", "truncations", "truncation", "episode_terminals"),
    "done": ("done", "dones", "is_last"),  # terminated or truncated
    "first": ("episode_start", "episode_starts", "is_first"),
    "environment": (
        *DEFAULT_OPTIONS.environment,
        "env_idx",
        "env_num",
        "environment",
        "environment_id",
        "worker_id",
    ),
    "time": tuple(
        f"{name}{unit}"
        for unit in ("", "_s", "_(s)", "_ms", "_(ms)", "_us", "_ns")
        for name in ("time", "timestamp")
    ),
}
STEMS = {"observations": "obs", "observation": "obs", "observation.state": "obs", "obs": "obs"}
STEMS |= {"actions": "action", "action": "action"}
INSTRUCTION_ENTRIES = ("instruction", "mission", "language_instruction", "prompt")
MIN_IMAGE_SIDE = 16  # a matrix with shorter sides is a state
MIN_RGB_SIDE = 8  # the same for uint8 (H, W, 3). BabyAI's grid of codes is (7, 7, 3).
# By default, these names decide whether an image outside the observations is a camera.
CAMERA_NAME = re.compile(r"image|img|pixel|rgb|cam|frame|video")
NOT_CAMERA_NAME = re.compile(r"^(infos?|metadata)/|goal|target|action")

# The default patterns `obs*` and `action*` select whole words, and exclude metadata about the features.
WHOLE_WORD = re.compile(r"(obs|observations?|observed|actions?)(?![a-z])")
OTHER_WORD = re.compile(r"obs(tac|tru|ol|cur|erver|ervator|ervation_?(space|count))|action(able|ed|er)")
METADATA = re.compile(
    r"(.*[_.](timestamp|ts|datetime|date|uuid|is_pad)|[a-z]+[_.](id|idx|index|seq|source|name|space|valid))"
    r"(_[mun]?s)?|actions?[_.](.*_(at|by|id|ok|time_[mun]?s)|log_?p(robs?)?|probs?|logits|mask|mean|(log_)?std"
    r"|time(_[mun]?s)?|latency(_[mun]?s)?|count|number|no|label|status|reason|result|cost|owner|note|comment"
    r"|required|needed|ok|success|failed|taken|accepted|ack|acknowledged|pending|allowed|clipped|done)"
)
NEXT_MARKER = re.compile(r"^next[_.]?|[_.]next(?=$|[_./\d])")  # next_obs_0, obs_next_0 or obs_0_next


@cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    # Not fnmatch: brackets are common in headers, as in `speed[0]`.
    return re.compile(".*".join(map(re.escape, normalize_name(pattern).split("*"))) + "(/.*)?")


def match_names(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that match `pattern`. The name of a Dict matches its entries."""
    regex = _compile_pattern(pattern)
    return [name for name in names if regex.fullmatch(normalize_name(name))]


def is_default(role: str, options: ReadOptions) -> bool:
    """Whether no option overrides the role's patterns. `truncated` also controls `done` and `first`."""
    option = "truncated" if role in ("done", "first") else role
    return getattr(options, option, ()) == getattr(DEFAULT_OPTIONS, option, ())


def get_patterns(role: str, options: ReadOptions, table: Table | None = None) -> tuple[str, ...]:
    if table and role in table.fixed_patterns:
        return table.fixed_patterns[role]
    defaults = DEFAULT_PATTERNS | (table.default_patterns if table else {})
    return defaults[role] if role in defaults and is_default(role, options) else getattr(options, role, ())


def find_column(
    role: str, names: Iterable[str], options: ReadOptions, table: Table | None = None
) -> str | None:
    patterns = get_patterns(role, options, table)
    return next((name for pattern in patterns for name in _match_role(role, pattern, names)), None)


def is_known_column(name: str, options: ReadOptions) -> bool:
    """Whether `name` matches the pattern of a role, by default or by `options`."""
    return bool(_compile_known_names(options).fullmatch(normalize_name(name)))


@cache
def _compile_known_names(options: ReadOptions) -> re.Pattern[str]:
    roles = (*FEATURE_ROLES, *LABEL_ROLES, *SCALAR_ROLES)
    patterns = {
        p for role in roles for source in (options, DEFAULT_OPTIONS) for p in get_patterns(role, source)
    }
    return re.compile("|".join(_compile_pattern(pattern).pattern for pattern in patterns))


def select_columns(table: Table, options: ReadOptions, diagnostics: Diagnostics) -> Columns:
    shapes = table.shapes
    single = _select_single_columns(table, options)
    next_columns = {
        NEXT_MARKER.sub("", normalize_name(name)): name
        for name in shapes
        if NEXT_MARKER.search(normalize_name(name))
    }
    normalized = set(map(normalize_name, shapes))
    taken = {*single.values(), *(name for key, name in next_columns.items() if key in normalized)}
    actions, _ = _select_features("actions", table, options, taken)
    observations, images = _select_features("observations", table, options, taken | set(actions.columns))
    keys = [_get_key(column).replace("/", "_") for column in images]
    check_distinct(map(normalize_name, keys), "camera")
    cameras = dict(zip(keys, images, strict=True)) if options.image_size else {}
    if not (cameras or observations.names):
        cause = f"are images ({', '.join(images)}), and data.image_size is 0" if images else "are empty"
        raise UserError(f"The only observations {cause}.")
    for pattern in options.categorical:
        if not any(match_features([pattern], features) for features in (observations, actions)):
            raise make_unknown_name_error(
                "data.categorical name", pattern, observations.names + actions.names
            )

    pairs = {name: next_columns.get(normalize_name(name)) for name in observations.columns}
    next_observations = [name for name in pairs.values() if name]
    for name, next_name in pairs.items() if next_observations else ():
        if not next_name or shapes[next_name] != shapes[name]:
            raise UserError(
                f"There is {next_observations[0]!r}, but no next value with the shape of {name!r}."
            )
    next_images = {
        name: next_columns[key] for name in images if (key := normalize_name(name)) in next_columns
    }
    next_cameras = {
        key: next_images[name]
        for key, name in cameras.items()
        if name in next_images and shapes[next_images[name]] == shapes[name]
    }
    scalars = {role: single[role] for role in SCALAR_ROLES if role in single}
    labels = {role: single[role] for role in LABEL_ROLES if role in single}
    columns = Columns(observations, actions, next_observations, scalars, labels, cameras, next_cameras)
    used = {*columns.numeric, *labels.values(), *images, *next_images.values()}
    if unused := [
        name
        for name in shapes
        if name not in used and shapes[name] != (0,) and not name.startswith(("infos/", "metadata/"))
    ]:
        diagnostics.add_warning(f"Columns left out: {format_names(unused, 20)}.")
    return columns


def match_features(patterns: Sequence[str], features: Features) -> list[str]:
    """The features that a pattern matches by name, by column or by Dict key."""
    return [
        name
        for name, (column, _) in zip(features.names, features.sources, strict=True)
        if _matches_any(patterns, [name, _strip_index(name), *_get_aliases(column)])
    ]


def is_image(shape: tuple[int, ...] | None, is_uint8: bool = False) -> bool:
    if shape is None or (is_uint8 and shape[2:] == (3,) and min(shape[:2]) >= MIN_RGB_SIDE):
        return True
    return sum(side >= MIN_IMAGE_SIDE for side in shape) >= 2


def is_image_column(column: str, shape: tuple[int, ...] | None, is_uint8: bool, options: ReadOptions) -> bool:
    """Whether a column has an image's shape, and is not named categorical."""
    if not is_image(shape, is_uint8):
        return False
    column = NEXT_MARKER.sub("", column)
    return not (shape and _matches_any(options.categorical, [*_get_aliases(column), f"{_get_key(column)}_0"]))


def has_camera_name(column: str) -> bool:
    name = normalize_name(column)
    return bool(CAMERA_NAME.search(name)) and not (NOT_CAMERA_NAME.search(name) or NEXT_MARKER.search(name))


def check_distinct(names: Iterable[str], noun: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise UserError(f"More than one {noun} is named {repeated[0]!r}, ignoring case and spaces.")


def _select_single_columns(table: Table, options: ReadOptions) -> dict[str, str]:
    """The label and scalar columns, by role."""
    selected: dict[str, str] = {}
    for role in (*LABEL_ROLES, *SCALAR_ROLES):
        if name := find_column(role, table.shapes, options, table):
            if (shape := table.shapes[name]) is None or math.prod(shape) != 1:
                raise UserError(f"Column {name!r} must hold one value per step, not the shape {shape}.")
            selected[role] = name
        elif (
            role not in table.fixed_patterns and not is_default(role, options) and get_patterns(role, options)
        ):
            raise make_unknown_name_error(f"{role} column", get_patterns(role, options)[0], table.shapes)
    if "instruction" not in selected and options.instruction:  # such as BabyAI's observation `mission`
        entries = [name for name in table.text_columns if _is_entry(name)]
        if named := [name for name in entries if _get_key(name) in INSTRUCTION_ENTRIES]:
            entries = named[:1]
        if len(entries) == 1:
            selected["instruction"] = entries[0]
    for role in ("environment", "done"):  # an option may have given the column another role
        if is_default(role, options) and list(selected.values()).count(selected.get(role, "")) > 1:
            del selected[role]
    return selected


def _match_role(role: str, pattern: str, names: Iterable[str], keep: Sequence[str] = ()) -> list[str]:
    """`match_names`, restricted for `obs*` and `action*`. Names that match `keep` are never metadata."""
    matches = match_names(pattern, names)
    if role not in FEATURE_ROLES or pattern not in ("obs*", "action*", "action.*", "observation.*"):
        return matches
    matches = [name for name in matches if not OTHER_WORD.match(normalize_name(name))]
    matches = [name for name in matches if WHOLE_WORD.match(normalize_name(name))] or matches
    return [
        name
        for name in matches
        if _is_entry(name) or not METADATA.fullmatch(normalize_name(name)) or _matches_any(keep, [name])
    ] or matches


def _select_features(
    role: str, table: Table, options: ReadOptions, taken: set[str]
) -> tuple[Features, list[str]]:
    """The features of `role`, and its image columns."""
    shapes = table.shapes
    available = [n for n in shapes if n not in taken and not (_is_entry(n) and n in table.text_columns)]

    available_set = set(available)

    def holds_images(column: str) -> bool:
        is_uint8 = column in table.uint8_columns and column not in table.categories
        return is_image_column(column, shapes[column], is_uint8, options)

    def list_sources(columns: list[str]) -> list[tuple[str, int]]:
        columns = [column for column in columns if not holds_images(column)]
        return [(column, index) for column in columns for index in range(math.prod(shapes[column] or ()))]

    default_columns = [
        name
        for pattern in get_patterns(role, DEFAULT_OPTIONS, table)
        for name in _match_role(role, pattern, available)
    ]
    sources: list[tuple[str, int]] = []
    images: list[str] = []
    if role == "observations" and is_default(role, options):
        images = [name for name in available if holds_images(name) and has_camera_name(name)]
    for pattern in get_patterns(role, options, table) or ("",):
        explicit = [n for n in shapes if not _is_entry(n) or n == pattern or n in available_set]
        candidates = available if "*" in pattern else explicit
        columns = _match_role(role, pattern, candidates, options.categorical)
        columns = columns or [name for name in default_columns if _matches_any([pattern], [_get_key(name)])]
        images += filter(holds_images, columns)
        found = list_sources(_sort_by_suffix(columns))
        if not columns:  # single values of a vector, by name
            all_sources = list_sources(default_columns)
            by_name = dict(zip(_build_names(all_sources, table), all_sources, strict=True))
            found = [by_name[n] for n in by_name if _matches_any([pattern], [n, _strip_index(n)])]
            if not found and not (images and is_default(role, options)):
                raise NotALogError(
                    f"No column matches {pattern!r}. Name the {role} with --set data.{role}=NAME,NAME. "
                    f"The columns are: {format_names(list(shapes), 40)}."
                )
        sources += found
    if images and role == "actions":
        raise UserError(f"The actions ({', '.join(images)}) must be one vector per step.")
    if not sources and role == "actions":
        raise UserError("The only actions are empty.")
    return _describe_features(list(dict.fromkeys(sources)), table, options), list(dict.fromkeys(images))


def _describe_features(sources: list[tuple[str, int]], table: Table, options: ReadOptions) -> Features:
    names, counts = _build_names(sources, table), Counter(column for column, _ in sources)
    check_distinct(map(normalize_name, names), "feature")
    features = Features(list(counts), names, sources, {}, {})
    named = set(match_features(options.categorical, features))
    for name, (column, index) in zip(names, sources, strict=True):
        declared = table.categories[column][index] if column in table.categories else ()
        if declared or name in named:
            features.categorical[name] = declared
        shape = table.shapes[column] or ()
        is_whole = len(shape) > 1 and counts[column] == math.prod(shape)
        if is_whole and (_is_entry(column) or name in features.categorical):
            features.shapes[_get_key(column)] = shape
    return features


def _build_names(sources: list[tuple[str, int]], table: Table) -> tuple[str, ...]:
    """The declared names, or else `key` for a single value and `key_0`, `key_1`, ... for a vector."""
    names: dict[str, Sequence[str]] = {}
    used: set[str] = set()
    for column in dict.fromkeys(column for column, _ in sources):
        key, size = _get_key(column), math.prod(table.shapes[column] or ())
        # Positions, velocities and efforts may all be declared with the same motor names.
        if len(declared := table.names.get(column, ())) == size == len(set(declared) - used):
            names[column] = declared
        elif size != 1 or normalize_name(column) in STEMS:
            names[column] = [f"{key}_{index}" for index in range(size)]
        else:
            names[column] = [key]
        used.update(names[column])
    return tuple(names[column][index] for column, index in sources)


def _is_entry(column: str) -> bool:
    """Whether `column` is a Dict entry, and not a header such as `speed (m/s)`."""
    return "/" in column and normalize_name(column.partition("/")[0]) in STEMS


def _get_key(column: str) -> str:
    """The common prefix of a column's feature names."""
    name = normalize_name(column)
    return column.partition("/")[2].replace("/", "_") if _is_entry(column) else STEMS.get(name, name)


def _get_aliases(column: str) -> list[str]:
    """The names by which an option selects all values of a column: `obs_color` is also `color`."""
    name = normalize_name(column)
    stem = WHOLE_WORD.match(name)
    role = (
        ["actions" if name.startswith("action") else "observations", name[stem.end() + 1 :]] if stem else []
    )
    return [name, _get_key(column), *role]


def _strip_index(name: str) -> str:
    return re.sub(r"_[0-9]+$", "", name)


def _matches_any(patterns: Sequence[str], names: list[str]) -> bool:
    return any(match_names(pattern, names) for pattern in patterns)


def _sort_by_suffix(names: list[str]) -> list[str]:
    """The source's order, except that columns which differ only in a numeric suffix are sorted by it."""
    groups = defaultdict(list)
    for index, name in enumerate(names):
        if not _is_entry(name) and (match := re.fullmatch(r"(.*?)([0-9]+)\]?", normalize_name(name))):
            groups[match[1]].append((int(match[2]), index))
    ordered = list(names)
    for group in groups.values():
        for (_, target), (_, source) in zip(group, sorted(group), strict=True):
            ordered[target] = names[source]
    return ordered
