"""The part of a rule's input that it reads. Only that part is checked and converted to CEL."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from logitgate.server.policy.argument_types import OPTIONAL_NULL
from logitgate.server.policy.budget import VALUE_WORK, InputTooLargeError, WorkBudget
from logitgate.server.policy.cel.access import AccessAnalysis, AccessNode, LoopNest

MAX_VALUE_COUNT = 32_768
MAX_TEXT_LENGTH = 2**20
MAX_VALUE_DEPTH = 64
MAX_ITERATIONS = 10_000
"""The library's own limit, for all the loops of one evaluation."""

_NATIVE_VALUE_WORK = 16
_NATIVE_NODE_WORK = 64
# The library truncates a string at a NUL, and cannot encode a surrogate.
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_UNREAD = AccessNode()


class InvalidTextError(Exception):
    """A string that a rule reads has a NUL or a lone surrogate."""


class InputProjection:
    """The values that one evaluation passes to CEL, with their sizes."""

    def __init__(
        self, analysis: AccessAnalysis, variables: Mapping[str, object], budget: WorkBudget
    ) -> None:
        self._analysis, self._budget = analysis, budget
        self._value_count = self.text_length = 0
        self._sizes: Counter[AccessNode | None] = Counter()
        self._max_lengths: dict[AccessNode | None, int] = {}
        self.values = {
            name: self._project_value(variables[name], node, read_all=False, depth=0)
            for name, node in analysis.variables.items()
        }

    def estimate_loop_work(self) -> int:
        """Return an upper estimate of the work that the CEL runtime does in the rule's loops."""
        step_work = sum(
            self._count_iterations(nest) * node_count * _NATIVE_NODE_WORK
            for nest, node_count in self._analysis.loops
        )
        read_work = sum(
            self._count_iterations(nest) * (self._sizes[node] if node else self._size)
            for node, nest in self._analysis.repeated_reads
        )
        return step_work + read_work

    @property
    def _size(self) -> int:
        return self._value_count * _NATIVE_VALUE_WORK + self.text_length

    def _count_iterations(self, nest: LoopNest) -> int:
        lengths = (
            source if isinstance(source, int) else self._max_lengths.get(source, self._size)
            for source in nest
        )
        return min(math.prod(lengths), MAX_ITERATIONS)

    def _project_value(self, value: object, node: AccessNode, read_all: bool, depth: int) -> object:
        start_size = self._size
        self._value_count += 1
        self._budget.charge_work(VALUE_WORK)
        if self._value_count > MAX_VALUE_COUNT:
            raise InputTooLargeError(f"a rule may read {MAX_VALUE_COUNT:,} values")
        if depth > MAX_VALUE_DEPTH:
            raise InputTooLargeError(f"a rule may read values nested {MAX_VALUE_DEPTH} deep")
        read_all = read_all or node.reads_all
        if not (read_all or node.fields or node.items or node.reads_keys):
            return None
        if isinstance(value, str):
            self._check_text(value)
        elif isinstance(value, dict):
            value = self._project_map(value, node, read_all or node.is_indexed, depth + 1)
        elif isinstance(value, list):
            items_node, read_items = node.items or _UNREAD, read_all or node.is_searched
            value = [self._project_value(item, items_node, read_items, depth + 1) for item in value]
        elif isinstance(value, int) and not -(2**63) <= value < 2**64:
            raise InputTooLargeError("a rule may read integers of 64 bits")
        elif value is OPTIONAL_NULL:
            return None
        if self._analysis.loops:
            self._sizes[node] += self._size - start_size
            length = len(value) if isinstance(value, dict | list) else 0
            self._max_lengths[node] = max(length, self._max_lengths.get(node, 0))
        return value

    def _project_map(
        self, value: dict[str, object], node: AccessNode, read_all: bool, depth: int
    ) -> dict[str, object]:
        keys = value if read_all or node.reads_keys else [k for k in node.fields if k in value]
        other_node = node.items if node.is_indexed and node.items else _UNREAD
        projected = {}
        for key in keys:
            child = node.fields.get(key, other_node)
            if value[key] is not OPTIONAL_NULL or child.is_compared_to_null:
                self._check_text(key)
                projected[key] = self._project_value(value[key], child, read_all, depth)
        return projected

    def _check_text(self, text: str) -> None:
        self.text_length += len(text)
        self._budget.charge_work(8 * len(text))
        if self.text_length > MAX_TEXT_LENGTH:
            raise InputTooLargeError(f"a rule may read {MAX_TEXT_LENGTH:,} characters")
        if _INVALID_CHARACTER.search(text):
            raise InvalidTextError("a string that the rule reads has a NUL or a lone surrogate")
