"""The results file, in OpenAI's batch format. It is also the only record of what has been done."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vlm_server.tools.batch.inputs import Item, ItemError, Json
from vlm_server.tools.batch.models import Model
from vlm_server.types.errors import StartError

# A record's id holds the format version, the item's digest and the model's tag. OpenAI's format
# allows this, because it treats ids as opaque.
FORMAT_VERSION = 2
ID = re.compile(r"batch_req_v(\d+)_([^_]+)(?:_(.+))?")
RECORD_PREFIX = b'{"id": "batch_req_v'


class Record(NamedTuple):
    custom_id: str
    digest: str
    failure: str | None
    model: str | None = None
    model_tag: str | None = None
    is_cut_off: bool = False  # the answer reached a token limit


class ResultsError(StartError):
    """The file's contents are not this run's results."""


class Results:
    def __init__(self, path: Path) -> None:
        """Opens the file and locks it against other batch runs."""
        if path.exists() and not path.is_file():
            raise StartError(f"{path} must be a regular file, since a run resumes from it")
        self.path = path
        self.records: dict[str, Record] = {}  # the records of this batch's items, by custom_id
        self._answers: list[Record] = []  # the successful records that the file had at the start
        self._size = 0  # the file's size in bytes, unless another program has written to it
        self._files = contextlib.ExitStack()
        self._file = self._locked(path)

    def resume(self, items: Iterable[Item], retry_errors: bool, retry_cut_off: bool = False) -> int:
        """Loads the records that are still valid, and returns the number of items.

        It removes from the file the records that are to be retried, and the errors of items that
        have changed or gone. It never removes a complete answer.
        """
        found = {record.custom_id: record for _, record in self._read() if record}
        count, retried = 0, set[Record]()
        for item in items:
            count += 1
            if (record := found.get(item.custom_id)) is None:
                continue
            if record.is_cut_off and retry_cut_off:
                retried.add(record)
            elif record.digest == item.digest and not (record.failure and retry_errors):
                self.records[item.custom_id] = record
            elif not record.failure:
                raise StartError(
                    f"{self.path} answers {item.custom_id!r} for another prompt, file or options: "
                    "remove that line, or name another --output"
                )

        def stays(record: Record | None) -> bool:
            if record is None or record in retried:
                return False
            return not record.failure or record.custom_id in self.records

        if not all(stays(record) and line.endswith(b"\n") for line, record in self._read()):
            self._rewrite(stays)
        self._answers = [each for each in found.values() if stays(each) and not each.failure]
        self._size = os.fstat(self._file.fileno()).st_size
        return count

    @property
    def has_earlier_answers(self) -> bool:
        return bool(self._answers)

    def check_model(self, model: Model) -> None:
        """Raises if the file's earlier answers came from another model."""
        for record in self._answers:
            if not model.produced(record.model_tag, record.model):
                raise ResultsError(
                    f"{self.path} has answers by another model, which was served as "
                    f"{record.model!r}; this run has {model.source!r}. Name another --output, "
                    "or add --allow-mixed-models"
                )

    def add(self, item: Item, response: Json | None, error: ItemError | None, model: Model) -> None:
        self._check_in_place()
        fields = {
            "id": f"batch_req_v{FORMAT_VERSION}_{item.digest}_{model.tag}",
            "custom_id": item.custom_id,
            "response": response,
            "error": error._asdict() if error else None,
        }
        self._size += self._file.write(json.dumps(fields).encode() + b"\n")
        self._file.flush()
        self.records[item.custom_id] = self._record(fields)

    def check_stored(self) -> None:
        """Reads the file back, and raises unless it holds every record."""
        self._check_in_place()
        try:
            stored = {record for _, record in self._read()}
        except StartError:
            raise self._changed() from None
        if not stored.issuperset(self.records.values()):
            raise self._changed()

    def stored(self, items: Iterable[Item]) -> Iterator[tuple[Item, Json | None]]:
        """Yields each item with its whole record, or with None if it has none yet."""
        offsets, offset = {}, 0
        for line, record in self._read():
            if record:
                offsets[record] = offset
            offset += len(line)
        with self.path.open("rb") as file:
            for item in items:
                if record := self.records.get(item.custom_id):
                    file.seek(offsets[record])
                yield item, json.loads(file.readline()) if record else None

    def close(self) -> None:
        self._files.close()

    def _check_in_place(self) -> None:
        """Raises if another program replaced or resized the file. The lock is only advisory."""
        opened = os.fstat(self._file.fileno())
        is_same = self.path.exists() and os.path.samestat(opened, self.path.stat())
        if not is_same or opened.st_size != self._size:
            raise self._changed()

    def _changed(self) -> ResultsError:
        return ResultsError(
            f"{self.path} was removed, replaced or changed during the run, so it may lack answers: "
            "the same command sends what is missing"
        )

    def _rewrite(self, stays: Callable[[Record | None], bool]) -> None:
        """Drops records by writing a new file and renaming it, so that a kill loses nothing."""
        target = self.path.resolve()
        temporary = target.with_name(f".{target.name}.new")
        file = self._locked(temporary)
        shutil.copymode(target, temporary)  # first, since the answers may be private
        file.truncate(0)
        file.writelines(line.rstrip() + b"\n" for line, kept in self._read() if stays(kept))
        file.flush()
        os.fsync(file.fileno())
        temporary.replace(target)
        self._file = file

    def _locked(self, path: Path) -> BinaryIO:
        file = self._files.enter_context(path.open("ab"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise StartError(f"another batch is writing {self.path}") from None
        return file

    def _read(self) -> Iterator[tuple[bytes, Record | None]]:
        """Yields each line and its record, or None for a blank line or a truncated last line."""
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    text = line.decode("utf-8-sig").strip()
                    yield line, self._record(json.loads(text)) if text else None
                except UnicodeDecodeError:
                    cause = f"line {number} of {self.path} is not UTF-8"
                    raise StartError(
                        f"{cause}: convert the file, or name another --output"
                    ) from None
                except (ValueError, LookupError, TypeError, AttributeError):
                    if line.endswith(b"\n") or not RECORD_PREFIX.startswith(
                        line[: len(RECORD_PREFIX)]
                    ):
                        cause = f"line {number} of {self.path} is not a result of vlm-server batch"
                        raise StartError(f"{cause}: remove it, or name another --output") from None
                    yield line, None

    def _record(self, fields: Json) -> Record:
        if not (match := ID.fullmatch(fields["id"])):
            raise ValueError("another program's id")
        if int(match[1]) > FORMAT_VERSION:
            raise StartError(f"{self.path} has format {match[1]}, which needs a newer vlm-server")
        if error := fields["error"]:
            return Record(fields["custom_id"], match[2], error["message"])
        body = fields["response"]["body"]
        reasons = [choice.get("finish_reason") for choice in body.get("choices") or ()]
        is_cut_off = "length" in reasons or body.get("status") == "incomplete"
        return Record(fields["custom_id"], match[2], None, body.get("model"), match[3], is_cut_off)
