"""Migration of recorded deconvolution settings."""

from collections.abc import Mapping

# Only the `auto` that searched for its settings recorded these.
_OBSOLETE_AUTO_KEYS = frozenset({"floor", "weight", "sieve", "starry"})

MIGRATION_WARNING = (
    "these settings were recorded with an earlier 'auto' deconvolution, whose tuned values no longer apply; "
    "today's 'auto' is used, so the result will differ from the recorded one"
)


def migrate_method(method: object) -> object:
    """Return `method`, or a new dict if it holds recorded settings of the earlier `auto`.

    Those are dropped whole: the iteration count, too, was tuned for another algorithm. The dictionary methods
    hold them as their `start`.
    """
    if not isinstance(method, Mapping):
        return method
    if method.get("name") == "auto" and not _OBSOLETE_AUTO_KEYS.isdisjoint(method):
        return {"name": "auto"}
    start = migrate_method(method.get("start"))
    return method if start is method.get("start") else {**method, "start": start}
