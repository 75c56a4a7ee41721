"""The results file, in OpenAI's batch format. It is also the only record of what has been done."""

import contextlib
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vlm_server.tools.batch.inputs import Fault, Item, Json
from vlm_server.types.errors import StartError

# OpenAI's ids are opaque, so ours can carry the version and the item's digest without a new key.
FORMAT_VERSION = 1
ID = re.compile(r"batch_req_v(\d+)_(\w+)")
OPENING = b'{"id": "batch_req_v'


class Record(NamedTuple):
    custom_id: str
    digest: str
    failure: str | None
    model: str | None


class Results:
    def __init__(self, path: Path) -> None:
        """Takes the file for this run alone."""
        if path.exists() and not path.is_file():
            raise StartError(f"{path} must be a regular file, since a run resumes from it")
        self.path = path
        self.records: dict[str, Record] = {}  # of this batch's items, by custom_id
        self._files = contextlib.ExitStack()
        self._file = self._locked(path)

    def resume(self, items: Iterable[Item], retry_errors: bool) -> int:
        """Keeps the records that still hold, and counts the items. No answer is ever dropped."""
        found = {record.custom_id: record for _, record in self._read() if record}
        count = 0
        for item in items:
            count += 1
            if (record := found.get(item.custom_id)) is None:
                continue
            if record.digest == item.digest and not (record.failure and retry_errors):
                self.records[item.custom_id] = record
            elif not record.failure:
                raise StartError(
                    f"{self.path} answers {item.custom_id!r} for another prompt, file or options: "
                    "remove that line, or name another --output"
                )
        if not all(self._stays(record) and line.endswith(b"\n") for line, record in self._read()):
            self._rewrite()
        return count

    def add(self, item: Item, response: Json | None, fault: Fault | None) -> None:
        fields = {
            "id": f"batch_req_v{FORMAT_VERSION}_{item.digest}",
            "custom_id": item.custom_id,
            "response": response,
            "error": fault._asdict() if fault else None,
        }
        self._file.write(json.dumps(fields).encode() + b"\n")
        self._file.flush()
        self.records[item.custom_id] = self._record(fields)

    def close(self) -> None:
        self._files.close()

    def _stays(self, record: Record | None) -> bool:
        return record is not None and (not record.failure or record.custom_id in self.records)

    def _rewrite(self) -> None:
        """Beside the file and then over it, so that a kill leaves one or the other whole."""
        target = self.path.resolve()
        spare = target.with_name(f".{target.name}.new")
        file = self._locked(spare)
        file.truncate(0)
        file.writelines(line.rstrip() + b"\n" for line, kept in self._read() if self._stays(kept))
        file.flush()
        os.fsync(file.fileno())
        shutil.copymode(target, spare)
        spare.replace(target)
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
        """Each line with its record. One that a kill cut short has none."""
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    yield line, self._record(json.loads(line)) if line.strip() else None
                except (ValueError, LookupError, TypeError, AttributeError):
                    if line.endswith(b"\n") or not OPENING.startswith(line[: len(OPENING)]):
                        cause = f"line {number} of {self.path} is not a result of vlm-server batch"
                        raise StartError(f"{cause}: remove it, or name another --output") from None
                    yield line, None

    def _record(self, fields: Json) -> Record:
        if not (match := ID.fullmatch(fields["id"])):
            raise ValueError("another program's id")
        if int(match[1]) > FORMAT_VERSION:
            raise StartError(f"{self.path} has format {match[1]}, which needs a newer vlm-server")
        if error := fields["error"]:
            return Record(fields["custom_id"], match[2], error["message"], None)
        return Record(fields["custom_id"], match[2], None, fields["response"]["body"].get("model"))
