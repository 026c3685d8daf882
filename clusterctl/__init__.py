"""Declarative job runner and topology manager for GPU and NPU clusters."""

TYPE_CHECKING = False  # importing typing would slow the start of every MPI rank
if TYPE_CHECKING:
    from clusterctl.api import LogLine, RunHandle, RunResult, StepResult, apply, start

__version__ = "0.1.0"
__all__ = ["LogLine", "RunHandle", "RunResult", "StepResult", "__version__", "apply", "start"]


def __getattr__(name: str) -> object:
    """The API is imported on first use, which no command and no host's agent should pay for."""
    if name not in __all__:
        raise AttributeError(f"module 'clusterctl' has no attribute '{name}'")
    from clusterctl import api

    return getattr(api, name)
