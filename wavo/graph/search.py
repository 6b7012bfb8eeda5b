"""Beam search and its stop rules, as the records that kernels read and write.

A search's cache slots are those of its prompt, which its beams share, and then `max_tokens` for each beam. In step t,
beam b stores its keys and values in its own slot t, and they never move. When beams are reordered, only their lineage
is rewritten: a table that says, for each beam and earlier step, which slot holds that step's keys and values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_CANDIDATES = 16  # for each beam
MAX_BEAMS = MAX_CANDIDATES - 1  # a beam needs one more candidate than there are beams, in case of an end token
MAX_BONUS_TOKENS = 4  # the length of `bonus_tokens` in SEARCH
DEAD = -1e30  # the score of a beam with no hypothesis
FORBIDDEN = -1e20  # stands in for a bias of minus infinity, since fast-math compilers assume finite numbers

NOT_RUN, GROWING, OVER, FAULTY = range(4)  # a search's status after a step; FAULTY if a logit was not finite
NO_ENDING, END_TOKEN, LOOP, MAX_TOKENS = range(4)  # why a hypothesis ended


class LoopRule(NamedTuple):
    """Says when a repeated block of tokens means that the decoder is stuck."""

    longest_block: int = 0  # in tokens; 0 turns the rule off
    least_copies: int = 0  # a loop has at least this many copies of its block
    usual_copies: int = 0  # a loop is also at least as long as this many copies
    least_tokens: int = 0  # a floor for that length, in tokens
    most_tokens: int = 0  # a ceiling for that length

    def kept(self, tokens: Sequence[int]) -> int | None:
        """Returns the tokens' length with one copy of the block kept, if they end in a loop; else None."""
        count = len(tokens)
        if not tokens or tokens[-1] not in tokens[-1 - self.longest_block : -1]:  # the usual case, quick to test
            return None
        for size in range(1, min(self.longest_block, count // 2) + 1):
            repeated = 0  # how many of the last tokens equal the token `size` before them
            while repeated + size < count and tokens[-1 - repeated] == tokens[-1 - repeated - size]:
                repeated += 1
            copies = 1 + repeated // size
            enough = min(max(self.usual_copies * size, self.least_tokens), self.most_tokens)
            if copies >= self.least_copies and copies * size >= enough:
                return count - (copies - 1) * size
        return None


class StopRules(NamedTuple):
    each_token: LoopRule = LoopRule()  # applied after every token
    # Applied too at `max_tokens`. It may take fewer copies for a loop, since that answer has failed anyway.
    last_token: LoopRule = LoopRule()

    def ending(self, tokens: Sequence[int], max_tokens: int) -> tuple[int, int]:
        """Returns why these tokens end a hypothesis (or NO_ENDING), and how many of them to keep."""
        is_last = len(tokens) == max_tokens
        rules = (self.each_token, self.last_token) if is_last else (self.each_token,)
        for rule in rules:
            if (kept := rule.kept(tokens)) is not None:
                return LOOP, kept
        return MAX_TOKENS if is_last else NO_ENDING, len(tokens)


CANDIDATE = np.dtype([("token", np.int32), ("logprob", np.float32)])
# A search's settings, in the row of its first beam. The rows of its other beams follow, and have zeros here.
SEARCH = np.dtype(
    [
        ("beams", np.int32),
        ("candidates", np.int32),  # the number considered for each beam
        ("min_tokens", np.int32),  # an end token is forbidden until a beam has this many
        ("max_tokens", np.int32),
        ("bonus", np.float32),  # added to a beam's score, once, when it first takes one of `bonus_tokens`
        ("bonus_tokens", np.int32, MAX_BONUS_TOKENS),
        *((field, np.int32, len(StopRules._fields)) for field in LoopRule._fields),  # one for each of StopRules' rules
    ]
)
# A slot of the lineage: one step of one beam's past.
NODE = np.dtype(
    [
        ("slot", np.int32),  # the slot that holds that step's keys and values
        ("token", np.int32),  # chosen in that step
        # These three hold only for the beam's latest step.
        ("score", np.float32),  # the sum of its log-probabilities and biases
        ("bonus", np.float32),  # the search's bonus, or 0 once the beam has earned it
        ("best_mean", np.float32),  # the mean score per token of the search's best finished hypothesis
    ]
)
# What became of a beam in one step.
BEAM = np.dtype(
    [
        ("status", np.int32),  # its search's status: GROWING, OVER, etc.
        ("parent", np.int32),  # the beam that it continues
        ("token", np.int32),
        ("logprob", np.float32),
        ("state", np.int32),  # the state of its logit bias
        # The rest are set in the first beam's row, if the best finished hypothesis so far ended in this step.
        ("ending", np.int32),  # why it ended: END_TOKEN, LOOP or MAX_TOKENS
        ("final_parent", np.int32),  # the beam that it continued, with `final_token`
        ("final_token", np.int32),
        ("final_logprob", np.float32),
        ("kept", np.int32),  # the number of its tokens to keep
    ]
)
