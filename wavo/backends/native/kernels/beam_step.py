"""One step of one beam search, done by the task of its first row. `graph/search.py` describes the records."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from wavo.backends.native.kernels.parts.logits import is_among
from wavo.backends.native.kernels.parts.records import Beams, CandidateList, Edges, Lineage, Records, Searches, Table
from wavo.backends.native.language.control import Kernel, Task, loop, repeat_while, when
from wavo.backends.native.language.values import Index, Value, Variable, constant, maximum, minimum, select
from wavo.backends.native.targets import Target
from wavo.graph import search
from wavo.graph.ops import MAX_STEPS, NOT_FINITE, NOT_SAMPLED
from wavo.graph.search import DEAD


class _Extensions(Records):
    """Scratch, with a record for each extension: a live beam followed by one of its candidate tokens."""

    # A refund is the logit bias that a beam gives back if it abandons a key term partway.
    layout = np.dtype(
        [
            *((field, np.float32) for field in ("score", "after_refund", "logprob", "bonus")),
            *((field, np.int32) for field in ("parent", "token", "state", "is_taken")),
            # Unrelated arrays that share the records: two rankings, then each beam's next extension and earlier node.
            *((field, np.int32) for field in ("by_score", "by_after_refund", "growing", "past_slot", "past_token")),
        ]
    )


@dataclass(frozen=True)
class BeamStep(Kernel):
    candidates: int  # tokens that `source` lists for each beam
    end_tokens: tuple[int, ...]
    is_biased: bool  # whether there is a logit bias, which `edges` holds

    def scratch_bytes(self, target: Target) -> int:
        return search.MAX_BEAMS * self.candidates * _Extensions.layout.itemsize

    def write(
        self,
        task: Task,
        table: Table,
        source: CandidateList,
        searches: Searches,  # a search's settings are in its first row; its other rows have zeros
        edges: Edges,
        lineage: Lineage,
        out: Beams,  # what became of each beam in each step of the run
    ) -> Value:
        first = task.number
        status = Variable(search.NOT_RUN)
        with when(searches.get(first, "beams") > 0):
            beams = _Search(self, first, table, searches, lineage, out, task.scratch.view(_Extensions))
            with when(table.get(first, "token") >= 0):  # the token is negative once the search is over
                status.set(beams.grow(source, edges if self.is_biased else None))
            for beam in beams.each_beam():
                beams.report(beam, "status", status)
            with when(status.equals(search.GROWING)):
                beams.advance()
            with when(status.differs(search.GROWING)):
                beams.skip_step()
        return status > search.GROWING  # OVER or FAULTY, either of which ends the run


class _Search:
    """Writes the code of one search's step. The search's beams are consecutive rows, from `first` on."""

    def __init__(
        self,
        kernel: BeamStep,
        first: Value,
        table: Table,
        searches: Searches,
        lineage: Lineage,
        out: Beams,
        extensions: _Extensions,
    ) -> None:
        self._kernel = kernel
        self._first = first
        self._table = table
        self._searches = searches
        self._lineage = lineage
        self._out = out
        self._extensions = extensions
        self._fork = table.get(first, "fork")  # the first slot after the prompt
        self._step = table.get(first, "end") - 1 - self._fork  # counted from the start of the search
        self._run_step = table.get(first, "step")  # counted from the start of this run
        self._best_mean = Variable(DEAD)  # the mean score of the best finished hypothesis
        self._grown = Variable(0)  # the number of extensions chosen to continue

    def each_beam(self) -> Iterator[Value]:
        return loop(0, self._setting("beams"))

    def report(self, beam: Index, field: str, value: Value) -> None:
        self._out.set((self._first + beam) * MAX_STEPS + self._run_step, field, value)

    def grow(self, source: CandidateList, edges: Edges | None) -> Value:
        """Chooses the extensions that continue, and returns the search's status."""
        status = Variable(search.GROWING)
        for beam in self.each_beam():
            with when(source.get((self._first + beam) * self._kernel.candidates, "token").equals(NOT_FINITE)):
                status.set(search.FAULTY)
        with when(status.equals(search.GROWING)):
            count = self._extend(source, edges)
            self._rank(count, "score")
            self._rank(count, "after_refund")
            self._take_alternately(count)
            status.set(search.OVER)
            with when(self._grown > 0):
                leader = self._mean_score(self._extensions.get(0, "growing"))  # that of the best beam that continues
                status.set(select(self._best_mean >= leader, search.OVER, search.GROWING))
        return status

    def advance(self) -> None:
        """Makes the chosen extensions the new beams. Any spare beam slots repeat the first, with a score of DEAD."""
        extensions = self._extensions
        table = self._table
        lineage = self._lineage
        for beam in loop(self._grown, self._setting("beams")):
            extensions.set(beam, "growing", extensions.get(0, "growing"))
        for step in loop(0, self._step):
            self._inherit(step)
        for beam in self.each_beam():
            chosen = extensions.get(beam, "growing")
            node = self._node(beam, self._step)
            # This step's keys and values were stored by the parent, in its own slot.
            lineage.set(node, "slot", self._node(extensions.get(chosen, "parent"), self._step))
            lineage.set(node, "score", select(beam < self._grown, extensions.get(chosen, "score"), DEAD))
            lineage.set(node, "best_mean", self._best_mean)
            for field in ("token", "bonus"):
                lineage.set(node, field, extensions.get(chosen, field))
            for field in ("parent", "token", "logprob", "state"):
                self.report(beam, field, extensions.get(chosen, field))
            for column in ("token", "state"):
                table.set(self._first + beam, column, extensions.get(chosen, column))
            table.advance(self._first + beam)

    def skip_step(self) -> None:
        """Marks the search as over for the run's later steps. Its rows count this step, but keep their positions."""
        for beam in self.each_beam():
            self._table.set(self._first + beam, "token", NOT_SAMPLED)
            self._table.set(self._first + beam, "step", self._run_step + 1)

    def _extend(self, source: CandidateList, edges: Edges | None) -> Value:
        """Lists the extensions, and returns their number."""
        count = Variable(0)
        for parent in self.each_beam():
            row = self._first + parent
            score = Variable(select(parent.equals(0), 0.0, DEAD))  # only the first beam is live in the first step
            bonus = Variable(self._setting("bonus"))  # favours punctuation: a beam earns it once, for its first mark
            with when(self._step > 0):
                for variable, field in ((score, "score"), (bonus, "bonus"), (self._best_mean, "best_mean")):
                    variable.set(self._lineage.get(self._node(parent, self._step - 1), field))
            for rank in loop(0, select(score > DEAD, self._setting("candidates"), 0)):  # none for a dead beam
                token, logprob = (source.get(row * self._kernel.candidates + rank, f) for f in ("token", "logprob"))
                gain = constant(0.0)
                state = self._table.get(row, "fallback_state")  # the next state, unless the token has an edge
                refund = constant(0.0)
                if edges:
                    gain, state = edges.follow(self._table.get(row, "state"), state, token)
                    refund = edges.get(state, "refund")
                bonus_tokens = [self._setting("bonus_tokens", item) for item in range(search.MAX_BONUS_TOKENS)]
                earned = select(is_among(token, bonus_tokens), bonus, 0.0)
                is_early = is_among(token, self._kernel.end_tokens) & (self._step < self._setting("min_tokens"))
                total = score + logprob + gain + earned + select(is_early, search.FORBIDDEN, 0.0)
                fields = {"score": total, "after_refund": total - refund, "logprob": logprob, "bonus": bonus - earned}
                for field, value in (fields | {"parent": parent, "token": token, "state": state}).items():
                    self._extensions.set(count, field, value)
                self._extensions.set(count, "is_taken", 0)
                count += 1
        return count

    def _rank(self, count: Value, field: str) -> None:
        """Sorts the extensions by `field`. An insertion sort fills every rank even if some scores are NaN."""
        extensions = self._extensions
        order = f"by_{field}"
        for index in loop(0, count):
            rank = Variable(index)
            extensions.set(rank, order, index)  # else, at index 0, `beats_previous` would use stale scratch as an index

            def beats_previous(rank: Value = rank, index: Value = index) -> Value:
                before = extensions.get(maximum(rank - 1, 0), order)  # runs even at rank 0: `&` has no short circuit
                return (rank > 0) & (extensions.get(index, field) > extensions.get(before, field))

            with repeat_while(beats_previous):
                extensions.set(rank, order, extensions.get(rank - 1, order))
                rank += -1
            extensions.set(rank, order, index)

    def _take_alternately(self, count: Value) -> None:
        """Takes extensions from the two rankings alternately, until every beam slot is filled.

        By score alone, beams that have merely begun a key term, and hold its bias, would crowd out all the others.
        """
        extensions = self._extensions
        attempt = Variable(0)
        with repeat_while(lambda: (attempt < 2 * count) & (self._grown < self._setting("beams"))):
            by_score = extensions.get(attempt // 2, "by_score")
            by_after_refund = extensions.get(attempt // 2, "by_after_refund")
            index = select((attempt % 2).equals(0), by_score, by_after_refund)
            with when(extensions.get(index, "is_taken").equals(0)):
                extensions.set(index, "is_taken", 1)
                self._take(index)
            attempt += 1

    def _take(self, index: Value) -> None:
        """Gives an extension a beam slot, unless it ends its hypothesis. The best finished hypothesis is reported."""
        extensions = self._extensions
        ending, kept = self._ending(extensions.get(index, "parent"), extensions.get(index, "token"))
        with when(ending.equals(search.NO_ENDING)):
            extensions.set(self._grown, "growing", index)
            self._grown += 1
        with when(ending.differs(search.NO_ENDING) & (self._mean_score(index) > self._best_mean)):
            self._best_mean.set(self._mean_score(index))
            self.report(0, "ending", ending)  # the first beam's record holds these for the whole search
            self.report(0, "kept", kept)
            for field in ("parent", "token", "logprob"):
                self.report(0, f"final_{field}", extensions.get(index, field))

    def _ending(self, parent: Value, token: Value) -> tuple[Value, Value]:
        """Why the parent's tokens and this one end, if they do, and how many to keep. See `StopRules.ending`."""
        count = self._step + 1
        is_last = count >= self._setting("max_tokens")
        ending = Variable(select(is_last, search.MAX_TOKENS, search.NO_ENDING))
        kept = Variable(count)
        with when(is_among(token, self._kernel.end_tokens)):
            ending.set(search.END_TOKEN)
            kept.set(self._step)

        def token_from_end(back: Value) -> Value:
            earlier = self._lineage.get(self._node(parent, maximum(self._step - back, 0)), "token")
            return select(back > 0, earlier, token)

        for rule in loop(0, select(is_last, 2, 1)):  # the second rule for loops applies only to the last token
            longest, least_copies, usual, least, most = (self._setting(f, rule) for f in search.LoopRule._fields)
            for size in loop(1, 1 + select(kept.equals(count), minimum(longest, count // 2), 0)):  # unless it has ended
                repeated = Variable(0)  # tokens at the end that equal the token `size` before them

                def repeats(size: Value = size, repeated: Value = repeated) -> Value:
                    return (repeated + size < count) & token_from_end(repeated).equals(token_from_end(repeated + size))

                with repeat_while(repeats):
                    repeated += 1
                copies = 1 + repeated // size
                enough = minimum(maximum(usual * size, least), most)  # tokens: `usual` copies' worth, within bounds
                is_loop = (copies >= least_copies) & (copies * size >= enough)
                # The loop over sizes has no `break`, so `kept` is tested again: the shortest block wins.
                with when(is_loop & kept.equals(count)):
                    ending.set(search.LOOP)
                    kept.set(count - (copies - 1) * size)  # one copy of the block stays
        return ending, kept

    def _inherit(self, step: Value) -> None:
        """Gives each beam its parent's node of an earlier step."""
        extensions = self._extensions
        for beam in self.each_beam():
            for field in ("slot", "token"):
                extensions.set(beam, f"past_{field}", self._lineage.get(self._node(beam, step), field))
        for beam in self.each_beam():
            parent = extensions.get(extensions.get(beam, "growing"), "parent")
            for field in ("slot", "token"):
                self._lineage.set(self._node(beam, step), field, extensions.get(parent, f"past_{field}"))

    def _mean_score(self, index: Value) -> Value:
        return self._extensions.get(index, "score") / (self._step + 1).to("float")

    def _node(self, beam: Value, step: Value) -> Value:  # the slot, in the lineage and the caches, of a beam's step
        return self._fork + beam * self._setting("max_tokens") + step

    def _setting(self, field: str, item: Index = 0) -> Value:
        return self._searches.get(self._first, field, item)
