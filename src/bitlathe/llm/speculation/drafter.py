"""What to draft before a step, and how much of it to check.

A guess is worth a row of the step if its chance of being kept exceeds the tokens that the row's time would otherwise
yield. Drafts change only how fast tokens come: each is still sampled from the model's own logits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Final, NamedTuple

from bitlathe.llm.continuation import Continuation
from bitlathe.llm.runner import Output
from bitlathe.llm.scheduler import Chunk, Drafts
from bitlathe.llm.sequences import Sequence
from bitlathe.llm.speculation.acceptance import Acceptance, Evidence, Tally
from bitlathe.llm.speculation.cost import StepCost
from bitlathe.llm.speculation.lookup import Lookup, as_text
from bitlathe.llm.speculation.predictors import DraftModel, Prediction

LONGEST_DRAFT: Final = 31
_LEAST_CHANCE: Final = 0.05  # No row is so cheap that a draft should go on below this.
_USUAL_ACCEPTANCE: Final = 0.6  # Of a draft model's guesses, until some have been tried.
_HISTORY_TOKENS: Final = 1 << 14
_FADING: Final = 0.9  # A step's weight in the recent gain, after each later one.


class _Guess(NamedTuple):
    token: int
    evidence: Evidence
    chance: float  # That it and all the guesses before it are accepted.


@dataclass(slots=True)
class _Draft:
    """What is known of a sequence, and the guesses for its coming step."""

    sequence: Continuation
    acceptance: Acceptance
    lookup: Lookup  # Of its first `known` tokens, after any earlier text.
    known: int
    model: Tally = field(default_factory=Tally)  # Of all the draft model's guesses.
    guesses: list[_Guess] = field(default_factory=list)

    @property
    def chance(self) -> float:
        return self.guesses[-1].chance if self.guesses else 1

    @property
    def has_room(self) -> bool:
        return len(self.guesses) < min(self.sequence.draft_room, LONGEST_DRAFT) and self.chance > _LEAST_CHANCE

    def learn(self) -> None:
        """Judge the guesses by the tokens that came. The first that was not checked is judged too, at no cost."""
        new = self.sequence.tokens[self.known :]
        if not (self.guesses and self.guesses[0].evidence.confidence):
            self.model.fade()  # So that a model that has failed is tried again.
        for guess, token in zip(self.guesses, new, strict=False):
            self.acceptance.record(guess.evidence, guess.token == token)
            if guess.evidence.confidence:
                self.model.record(guess.token == token)
            if guess.token != token:
                break
        self.lookup, self.known, self.guesses = self.lookup.extended(new), self.known + len(new), []

    def follow(self, ahead: Lookup, least: float) -> Lookup:
        """Add the lookup's guesses for as long as each has at least this chance. `ahead` has the guesses so far."""
        while self.has_room and (token := ahead.token) is not None:
            if self.acceptance.chance(evidence := Evidence.of(ahead.length)) < least:
                break
            ahead = self._add(ahead, token, evidence)
        return ahead

    def weigh(self, ahead: Lookup, prediction: Prediction) -> Lookup:
        """Add the model's guess, or the lookup's if that is likelier."""
        agrees = ahead.token == prediction.token
        options = {prediction.token: Evidence.of(ahead.length * agrees, prediction.probability)}
        if ahead.token is not None:
            options.setdefault(ahead.token, Evidence.of(ahead.length))
        return self._add(ahead, *max(options.items(), key=lambda option: self.acceptance.chance(option[1])))

    def _add(self, ahead: Lookup, token: int, evidence: Evidence) -> Lookup:
        self.guesses.append(_Guess(token, evidence, self.chance * self.acceptance.chance(evidence)))
        return ahead.extended([token])


class Drafter:
    """Drafts by lookup, and by a `model` where that pays. With `remembers`, lookup also reads earlier sequences."""

    def __init__(self, cost: StepCost, vocabulary: int, model: DraftModel | None, remembers: bool) -> None:
        self.cost, self.model, self._vocabulary, self._remembers = cost, model, vocabulary, remembers
        self._acceptance, self._history = Acceptance(), ""
        self._drafts: dict[Continuation, _Draft] = {}
        self._gained = self._spent = 1.0  # Of recent steps, each over the tokens and the time of a plain step.

    def propose(self, decoding: list[Continuation], other_rows: int) -> Drafts:
        """A draft for each sequence that gains by one, in a step that has so many rows of prompts as well."""
        drafts, rows = self._drafts_of(decoding), len(decoding) + other_rows
        if not drafts:
            return {}
        attention = {draft.sequence: self.cost.of_attention(draft.known) for draft in drafts}
        plain = self.cost.of_rows(rows) + sum(map(sum, attention.values()))
        rate = max(self._gained / self._spent, 1) * rows / plain  # The tokens that a unit of time yields.

        def price(checked: int) -> float:
            """The cost in tokens of one more row, in a step that has `checked` rows of drafts."""
            return rate * (self.cost.of_rows(rows + checked + 1) - self.cost.of_rows(rows + checked))

        drafting = self._guess(drafts, price, rate)
        offers = [(g.chance - rate * attention[d.sequence][1], g, d.sequence) for d in drafts for g in d.guesses]
        offers.sort(key=lambda offer: -offer[0])  # It is stable, so a draft's guesses stay in order.
        profits = [0, *accumulate(worth - price(checked) for checked, (worth, *_) in enumerate(offers))]
        taken = offers[: profits.index(max(profits))]

        spent = self.cost.of_rows(rows + len(taken)) - self.cost.of_rows(rows) + drafting
        spent += sum(attention[sequence][1] for *_, sequence in taken)
        self._gained = _FADING * self._gained + 1 + sum(guess.chance for _, guess, _ in taken) / rows
        self._spent = _FADING * self._spent + 1 + spent / plain
        chosen: dict[Sequence, list[int]] = {}
        for _, guess, sequence in taken:
            chosen.setdefault(sequence, []).append(guess.token)
        return chosen

    def observe(self, chunks: list[Chunk], outputs: list[Output]) -> None:
        """Take note of a step that has run."""
        if self.model:
            self.model.observe(chunks, outputs)

    def _drafts_of(self, decoding: list[Continuation]) -> list[_Draft]:
        for sequence in [sequence for sequence in self._drafts if sequence.is_over]:
            del self._drafts[sequence]
            if self._remembers:
                self._history = (self._history + as_text(sequence.tokens[-_HISTORY_TOKENS:]))[-_HISTORY_TOKENS:]
        for sequence in decoding:
            if sequence in self._drafts:
                self._drafts[sequence].learn()
            else:
                lookup = Lookup.of(self._history + as_text(sequence.tokens))
                self._drafts[sequence] = _Draft(sequence, Acceptance(self._acceptance), lookup, len(sequence.tokens))
        return [self._drafts[sequence] for sequence in decoding]

    def _guess(self, drafts: list[_Draft], price: Callable[[int], float], rate: float) -> float:
        """Fill the drafts, and return the time that the draft model took."""
        ahead, spent = {draft.sequence: draft.lookup for draft in drafts}, 0.0
        asking, model = drafts, self.model
        while model and asking:
            for draft in asking:  # Where lookup does as well as the model, it needs no step.
                ahead[draft.sequence] = draft.follow(ahead[draft.sequence], draft.model.rate(_USUAL_ACCEPTANCE))
            row = price(sum(len(draft.guesses) for draft in drafts))
            gains = {
                draft.sequence: gain
                for draft in asking
                if draft.has_room and model.can_extend(draft.sequence, len(draft.guesses))
                if (gain := draft.chance * draft.model.rate(_USUAL_ACCEPTANCE) - row) > 0
            }
            asking = [draft for draft in asking if draft.sequence in gains]
            time = model.cost.of_rows(max(sum(max(len(draft.guesses), 1) for draft in asking), 1))
            time += sum(sum(model.cost.of_attention(draft.known)) for draft in asking)
            if sum(gains.values()) <= rate * time:
                break
            spent += time
            predictions = model.predict({draft.sequence: [guess.token for guess in draft.guesses] for draft in asking})
            usable = {sequence: each for sequence, each in predictions.items() if each.token < self._vocabulary}
            asking = [draft for draft in asking if draft.sequence in usable]
            for draft in asking:
                ahead[draft.sequence] = draft.weigh(ahead[draft.sequence], usable[draft.sequence])
        for draft in drafts:
            draft.follow(ahead[draft.sequence], 0)
        return spent
