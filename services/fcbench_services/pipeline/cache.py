"""The cache of one split's intermediate results."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from fcbench_services.domain.diagnostics import StageTiming


class CacheKey(NamedTuple):
    """The provenance of a result. Results with equal `identity` are equal."""

    identity: Hashable
    timings: tuple[StageTiming, ...] = ()
    """One for each computation that the result depends on, first to last."""
    depends_on_target: bool = False


class _KeyedResult(Protocol):
    @property
    def key(self) -> CacheKey: ...


class SplitCache:
    """Results for one split. Those that depend on the target last for one permutation of it.

    `check_cancelled` is called before each timed computation, and raises to abort the work.
    """

    def __init__(self, check_cancelled: Callable[[], None]) -> None:
        self._check_cancelled = check_cancelled
        self._target_independent: dict[Hashable, Any] = {}
        self._target_dependent: dict[Hashable, Any] = {}
        self._keys: dict[Hashable, CacheKey] = {}

    def derive_key(
        self, parent: CacheKey, stage_name: str, operation: Hashable, *, reads_target: bool = False
    ) -> CacheKey:
        """Return the key for applying `operation` to the result that has the key `parent`."""
        key = self._keys.get((parent.identity, operation))
        timing = key.timings[-1] if key else StageTiming(stage_name)
        # The timing is unique to this computation, and faster to hash than nested specs.
        key = CacheKey(timing, (*parent.timings, timing), parent.depends_on_target or reads_target)
        self._keys[parent.identity, operation] = key
        return key

    def get_or_compute[T](self, key: CacheKey, compute: Callable[[], T]) -> T:
        """Return the result for a key from `derive_key`, computing and timing it on first use."""
        results = self._get_results(key)
        if key.identity not in results:
            self._check_cancelled()
            with key.timings[-1].measure():
                results[key.identity] = compute()
        result: T = results[key.identity]
        return result

    def memoize[T: _KeyedResult](self, name: Hashable, build: Callable[[], T]) -> T:
        """Return the result stored under `name`, calling `build` on first use.

        Use this where the key is known only once the result is built. `build` is not timed.
        """
        result: T | None = self._target_independent.get(name) or self._target_dependent.get(name)
        if result is None:
            result = build()
            self._get_results(result.key)[name] = result
        return result

    def clear_target_dependent(self) -> None:
        self._target_dependent.clear()

    def reset_target_dependent(self) -> None:
        """Clear the results that depend on the target, and also their accumulated timings."""
        self.clear_target_dependent()
        self._keys = {name: key for name, key in self._keys.items() if not key.depends_on_target}

    def _get_results(self, key: CacheKey) -> dict[Hashable, Any]:
        return self._target_dependent if key.depends_on_target else self._target_independent
