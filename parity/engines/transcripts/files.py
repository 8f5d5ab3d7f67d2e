"""Reading transcripts from the files that people have, a record at a time."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from parity.engines.transcripts.transcript import Body, Transcript, transcripts_of
from parity.errors import BadInput, EngineFailure
from parity.store.host.files import MAX_FILE_BYTES

MAX_RECORD_CHARACTERS = 64 << 20
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_FORMS = (
    "A record needs `request` and `response`, or `messages` that end with the assistant's, or the fields of an OpenAI "
    "batch file or of lm-evaluation-harness's samples"
)


class FileRecord(NamedTuple):
    where: str
    fields: Body


class TranscriptFiles:
    """Yields the transcripts of some files in order. A broken record raises BadInput, which names its place."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = list(dict.fromkeys(paths))
        self.notes: list[str] = []
        """What a reader of the result should know about the files, once they have been read."""

    def __iter__(self) -> Iterator[Transcript]:
        self.notes = []
        self._first_filter: dict[str, Any] = {}
        self._waiting: dict[str, Body] = {}
        self._requests: Iterator[FileRecord] = iter(())
        others = []
        for path in self._paths:
            records = self._records(path)
            if (first := next(records, None)) is None:
                raise BadInput(f"{path} holds no record.")
            if _is_batch_request(first.fields):
                self._requests = chain(self._requests, [first], records)
            else:
                others.append((path, chain([first], records)))
        for path, records in others:
            for record in records:
                yield from self._transcripts(path, record)
        for record in self._requests:  # a file that begins with a batch's requests may also hold its results
            yield from self._transcripts(Path(), record)
        if self._waiting:
            self.notes.append(f"{len(self._waiting):,} of the batch's requests have no result in these files")

    def _transcripts(self, path: Path, record: FileRecord) -> list[Transcript]:
        where, fields = record
        try:
            if _is_batch_request(fields):
                self._hold(record)
                return []
            if "request" in fields and fields.keys() & {"response", "chunks"}:
                return _of_pair(fields["request"], fields.get("chunks") or fields.get("response"), where)
            if "custom_id" in fields:
                return _of_pair(self._batch_request(record), fields.get("response"), where)
            if "arguments" in fields and "resps" in fields:
                # The harness writes each sample again for each filter of its task.
                is_copy = self._first_filter.setdefault(str(path), fields.get("filter")) != fields.get("filter")
                return [] if is_copy else list(_of_evaluation(fields, where))
            if "messages" in fields:
                return _of_conversation(fields, where)
        except (ValueError, msgspec.ValidationError, EngineFailure, RecursionError) as error:
            raise BadInput(f"{where}: {str(error)[:1].lower()}{str(error)[1:].rstrip('.')}.") from None
        raise BadInput(f"{where}: this is no transcript. {_FORMS}.")

    def _hold(self, record: FileRecord) -> None:
        if (name := str(record.fields["custom_id"])) in self._waiting:
            raise BadInput(f"{record.where}: an earlier request has the same `custom_id`. Audit one batch at a time.")
        self._waiting[name] = record.fields["body"]

    def _batch_request(self, result: FileRecord) -> Body:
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
                    yield FileRecord(f"{path}, line {line}", value)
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
                self.notes.append(f"{path}, line {number} is cut off, as in a log that is still being written")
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
    return BadInput(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', 'nested too deeply').lower()}).")


def _is_batch_request(fields: Body) -> bool:
    return "custom_id" in fields and "body" in fields


def _of_pair(request: Any, response: Any, where: str) -> list[Transcript]:
    """A batch wraps its response with a status, and has none for a request that failed."""
    if isinstance(response, dict) and "status_code" in response:
        response = response.get("body") if response["status_code"] == 200 else None
    if isinstance(request, dict) and "input" in request and not request.keys() & {"messages", "prompt"}:
        return [Transcript(where=where, request={}, left_out="the request is for neither chat nor a completion")]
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
        texts = (part.get("text", "") for part in msgspec.convert(parts, list[dict[str, str]]))
        reply = reply | {"content": "".join(texts)}
    return transcripts_of(fields | {"messages": earlier}, {"choices": [{"message": reply}]}, where)


def _of_evaluation(fields: Body, where: str) -> Iterator[Transcript]:
    arguments = fields["arguments"]
    if isinstance(arguments, dict):
        arguments = [list(each.values()) for each in msgspec.convert(arguments, dict[str, Body]).values()]
    answers = msgspec.convert(fields["resps"], list[list[Any]])
    for (context, *more), texts in zip(msgspec.convert(arguments, list[list[Any]]), answers, strict=True):
        if not (more and isinstance(settings := more[0], dict)):
            yield Transcript(where=where, request={}, left_out="the task scores given answers, and generates none")
            continue
        if isinstance(context, list) and len(context) == 1 and isinstance(context[0], str):
            context = json.loads(context[0])  # a conversation for a chat API
        request = settings | {"prompt" if isinstance(context, str) else "messages": context}
        request |= {"stop": settings.get("until"), "n": len(texts) or 1}
        if settings.get("do_sample") is False or not settings.keys() & {"do_sample", "temperature"}:
            request["temperature"] = 0
        choices = [{"index": index, "text": text} for index, text in enumerate(texts)]
        yield from transcripts_of(request, {"choices": choices}, where)
