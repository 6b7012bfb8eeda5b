"""The records of `graph/search.py`, as kernels see them."""

from wavo.backends.native.kernels.parts.records import Records
from wavo.graph.search import BEAM, CANDIDATE, NODE, SEARCH


class CandidateList(Records):
    layout = CANDIDATE


class Searches(Records):
    layout = SEARCH


class Lineage(Records):
    layout = NODE


class Beams(Records):
    layout = BEAM
