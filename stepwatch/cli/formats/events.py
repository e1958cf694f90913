"""The scalars of TensorBoard's event files."""

import heapq
import os
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from stepwatch.cli.errors import InputError
from stepwatch.cli.formats.event_files import event_files
from stepwatch.cli.lines import MAX_LINE_LENGTH, BadRow, Row, Values, parse_step
from stepwatch.cli.progress import warn, with_progress
from stepwatch.compat.extras import needs_extra

with needs_extra("tensorboard", "tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors

    # `EventFileLoader` wraps this reader, but takes damage for the end of the file.
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
    from tensorboard.util.tensor_util import make_ndarray
from google.protobuf.message import DecodeError

_LENGTH_BYTES = _CHECKSUM_BYTES = 8  # Around each record.
_Timed = tuple[float, int, Values]


def read_events(path: Path) -> Iterator[Row]:
    """Yield the scalars of an event file, or of all that one folder's writers left, by time."""
    own, below = [path], []
    if path.is_dir():
        own = event_files(path)
        below = [file for each in sorted(path.glob("*/")) for file in event_files(each)]
    reader = _Reader()
    events = heapq.merge(*map(reader.read, own), *map(reader.read_group, below), key=itemgetter(0))
    size = sum(map(os.path.getsize, own + below))
    for _, step, values in with_progress(events, f"reading {path}", lambda _: reader.done / size):
        yield step, values


class _Reader:
    def __init__(self) -> None:
        self.done = 0  # In bytes.
        self._scalar_tags: set[str] = set()  # TensorFlow gives a tag's kind only the first time.

    def read(self, path: Path) -> Iterator[_Timed]:
        """A torn last record is left out, with a warning."""
        try:
            _check_lengths(path)
            records = PyRecordReader_New(str(path.absolute()))
            while True:
                records.GetNext()
                self.done += _LENGTH_BYTES + len(records.record()) + _CHECKSUM_BYTES
                event = Event.FromString(records.record())
                if values := self._scalars(event):
                    yield event.wall_time, parse_step(event.step), values
        except errors.OutOfRangeError:
            return
        except errors.DataLossError as error:
            if "has truncated record" not in error.message:
                raise InputError(f"{path} is damaged: a record's checksum is wrong.") from None
            warn(f"{path}: left out the torn last record.")
        except (BadRow, DecodeError, TypeError, ValueError) as error:
            raise InputError(f"{path}: {error}") from None
        except OSError as error:
            raise InputError(f"can't read {path}: {error.strerror}.") from error

    def read_group(self, path: Path) -> Iterator[_Timed]:
        """`add_scalars("Loss", {"train": x})` writes the tag `Loss` in the folder `Loss_train`."""
        for time, step, values in self.read(path):
            (tag, value), *_ = values.items()
            name = path.parent.name.removeprefix(f"{tag.replace('/', '_')}_")
            if name == path.parent.name:  # It is another run.
                return
            yield time, step, {f"{tag}/{name}": value}

    def _scalars(self, event: Event) -> Values:
        values = {}
        for value in event.summary.value:
            if value.metadata.plugin_data.plugin_name == "scalars":
                self._scalar_tags.add(value.tag)
            if value.HasField("simple_value"):
                values[value.tag] = value.simple_value
            elif value.tag in self._scalar_tags and not value.tensor.tensor_shape.dim:
                values[value.tag] = float(make_ndarray(value.tensor))
        if values.get("hp_metric") == -1:  # Lightning's placeholder, which nothing measured.
            del values["hp_metric"]
        return values


def _check_lengths(path: Path) -> None:
    """TensorBoard's reader takes in a record of any length, and only from a plain file."""
    if not path.is_file():
        raise BadRow("an event file can't come through a pipe. Give its path.")
    with path.open("rb") as file:
        if file.peek(3).startswith(b"\x1f\x8b\x08"):
            raise BadRow("TensorBoard's reader takes no gzipped file. Unpack it.")
        while len(header := file.read(_LENGTH_BYTES)) == _LENGTH_BYTES:
            if (length := int.from_bytes(header, "little")) > MAX_LINE_LENGTH:
                limit = f"{MAX_LINE_LENGTH:,} bytes"
                raise BadRow(f"it is damaged, or a record is over the limit of {limit}.")
            if not length:  # Zeros, which the reader will refuse.
                return
            file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
