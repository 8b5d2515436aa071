"""Exception types."""


class InputError(ValueError):
    """Invalid input. The message names the cause and the remedy."""


class NotApplicableError(InputError):
    """A metric or check does not apply to the input. An audit reports it as `not_run`."""


class ModelChangedError(InputError):
    """A user's method or `fit` function changed the model in place."""


def format_error(error: Exception) -> str:
    """Format an exception for a result table or a note.

    Args:
        error: The exception that was caught.

    Returns:
        The message, prefixed with the exception's type unless it is an `InputError`.
    """
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
