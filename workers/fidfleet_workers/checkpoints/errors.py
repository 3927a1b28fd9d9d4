"""The errors that are raised for a checkpoint that cannot be loaded."""

from fidfleet_storage.errors import BadInput

LOAD_IT_YOURSELF = (
    "if you trust the file, load it yourself in a generator function and pass "
    "--generator MODULE:FUNCTION."
)


class WeightsRefused(BadInput):
    """A checkpoint's weights are unreadable, ambiguous, partly unused, or do not fit the model."""


class WeightsUnreadable(WeightsRefused):
    """The file itself cannot be read, whatever the model."""


class UnknownKey(WeightsRefused):
    """The requested key matches no set of weights in the checkpoint."""


class ReadFailure(Exception):
    """A read failure, raised by code that does not know the file's name.

    Its message is a sentence without a subject, such as "is a folder with ...".
    `reading.wrap_read_errors` puts the file's name in front and raises `WeightsUnreadable`.
    """


def unsafe_pickle(name: str) -> ReadFailure:
    """Build the error for a pickle that needs the function or class `name`, and could run code."""
    return ReadFailure(
        f"is a pickle that needs {name[:200]}, and loading it could run any code. "
        f"Save the state_dict alone; or, {LOAD_IT_YOURSELF}"
    )


def expands_too_much() -> ReadFailure:
    """Build the error for a file that needs far more memory or time than its size warrants."""
    return ReadFailure(
        "expands into far more data than the file holds, through compression, nesting or shared "
        "items. Save the model's state_dict alone, with torch.save or safetensors."
    )
