"""Files -> rows. JSON is read as it is written: merging rows into one schema corrupts tool definitions."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from trainer.data.chat import BadRow
from trainer.errors import UserError

MAX_ROW = 1 << 24  # characters
MAX_DEPTH = 64
TOO_BIG = f"the row is longer than the limit of {MAX_ROW:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
NOT_UTF8 = "the text is not valid UTF-8; save the file as UTF-8"
STRAY_QUOTE = (
    'a cell opens a quote (") that only a later line closes, and the lines between look like rows; if they are, '
    'put that cell in "..." and double its own quote, and if not, save the file as CSV or JSONL'
)
HEADER_SEARCH_LINES = 20

# JSON text that is still to be parsed (by a worker), a parsed row, or why there is no row.
Raw = str | dict[str, Any] | BadRow
# Each with its line number; in Parquet and Arrow files, its row number.
Rows = Iterator[tuple[int, Raw]]
IsHeader = Callable[[list[str]], bool]


class Ambiguous(BadRow):
    """A row that could be several. The cause is followed by the row, as its quotes would have it."""

    def __str__(self) -> str:
        return str(self.args[0])


def _zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstd,
}
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")


def file_format(path: Path) -> str:
    """The suffix that says what a file holds, under any compression."""
    name = Path(path.name.lower())
    return (Path(name.stem) if name.suffix in OPENERS else name).suffix


def read_rows(path: Path, is_header: IsHeader) -> Rows:
    """A file's rows. `is_header` tells a table's header from the titles above it."""
    kind = file_format(path)
    try:
        if kind in (".parquet", ".arrow"):
            from trainer.data.read.arrow import read_arrow

            yield from enumerate(read_arrow(path), 1)
            return
        binary = OPENERS.get(path.suffix.lower(), lambda path: path.open("rb"))(path)
        with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape") as text:
            yield from _table(text, path, is_header) if kind in (".csv", ".tsv") else _json(text, path)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"Cannot read {path}: {error}. Check that the file is whole and readable.") from None


class Number(float):
    """A JSON number that remembers its spelling, for an answer such as 3.10."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Number:
        number = cls(text)
        number.text = text
        return number


_ROW = json.JSONDecoder(parse_float=Number.parse)


def parse_json(text: str) -> Any:
    try:
        return _ROW.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON: {error.msg} (character {error.pos + 1})") from None
    except ValueError:
        raise BadRow("a number has too many digits") from None


def parse_row(raw: Raw) -> dict[str, Any]:
    """A row's columns, once it is known to be within the limits."""
    if isinstance(raw, BadRow):
        raise raw
    row = parse_json(raw) if isinstance(raw, str) else raw
    if not isinstance(row, dict):
        raise BadRow("the row is not a JSON object")
    level, size = list(row.values()), 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
                if not value.isascii() and _SURROGATE.search(value):
                    raise BadRow(NOT_UTF8)
            elif isinstance(value, dict | list):
                below.extend(value.values() if isinstance(value, dict) else value)
        if size > MAX_ROW:
            raise BadRow(TOO_BIG)
        if not (level := below):
            return row
    raise BadRow(TOO_DEEP)


# What undecodable bytes, and JSON escapes of half a character, become.
_SURROGATE = re.compile("[\ud800-\udfff]")


def _refuse_binary(start: str, path: Path) -> None:
    if "\0" in start[:100]:
        raise UserError(f"{path}:1: {NOT_UTF8}.")


def _json(text: IO[str], path: Path) -> Rows:
    lines = enumerate(iter(lambda: text.readline(MAX_ROW + 1), ""), 1)
    number, first = next(((number, line) for number, line in lines if line.strip()), (0, ""))
    _refuse_binary(first, path)
    if file_format(path) == ".json" or first.lstrip().startswith("[") or first.strip() == "{":
        yield from _json_values(first, text, number, path)
        return
    line = first
    while line:
        if len(line) > MAX_ROW and not line.endswith("\n"):
            yield number, BadRow(TOO_BIG)
            while line and not line.endswith("\n"):
                line = text.readline(MAX_ROW)
        elif row := line.strip().removeprefix("\ufeff").removesuffix(","):  # joined files keep their marks
            yield number, row
        number, line = number + 1, text.readline(MAX_ROW + 1)


_GAP = re.compile(r"[\s,]*")


def _json_values(buffer: str, text: IO[str], line: int, path: Path) -> Rows:
    """An array's items, or objects one after another, without holding the file in memory."""
    decoder, at, in_array, ended = json.JSONDecoder(), 0, False, False
    while True:
        start = _GAP.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        try:
            _, end = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            if ended and at == len(buffer) and not in_array:
                return
            if ended or len(buffer) - at > MAX_ROW:
                raise _syntax_error(error, at, line, ended, path) from None
            more = text.read(max(1 << 20, len(buffer) - at))
            buffer, at, ended = buffer[at:] + more, 0, not more
        except RecursionError, ValueError:
            raise UserError(f"{path}:{line}: {TOO_DEEP}, or holds an endless number. Remove it.") from None
        else:
            yield line, buffer[at:end]
            line, at = line + buffer.count("\n", at, end), end


def _syntax_error(error: json.JSONDecodeError, start: int, line: int, ended: bool, path: Path) -> UserError:
    cut_off = error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
    if cut_off and not ended:
        return UserError(f"{path}:{line}: {TOO_BIG}. Split or remove it.")
    line += error.doc.count("\n", start, error.pos)
    cause = "the file ends too early" if cut_off and ended else error.msg
    return UserError(f"{path}:{line}: not valid JSON: {cause}. Fix the file; it cannot be read past there.")


def _table(text: IO[str], path: Path, is_header: IsHeader) -> Rows:
    csv.field_size_limit(MAX_ROW)
    lines = iter(lambda: text.readline(MAX_ROW + 1), "")
    top = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    _refuse_binary("".join(top[:1]), path)
    skipped, delimiter, header = _find_header(top, "\t,;|" if file_format(path) == ".tsv" else ",;\t|", is_header)
    reader = csv.reader(
        itertools.chain(top[skipped:], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=len(header) > 1 and all(name.startswith(" ") for name in header[1:]),
    )
    header = [name.strip() for name in header]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{path}:{skipped}: two columns are called {repeated[0]!r}. Rename one.")
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)) and [cell.strip() for cell in cells] != header:
                row = _table_row(header, cells)
                yield line, Ambiguous(STRAY_QUOTE, row) if delimiter == "\t" and _hides_rows(cells) else row
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}:{line}: {error}. Put a cell that holds quotes or line breaks in "...", '
            "and double each quote inside it."
        ) from None


def _find_header(lines: list[str], delimiters: str, is_header: IsHeader) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its cells."""
    candidates = [
        (number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter), []))
        for number, line in enumerate(lines, 1)
        for delimiter in delimiters
    ]
    widths = {(number, delimiter): sum(map(bool, cells)) for number, delimiter, cells in candidates}

    def is_data(number: int, delimiter: str, cells: list[str]) -> bool:
        """A row of a table with unknown names can have a cell such as `text`. Titles are not as wide as the table."""
        under_rows = number > 1 and all(widths[above, delimiter] >= len(cells) > 1 for above in range(1, number))
        return under_rows and any(is_header([cell]) for cell in cells)

    known = [candidate for candidate in candidates if is_header(candidate[2]) and not is_data(*candidate)]
    # With no known header, the rows are reported with the columns of the first line that has several.
    wide = [candidate for candidate in candidates if len(candidate[2]) > 1]
    return next(iter(known or wide or candidates), (0, ",", []))


def _hides_rows(cells: list[str]) -> bool:
    """Whether each line of a quoted cell is a whole row. Many programs write tabs between cells and quote nothing."""
    lines = [line for line in "\t".join(cells).split("\n") if line]
    indented = any(re.fullmatch(r"\t+[^\t]*", line) for line in lines[1:])  # as code is
    return len(lines) > 1 and not indented and all(line.count("\t") == len(cells) - 1 > 0 for line in lines)


def _table_row(header: list[str], cells: list[str]) -> Raw:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        return BadRow(f"the row has {len(cells)} cells and the header has {len(header)}; check its quotes")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
