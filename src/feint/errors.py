"""The exceptions that feint raises on purpose."""


class InputError(ValueError):
    """A model, data set or setting cannot be used. The message names the cause."""


class ModelError(InputError, RuntimeError):
    """The model cannot run on the images that it was given."""


class ModelExit(ModelError):
    """The user's code called sys.exit(). Left alone, that would end a run with the status of a passed gate."""


def first_line(error: BaseException) -> str:
    """What another library said, short enough to quote inside a sentence."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".: ") if lines else type(error).__name__
