"""Reading transcripts from the files that people have, a record at a time."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from parity.engines.transcripts.evaluation import EvaluationRun, files_of_same_run, is_results, transcripts_of_sample
from parity.engines.transcripts.transcript import Body, Transcript, transcripts_of
from parity.errors import BadInput, EngineFailure
from parity.store.host.files import MAX_FILE_BYTES
from parity.store.records.codec import convert

MAX_RECORD_CHARACTERS = 64 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_OTHER_ROUTE = "the request is for neither chat nor a completion"
_FORMS = (
    "A record needs `request` and `response`, or `messages` that end with the assistant's, or the fields of an OpenAI "
    "batch file or of lm-evaluation-harness's samples"
)


class FileRecord(NamedTuple):
    path: Path
    line: int
    fields: Body

    @property
    def where(self) -> str:
        return f"{self.path}, line {self.line}"


class _ReplyPart(msgspec.Struct):
    type: str = "text"
    text: str = ""


class TranscriptFiles:
    """Yields the transcripts of some files in order. A broken record raises BadInput, which names its place."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = list(dict.fromkeys(paths))
        self.notes: list[str] = []
        """What a reader of the result should know about the files, once they have been read."""

    def __iter__(self) -> Iterator[Transcript]:
        self.notes = []
        self._runs: dict[Path, EvaluationRun] = {}
        self._first_filters: dict[int, str] = {}
        self._waiting: dict[str, FileRecord] = {}
        self._requests: Iterator[FileRecord] = iter(())
        others: list[Iterator[FileRecord]] = []
        for path in self._paths:
            records = self._records(path)
            if (first := next(records, None)) is None:
                raise BadInput(f"{path} holds no record.")
            # A pipe has to stay open until its turn. Thousands of files cannot.
            records = self._records(path) if path.is_file() else chain([first], records)
            if _is_batch_request(first.fields):
                self._requests = chain(self._requests, records)
            else:
                others.append(records)
        for record in chain(*others, self._requests):  # a file that begins with requests may also hold their results
            yield from self._transcripts(record)
        if self._waiting:
            self.notes.append(f"{len(self._waiting):,} of the batch's requests have no result in these files")

    def _transcripts(self, record: FileRecord) -> list[Transcript]:
        where, fields = record.where, record.fields
        try:
            if _is_batch_request(fields):
                self._hold(record)
                return []
            if "request" in fields and fields.keys() & {"response", "chunks"}:
                return _of_pair(fields["request"], fields.get("chunks") or fields.get("response"), where)
            if "custom_id" in fields and "response" in fields:
                request = self._batch_request(record)
                where = f"{where} (which answers {request.where})"
                return _of_batch(request, record)
            if "arguments" in fields and "resps" in fields:
                return self._of_sample(record)
            if is_results(fields):
                self.notes.append(f"there are no replies in {record.path}, which holds an evaluation's results")
                return []
            if "messages" in fields:
                return _of_conversation(fields, where)
        except (ValueError, msgspec.ValidationError, EngineFailure, RecursionError) as error:
            raise BadInput(f"{where}: {str(error)[:1].lower()}{str(error)[1:].rstrip('.')}.") from None
        raise BadInput(f"{where}: this is no transcript. {_FORMS}.")

    def _of_sample(self, record: FileRecord) -> list[Transcript]:
        """The harness writes each sample again for each filter of its task."""
        path, fields = record.path, record.fields
        sample = hash(repr([fields.get("doc_id"), fields["arguments"], fields["resps"]]))
        name = str(fields.get("filter"))
        if self._first_filters.setdefault(sample, name) != name:
            return []
        if path not in self._runs:
            self._runs[path] = self._run_of(path)
        transcripts = list(transcripts_of_sample(fields, self._runs[path], record.where))
        may_be_sampled = any(each.sampler.temperature != 0 for each in transcripts if not each.left_out)
        note = f"the run's results are not beside {path}, so its sampled replies are taken to share a seed"
        if may_be_sampled and not self._runs[path].model and note not in self.notes:
            self.notes.append(note)
        return transcripts

    def _run_of(self, samples: Path) -> EvaluationRun:
        for path in files_of_same_run(samples):
            for record in self._records(path):
                if is_results(record.fields):
                    return convert(record.fields["config"], EvaluationRun, record.where)
        return EvaluationRun()

    def _hold(self, record: FileRecord) -> None:
        if (name := str(record.fields["custom_id"])) in self._waiting:
            raise BadInput(f"{record.where}: an earlier request has the same `custom_id`. Audit one batch at a time.")
        self._waiting[name] = record

    def _batch_request(self, result: FileRecord) -> FileRecord:
        name = str(result.fields["custom_id"])
        while name not in self._waiting:
            record = next(self._requests, None)
            if record is None or not _is_batch_request(record.fields):
                raise ValueError("no request has this result's `custom_id`. Give the batch's input file as well")
            self._hold(record)
        return self._waiting.pop(name)

    def _records(self, path: Path) -> Iterator[FileRecord]:
        try:
            with path.open("rb") as file:
                text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")
                for line, value in self._values(path, text):
                    if not isinstance(value, dict):
                        raise BadInput(f"{path}, line {line}: a record must be a JSON object. {_FORMS}.")
                    yield FileRecord(path, line, value)
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}.") from None
        except UnicodeError:
            raise BadInput(f"{path} is not valid text. Save it as UTF-8.") from None

    def _values(self, path: Path, text: io.TextIOWrapper) -> Iterator[tuple[int, Any]]:
        is_first = True
        for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
            if is_first and (line.lstrip().startswith("[") or line.strip() == "{"):
                yield from _values_of_whole(path, "\n" * (number - 1) + line + text.read(MAX_FILE_BYTES))
                return
            if len(line) > MAX_RECORD_CHARACTERS:
                raise BadInput(f"{path}, line {number}: over the limit of {MAX_RECORD_CHARACTERS >> 20} MB a record.")
            try:
                yield from [(number, json.loads(line.encode()))] if line.strip() else []
            except (ValueError, RecursionError) as error:
                if is_first or line.endswith("\n"):
                    raise _not_json(path, number, error) from None
                self.notes.append(
                    f"the record in {path}, line {number} is cut off, as in a log that is still being written"
                )
            is_first = is_first and not line.strip()


def _values_of_whole(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Yield the items of an array, or objects that each take several lines."""
    if len(text) > MAX_FILE_BYTES:
        raise BadInput(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MB for one array. Save it as JSON Lines.")
    is_array = text.lstrip().startswith("[")
    at, line, counted = text.index("[") + 1 if is_array else 0, 1, 0
    while True:
        at = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        if len(text) - at < 4096 and text[at:].strip() == "]" * is_array:
            return
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
            text[counted:at].encode()
        except (ValueError, RecursionError) as error:
            raise _not_json(path, getattr(error, "lineno", line), error) from None
        yield line, value


def _not_json(path: Path, line: int, error: Exception) -> BadInput:
    if isinstance(error, UnicodeError):
        return BadInput(f"{path}, line {line}: not valid UTF-8 text. Save it as UTF-8.")
    reason = getattr(error, "msg", "nested too deeply, or with too long a number")
    return BadInput(f"{path}, line {line}: not valid JSON ({reason.lower()}).")


def _is_batch_request(fields: Body) -> bool:
    return "custom_id" in fields and "body" in fields


def _of_batch(request: FileRecord, result: FileRecord) -> list[Transcript]:
    if not str(request.fields.get("url", "/completions")).endswith("/completions"):
        return [Transcript(where=result.where, request={}, left_out=_OTHER_ROUTE)]
    return _of_pair(request.fields["body"], result.fields["response"], result.where)


def _of_pair(request: Any, response: Any, where: str) -> list[Transcript]:
    """A batch wraps its response with a status, and has none for a request that failed."""
    if isinstance(response, dict) and "status_code" in response:
        is_answered = msgspec.convert(response["status_code"], int, strict=False) == 200
        response = (response.get("body") or response) if is_answered else None
    if isinstance(request, dict) and "input" in request and not request.keys() & {"messages", "prompt"}:
        return [Transcript(where=where, request={}, left_out=_OTHER_ROUTE)]
    return transcripts_of(request, {"error": True} if response is None else response, where)


def _of_conversation(fields: Body, where: str) -> list[Transcript]:
    """Only the last reply is judged, since earlier ones may be examples that somebody wrote."""
    messages = msgspec.convert(fields["messages"], list[Body])
    while messages and messages[-1].get("role") != "assistant":
        messages.pop()
    if len(messages) < 2:
        raise ValueError("`messages` holds no reply of the assistant to judge")
    *earlier, reply = messages
    if isinstance(parts := reply.get("content"), list):
        parts = msgspec.convert(parts, list[_ReplyPart])
        text = "".join(part.text for part in parts)
        if any(part.type not in ("text", "output_text") for part in parts):
            return [Transcript(where=where, request={}, text=text, left_out="the reply has a part that is no text")]
        reply = reply | {"content": text}
    return transcripts_of(fields | {"messages": earlier}, {"choices": [{"message": reply}]}, where)
