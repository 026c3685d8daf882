"""What a run tells whoever is watching."""

from clusterctl.model.launch import Launch, Output
from clusterctl.model.records import StepRecord
from clusterctl.model.result import Result


class Listener:
    """Ignores everything. Calls may come from several threads; `index` is a step's place in the run."""

    def progress(self, text: str) -> None:
        """What is happening now. It replaces the last such text."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def run_began(self, run_id: str, steps: int) -> None:
        """The run is in the store. `steps` is how many cells it begins with."""

    def step_started(self, index: int, step: StepRecord) -> None: ...

    def launching(self, index: int, launch: Launch) -> None: ...

    def output(self, index: int, output: Output) -> None: ...

    def partial(self, index: int, result: Result) -> None: ...

    def step_ended(self, index: int, step: StepRecord) -> None: ...
