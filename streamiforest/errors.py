"""The exception and warning types. Messages name parameters in backticks, with their values."""


class StreamiforestError(ValueError):
    """Base class of the package's errors."""


class SettingsError(StreamiforestError):
    """A setting has the wrong type or value, or contradicts another."""


class ReadOnlySettingError(SettingsError, AttributeError):
    """A model setting was assigned. Only decision settings can change."""

    def __init__(self, name: str) -> None:
        super().__init__(f"`{name}` is a model setting and cannot change; create a new detector")


class EventError(StreamiforestError):
    """An event cannot be scored. The model is as it was before the call."""


class SnapshotError(StreamiforestError):
    """Saved state is truncated, altered, of another kind or from a newer release."""


class MissingExtraError(StreamiforestError):
    """A feature needs an optional dependency that is not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs the '{extra}' extra; "
            f"in a clone of streamiforest, run: pip install '.[{extra}]'"
        )


class FieldWarning(UserWarning):
    """A field named in the settings has not appeared in the events."""
