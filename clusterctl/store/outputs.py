"""Files that a command makes for its user, such as a hostfile."""

from pathlib import Path

from clusterctl.model.errors import WorkError
from clusterctl.store import Store, files


def write_output(store: Store, run_id: str, chosen: Path | None, name: str, text: str) -> Path:
    """Write where the user chose, and always beside the run's logs, so that a bad path loses nothing."""
    kept = files.run_folder(store.root, run_id) / name
    files.make_private(kept.parent)
    kept.write_text(text, encoding="utf-8")
    try:
        if chosen:
            chosen.write_text(text, encoding="utf-8")
    except OSError as error:
        raise WorkError(f"cannot write it: {error.strerror}", where=str(chosen), hint=f"see {kept}") from None
    return chosen or kept
