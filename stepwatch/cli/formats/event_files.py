"""The names of TensorBoard's event files, which need no TensorBoard to find."""

from pathlib import Path

from stepwatch.cli.text import natural_order


def event_files(folder: Path) -> list[Path]:
    """Those directly in `folder`, oldest first: a name has the time at which its writer began."""
    files = (each for each in folder.glob("*.tfevents.*") if each.is_file())
    # macOS leaves a `._` twin of each file on a foreign disk.
    return sorted(
        (each for each in files if not each.name.startswith(".")),
        key=lambda each: natural_order(each.name.partition(".tfevents.")[2]),
    )
