"""Every benchmark, in the order of running: neighbours share clusters where they can."""

from collections.abc import Mapping, Sequence

from ..row import Group, Row
from .failover import FAILOVER
from .features import CROSS_CHECK, FEATURES, SHARDING
from .headline import HEADLINE
from .heavy import FULL_STORE, LARGE, SOAK
from .latency import CURVES
from .links import LINKS
from .long_requests import LONG_REQUESTS
from .overload import OVERLOAD
from .upkeep import UPKEEP
from .wide import WIDE

GROUPS: Sequence[Group] = [
    HEADLINE,
    UPKEEP,
    FAILOVER,
    OVERLOAD,
    LONG_REQUESTS,
    WIDE,
    SHARDING,
    FEATURES,
    CURVES,
    CROSS_CHECK,
    LINKS,
    LARGE,
    FULL_STORE,
    SOAK,
]

_ROWS = [row for group in GROUPS for row in group.rows]

SELECTIONS: Mapping[str, Sequence[Row]] = {
    **{row.name: [row] for row in _ROWS},
    **{group.name: group.rows for group in GROUPS},
    "quick": [row for row in _ROWS if row.name in ("put-1", "put-3")],
    "all": [row for group in GROUPS if not group.heavy for row in group.rows],
    "everything": _ROWS,
}
