"""The ways in which a checkpoint is refused."""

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
    """A key names nothing in a checkpoint."""


class Unreadable(Exception):
    """Raised where the file's name is not known. Its text completes "NAME ..."."""


def runs_code(name: str) -> Unreadable:
    return Unreadable(
        f"is a pickle that needs {name[:200]}, and loading it could run any code. "
        f"Save the state_dict alone; or, {LOAD_IT_YOURSELF}"
    )


def unfolds() -> Unreadable:
    return Unreadable(
        "unfolds into far more data than the file holds, through compression, nesting or shared "
        "items. Save the model's state_dict alone, with torch.save or safetensors."
    )
