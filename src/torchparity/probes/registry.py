"""The table of probes, in the order in which they run."""

import pkgutil

from torchparity.common.axes import SEARCH_LEVELS
from torchparity.probes.base import Probe, Reach
from torchparity.probes.profile import Profile

PROBES = {
    "given": "given:Given",
    "derived": "values.derived:Derived",
    "later calls": "later_calls:LaterCalls",
    "first sizes": "sizes:FirstSizes",
    "mixed rows": "mixed_rows:MixedRows",
    "data": "real_data:RealData",
    "declared sizes": "sizes:DeclaredSizes",
    "Python numbers": "values.edges:PythonNumbers",
    "other sizes": "other_sizes:OtherSizes",
    "two calls": "later_calls:TwoCalls",
    "losses": "losses:Losses",
    "many calls": "later_calls:ManyCalls",
    "edge values": "values.edges:EdgeValues",
    "decisions": "decisions:Decisions",
    "the range of exp": "values.exp_range:ExpRange",
    "integer ranges": "values.integers:IntegerRanges",
    "sizes": "sizes:Sizes",
    "extreme values": "values.extreme:ExtremeValues",
    "huge integers": "values.integers:HugeIntegers",
    "layouts": "layouts:Layouts",  # Last, since a compiler may answer later calls with the graph for other strides.
}


def probes_for(profile: Profile, reach: Reach, level: str = "") -> list[Probe]:
    highest = SEARCH_LEVELS.index(level or profile.loaded.search)
    kinds = (pkgutil.resolve_name(f"torchparity.probes.{home}") for home in PROBES.values())
    return [kind(profile, reach) for kind in kinds if SEARCH_LEVELS.index(kind.level) <= highest]
