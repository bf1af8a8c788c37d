"""Checks the settings against the fields of a running stream, and reports the inferred roles."""

from streamiforest.runtime.processor import StreamProcessor
from streamiforest.runtime.run_config import RunListener
from streamiforest.schema.validation import FieldError, FieldProblem

_CHECK_INTERVAL_EVENTS = 8192


class FieldMonitor:
    """Raises FieldError for a fatal problem, and reports any other problem once.

    Parameters
    ----------
    are_names_verified : bool
        Whether a lookahead has found every named field, so that one may occur late in the input.
    """

    def __init__(
        self, processor: StreamProcessor, listener: RunListener, are_names_verified: bool = False
    ) -> None:
        self._processor = processor
        self._listener = listener
        self._are_names_verified = are_names_verified
        self._is_warming_up = True
        self._event_count = 0
        self._next_check_count = _CHECK_INTERVAL_EVENTS
        self._reported_messages: set[str] = set()

    def check_progress(self, event_count: int) -> None:
        """Call it after each batch of `event_count` raw events."""
        self._event_count += event_count
        detector, aggregator = self._processor.detector, self._processor.aggregator
        if self._is_warming_up and (roles := detector.field_roles):
            self._is_warming_up = False
            self._next_check_count = 0
            self._listener.show_roles(aggregator.field_aggregations if aggregator else roles)
        if self._event_count >= self._next_check_count:
            self._next_check_count = self._event_count + _CHECK_INTERVAL_EVENTS
            self._check_fields(end_of_input=False)

    def check_end(self, end_of_input: bool) -> None:
        """Call it before the state is saved for the last time."""
        if self._event_count:
            self._check_fields(end_of_input)

    def _check_fields(self, end_of_input: bool) -> None:
        try:
            self._processor.check_fields(end_of_input)
        except FieldError as error:
            problems = [problem for problem in error.problems if not self._is_refuted(problem)]
            # During warm-up, too few events have been seen to say that a field is absent.
            if any(p.is_fatal and (p.field is None or not self._is_warming_up) for p in problems):
                raise FieldError(problems) from None
            for problem in problems:
                if problem.message not in self._reported_messages:
                    self._reported_messages.add(problem.message)
                    self._listener.show_note(problem.message)

    def _is_refuted(self, problem: FieldProblem) -> bool:
        """Return whether `problem` is only that a verified field has not occurred yet."""
        detector = self._processor.detector
        is_absent = problem.field is not None and problem.field not in detector.field_roles
        return self._are_names_verified and is_absent
