"""Gathering what is wrong with a caller's arguments, to say it all at once."""

from types import TracebackType


class ManyProblemsError(ValueError):
    """Several independent faults."""

    def __str__(self) -> str:
        return "\n- ".join([f"There are {len(self.args)} problems:", *self.args])


class Problems:
    """Each `with` block may end in one ValueError, which is kept for `raise_any`."""

    def __init__(self) -> None:
        self._errors: list[ValueError] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if isinstance(error, ValueError):
            self._errors.append(error)
        return isinstance(error, ValueError)

    def raise_any(self) -> None:
        lists = (error.args if isinstance(error, ManyProblemsError) else [str(error)] for error in self._errors)
        messages = dict.fromkeys(message for listed in lists for message in listed)
        if len(messages) > 1:
            raise ManyProblemsError(*messages) from self._errors[0]
        if messages:
            raise self._errors[0]
