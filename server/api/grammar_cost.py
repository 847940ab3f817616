"""Estimate xgrammar's work for a grammar, without compiling it.

xgrammar tests the whole vocabulary against each parser state: when it compiles, and again for each
active state before every token. A state is therefore weighted by the share of the vocabulary that
it accepts, from 1 for `.` or `[a-z]` to almost 0 for a literal.
"""

import heapq
import itertools
import json
from collections.abc import Iterable, Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

MAX_UNROLLED_REPEATS = 128
"""xgrammar compiles this many copies of a repeated character, at most."""
_MAX_CALL_DEPTH = 24
_UNBOUNDED = -1
_NON_ASCII = 128
"""The one bit of a character mask that stands for all characters outside ASCII."""
_ALL_CHARACTERS = (1 << _NON_ASCII + 1) - 1
_LETTERS = (1 << ord("z") + 1) - (1 << ord("a"))
_MIN_WIDE_WEIGHT = 0.5


class UnsupportedGrammarError(ValueError):
    """The grammar has a macro whose cost cannot be estimated."""


class GrammarCost(NamedTuple):
    states: float
    """The weight of all the states to compile."""
    active_states: float
    """The largest weight of states that one text keeps active together."""


class _ExpressionType(IntEnum):
    """The tags in `xgrammar.Grammar.serialize_json()`."""

    BYTE_STRING = 0
    CHARACTER_CLASS = 1
    CHARACTER_CLASS_STAR = 2
    EMPTY = 3
    RULE = 4
    SEQUENCE = 5
    CHOICES = 6
    REPEAT = 8
    TOKEN = 9
    EXCLUDE_TOKEN = 10


class _Element(NamedTuple):
    """A call of `rule`, or else one character of `mask`, `min_count` to `max_count` times."""

    rule: int | None = None
    mask: int = 0
    weight: float = 0
    min_count: int = 1
    max_count: int = 1


class _Origin(Enum):
    """Which invocation of a rule a state belongs to, relative to the state before it."""

    SAME = auto()
    CALLER = auto()
    NEW = auto()


type _Sequence = tuple[_Element, ...]
type _State = tuple[tuple[int, int, int], ...]
"""A call stack. Each frame has a sequence's index, an element's index and its repeats so far."""
type _ActiveStates = dict[_State, int]
"""Each state, with the number of positions in the text at which its innermost rule began."""


def estimate_grammar_cost(
    serialized: str, *, max_active_states: float, max_steps: int, count_origins: bool
) -> GrammarCost:
    """Search `serialized`, from `Grammar.serialize_json()`, for its most ambiguous text.

    The search starts at every element and follows the heaviest set of states first. It stops past
    `max_active_states`, or after `max_steps`. If even the starts take more steps, `active_states`
    is infinite. `count_origins` is false for a schema's `pattern`, which becomes one automaton.
    """
    search = _AmbiguitySearch(_load_rules(serialized), count_origins=count_origins)
    return GrammarCost(search.sum_weights(), search.find_max_weight(max_active_states, max_steps))


def _load_rules(serialized: str) -> list[list[_Sequence]]:
    """Return each rule's alternatives, without direct left recursion."""
    grammar = json.loads(serialized)
    data, offsets = grammar["grammar_expr_data"], grammar["grammar_expr_indptr"]
    expressions = [(data[at], data[at + 2 : at + 2 + data[at + 1]]) for at in offsets]
    rules: list[list[_Sequence]] = []
    for _, body, *_ in grammar["rules"]:
        kind, choices = expressions[body]
        if kind != _ExpressionType.CHOICES:
            raise UnsupportedGrammarError
        sequences = ([expressions[item] for item in expressions[choice][1]] for choice in choices)
        rules.append([tuple(_load_elements(sequence)) for sequence in sequences])

    for index, alternatives in enumerate(list(rules)):
        self_call = (_Element(index),)
        if tails := [sequence[1:] for sequence in alternatives if sequence[:1] == self_call]:
            loop = _Element(len(rules), min_count=0, max_count=_UNBOUNDED)
            rules.append(tails)
            rules[index] = [(*head, loop) for head in alternatives if head[:1] != self_call]
        elif len(alternatives) == 2 and alternatives[0] == alternatives[1] + self_call:
            # This is `x+`, whose two alternatives share their states in xgrammar.
            rules[index] = [(*alternatives[1], _Element(index, min_count=0))]
    return rules


def _load_elements(expressions: Iterable[tuple[int, list[int]]]) -> Iterator[_Element]:
    for kind, values in expressions:
        match kind:
            case _ExpressionType.BYTE_STRING:
                for character in bytes(values).decode(errors="replace"):
                    yield _load_character_class([False, ord(character), ord(character)])
            case _ExpressionType.CHARACTER_CLASS:
                yield _load_character_class(values)
            case _ExpressionType.CHARACTER_CLASS_STAR:
                yield _load_character_class(values)._replace(min_count=0, max_count=_UNBOUNDED)
            case _ExpressionType.RULE:
                yield _Element(values[0])
            case _ExpressionType.REPEAT:
                yield _Element(values[0], min_count=values[1], max_count=values[2])
            case _ExpressionType.TOKEN | _ExpressionType.EXCLUDE_TOKEN:
                # A whole token is looked up, and not matched character by character.
                yield _Element(mask=_ALL_CHARACTERS)
            case _:
                raise UnsupportedGrammarError


def _load_character_class(values: list[int]) -> _Element:
    is_negated, *bounds = values
    mask = non_ascii_count = 0
    for low, high in itertools.batched(bounds, 2):
        if low <= high:
            mask |= (2 << min(high, _NON_ASCII)) - (1 << min(low, _NON_ASCII))
            non_ascii_count += max(0, high + 1 - max(low, _NON_ASCII))
    if is_negated:
        return _Element(mask=mask ^ _ALL_CHARACTERS | 1 << _NON_ASCII, weight=1)
    # Most tokens are several letters of one script, so the share falls faster than the letters.
    share = max(1 / 26, (mask & _LETTERS).bit_count() / 26, min(1, non_ascii_count / 64))
    return _Element(mask=mask, weight=share**2)


class _AmbiguitySearch:
    """Simulates xgrammar's parser over classes of characters."""

    def __init__(self, rules: list[list[_Sequence]], *, count_origins: bool) -> None:
        self._sequences = [sequence for alternatives in rules for sequence in alternatives]
        ends = list(itertools.accumulate(map(len, rules), initial=0))
        self._rules = list(itertools.starmap(range, itertools.pairwise(ends)))
        self._count_origins = count_origins
        self._closures: dict[_State, set[tuple[_State, _Origin]]] = {}
        self._steps_left = 0

    def sum_weights(self) -> float:
        weights = [sum(element.weight for element in sequence) for sequence in self._sequences]
        rule_weights = [sum(weights[index] for index in rule) for rule in self._rules]
        total = sum(weights)
        for element in itertools.chain.from_iterable(self._sequences):
            if element.rule is not None:
                copies = min(max(element.min_count, element.max_count), MAX_UNROLLED_REPEATS)
                total += max(0, copies - 1) * rule_weights[element.rule]
        return total

    def find_max_weight(self, max_weight: float, max_steps: int) -> float:
        self._steps_left = max_steps
        heap: list[tuple[float, int, _ActiveStates]] = []
        visited: set[frozenset[tuple[_State, int]]] = set()

        def push_states(active: _ActiveStates) -> None:
            key = frozenset(active.items())
            if key not in visited:
                visited.add(key)
                weights = (self._get_element(state).weight * count for state, count in key)
                heapq.heappush(heap, (-sum(weights), len(visited), active))

        for sequence_index, sequence in enumerate(self._sequences):
            for index, element in enumerate(sequence):
                if element.rule is not None or element.min_count != 1:
                    closure = self._get_closure(((sequence_index, index, 0),))
                    push_states({state: 1 for state, _ in closure})
                if self._steps_left < 0:
                    return float("inf")

        self._steps_left, largest = max_steps // 4, 0.0
        while heap and self._steps_left >= 0 and largest <= max_weight:
            negative_weight, _, active = heapq.heappop(heap)
            largest = max(largest, -negative_weight)
            for character_mask in self._partition_characters(active):
                push_states(self._advance_states(active, character_mask))
        return max(largest, -heap[0][0]) if heap else largest

    def _get_element(self, state: _State) -> _Element:
        sequence_index, index, _ = state[-1]
        return self._sequences[sequence_index][index]

    def _partition_characters(self, active: _ActiveStates) -> list[int]:
        """Return masks of the characters that all `active` states treat alike."""
        parts = [_ALL_CHARACTERS]
        for mask in {self._get_element(state).mask for state in active}:
            self._steps_left -= len(parts) // 8
            parts = [half for part in parts for half in (part & mask, part & ~mask) if half]
        return parts

    def _advance_states(self, active: _ActiveStates, character_mask: int) -> _ActiveStates:
        """Return the states after one character of `character_mask`."""
        successors: _ActiveStates = {}
        restarted = set()
        self._steps_left -= 1 + len(active) // 8
        for state, count in active.items():
            element = self._get_element(state)
            if not element.mask & character_mask or self._steps_left < 0:
                continue
            for successor, origin in self._get_closure(self._repeat_once(state)):
                # A rule that restarts after every letter, as in `(.+)+`, gains an origin each time.
                if origin is _Origin.NEW and element.weight >= _MIN_WIDE_WEIGHT:
                    restarted.add(successor)
                else:
                    inherited = count if origin is _Origin.SAME else 1
                    successors[successor] = max(successors.get(successor, 0), inherited)
        for state in restarted:
            successors[state] = 1 + (successors.get(state, 0) if self._count_origins else 0)
        return successors

    def _repeat_once(self, state: _State) -> _State:
        (sequence_index, index, repeats), element = state[-1], self._get_element(state)
        limit = element.min_count if element.max_count == _UNBOUNDED else element.max_count
        return (*state[:-1], (sequence_index, index, min(repeats + 1, limit)))

    def _get_closure(self, start: _State) -> set[tuple[_State, _Origin]]:
        """Return the states that await a character, and that `start` reaches without one."""
        if start not in self._closures:
            self._closures[start] = set(self._iter_closure(start))
        self._steps_left -= 1 + len(self._closures[start])
        return self._closures[start]

    def _iter_closure(self, start: _State) -> Iterator[tuple[_State, _Origin]]:
        pending: list[tuple[_State, _Origin, tuple[int, ...]]] = [(start, _Origin.SAME, ())]
        visited = set()
        while pending and self._steps_left >= 0:
            self._steps_left -= 1
            state, origin, entered_rules = pending.pop()
            if not 0 < len(state) <= _MAX_CALL_DEPTH or (state, origin) in visited:
                continue
            visited.add((state, origin))
            callers, (sequence_index, index, repeats) = state[:-1], state[-1]
            sequence = self._sequences[sequence_index]
            if index == len(sequence):
                pending.append((callers, _Origin.CALLER, ()))
                continue
            element = sequence[index]
            if repeats >= element.min_count:
                pending.append(((*callers, (sequence_index, index + 1, 0)), origin, entered_rules))
            if repeats == element.max_count or element.rule in entered_rules:
                continue
            if element.rule is None:
                yield state, origin
                continue
            is_tail_call = index + 1 == len(sequence) and repeats + 1 == element.max_count
            if not is_tail_call:
                callers, origin = self._repeat_once(state), _Origin.NEW
            entered_rules = (*entered_rules[-_MAX_CALL_DEPTH:], element.rule)
            callees = [(*callers, (alternative, 0, 0)) for alternative in self._rules[element.rule]]
            pending += [(callee, origin, entered_rules) for callee in callees]
