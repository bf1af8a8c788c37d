"""The configuration of a run over a file or pipe, its statistics, and its listener."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from streamiforest.errors import StreamiforestError
from streamiforest.evaluation import Summary
from streamiforest.runtime.processor import StreamCounts
from streamiforest.sinks.sink_factory import WriteOptions
from streamiforest.sources import ReadOptions, RejectedRecord


@dataclass(frozen=True)
class FileRunConfig:
    """One pass over one input.

    Parameters
    ----------
    input : str
        A path, or "-" for standard input.
    given_settings : mapping
        Only the settings that the user gave. Saved state or the defaults supply the rest.
    interval : str, optional
        Score one event for each interval of this length, such as "10s".
    write_options : WriteOptions, optional
        Where to write verdicts. With None they are not written.
    label : str, optional
        The field to hide from the detector, and to evaluate it against.
    label_delay : str, optional
        Also learn each label, this long after its event, such as "7d".
    config, state, rejects, ended_incidents, report : str, optional
        Paths. `config` is only checked against the outputs.
    resume : bool
        Skip the records of this input that `state` has already learned.
    checkpoint_interval : float
        Seconds between saves of `state`, on a pipe or with `resume`.
    notify : sequence of str
        URLs to send pages to.
    title : str, optional
        The report's title. The default is the input's name.
    """

    input: str
    given_settings: Mapping[str, Any]
    read_options: ReadOptions = field(default_factory=ReadOptions)
    interval: str | None = None
    write_options: WriteOptions | None = None
    label: str | None = None
    label_delay: str | None = None
    config: str | None = None
    state: str | None = None
    resume: bool = False
    checkpoint_interval: float = 10.0
    rejects: str | None = None
    ended_incidents: str | None = None
    report: str | None = None
    title: str | None = None
    notify: Sequence[str] = field(default=(), repr=False)
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"


@dataclass
class RunStatistics:
    """What a run has done so far."""

    counts: StreamCounts = field(default_factory=StreamCounts)
    position_unit: str = "line"
    has_started: bool = False
    """Whether the checks have passed and the outputs are open."""
    last_position: int = 0
    """The position of the last record that was processed."""
    checkpoint_position: int | None = None
    """`last_position` at the latest save of the state."""
    elapsed_seconds: float = 0.0
    window_span: float | None = None
    signal_number: int | None = None
    """The signal that ended the run before the input did."""
    evaluation: Summary | None = None
    evaluation_without_labels: Summary | None = None
    """With `label_delay`, the same run by a detector that learns no labels."""
    label_counts: dict[str, int] | None = None
    """With `label_delay`, `Detector.label_counts` and the "pending" labels that never arrived."""
    evaluation_error: StreamiforestError | None = None
    """Why a run with a label has no evaluation. The rest of its work is done regardless."""


class RunListener(Protocol):
    """Receives what the user should know while a run is in progress."""

    def show_note(self, message: str) -> None: ...

    def show_roles(self, roles: Mapping[str, str]) -> None: ...

    def show_rejection(self, rejection: RejectedRecord, position_unit: str) -> None: ...

    def show_progress(self, statistics: RunStatistics, fraction_read: float | None) -> None: ...

    def stop_progress(self) -> None: ...

    def show_unsaved_work(self, statistics: RunStatistics) -> None:
        """The run was aborted, so the report and the final state are not written."""
