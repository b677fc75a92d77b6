from .mode import without_tangents  # noqa: F401
