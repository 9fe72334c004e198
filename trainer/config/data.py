"""The `data.*` keys."""

import datetime
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from trainer.config.base import Section, Switch
from trainer.utils.text import printable


class Columns(Section):
    """The file's own name for each column that the usual names do not find."""

    messages: str | None = None
    """The conversation. Unset: `messages`, `conversations`, `conversation`."""
    tools: str | None = None
    """Tool definitions. Unset: `tools`, `functions`."""
    system: str | None = None
    """The system prompt. Unset: `system`, `system_prompt`."""
    history: str | None = None
    """Alpaca's earlier turns. Unset: `history`."""
    prompt: str | None = None
    """The user's message. Unset: `prompt`, `instruction`, `question`, `problem`, `query`."""
    input: str | None = None
    """Text added to the prompt after a blank line. Unset: `input`, `context`."""
    reasoning: str | None = None
    """Beside a conversation, read only if named. Unset: `reasoning`, `reasoning_content`, `thinking`."""
    completion: str | None = None
    """Beside a conversation, read only if named. Unset: `completion`, `output`, `response`, `answer`, `solution`."""
    chosen: str | None = None
    """A pair's preferred answer. Unset: `chosen`, `preferred_output`."""
    rejected: str | None = None
    """A pair's other answer. Unset: `rejected`, `non_preferred_output`."""
    text: str | None = None
    """Plain text. Unset: `text`."""
    input_ids: str | None = None
    """Token ids. Unset: `input_ids`."""
    labels: str | None = None
    """Unshifted labels, with -100 where a token is not trained. Unset: `labels`."""
    ignore: list[str] = []
    """What to leave out on purpose: columns, `message.FIELD` and `chat_template_kwargs.ARGUMENT`."""

    @field_validator("ignore", mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def named(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True, exclude={"ignore"})


class Source(Section):
    """One entry of a list in `data.path` or `data.eval_path`. What it leaves unset comes from `data.*`."""

    path: Annotated[str, Field(min_length=1)]
    """A file, folder, glob or hub id."""
    name: str | None = None
    """Its name in logs and metrics. Unset: the file's."""
    weight: PositiveFloat = 1.0
    """How often each record is used in an epoch. With 0.25, each epoch takes another quarter."""
    subset: str | None = None
    """Replaces `data.subset`."""
    split: str | None = None
    """Replaces `data.split`."""
    revision: str | None = None
    """Replaces `data.revision`."""
    limit: PositiveInt | None = None
    """Replaces `data.limit`."""
    columns: Columns = Columns()
    """Replaces the names in `data.columns`; the two `ignore` lists add up."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        """Its name in logs and metrics."""
        return printable(self.name or PurePath(self.path).name.split(".")[0] or "data")


Paths = Annotated[list[Source], Field(min_length=1)] | Annotated[str, Field(min_length=1)] | None


class DataConfig(Section):
    path: Paths = None
    """Training data: a file, folder, glob or hub id, or a list of sources to mix."""
    subset: str | None = None
    """The data set's configuration name."""
    split: str | None = None
    """Unset: `train`, or the only split."""
    revision: str | None = None
    """A hub data set's branch, tag or commit."""
    limit: PositiveInt | None = None
    """Take only the first N rows, and download only the files that hold them."""
    columns: Columns = Columns()
    eval_path: Paths = None
    """Evaluation data, in the same forms. If it equals `data.path`, it has the same subset and revision."""
    eval_split: str | None = None
    """A split of `data.eval_path`, else of `data.path`. Unset: the former's `validation`, `test` or only split."""
    eval_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of records to hold out if neither of those is set. It takes whole prompts, whatever the seed."""
    max_length: int = Field(default=16384, ge=2)
    """The longest sample, in tokens. Longer turns are dropped, never truncated; plain text is split."""
    max_dropped_fraction: float = Field(default=0.1, ge=0, le=1)
    """The run stops if a source would lose more than this share of its targets to `data.max_length`."""
    skip_bad_rows: bool = False
    """Leave bad rows out instead of stopping."""
    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Train every assistant turn, only the last one, or every token."""
    thinking: Switch = "auto"
    """The template's thinking switch. `auto`: on exactly for turns with reasoning."""
    shuffle: bool = True
    """Reshuffle each epoch, from `train.seed`; `false` keeps file order."""
    group_by_prompt: bool = False
    """Keep records with the same prompt in the same step, so that rollouts share it."""
    renderer: Literal["chat_template", "role_colon"] = "chat_template"
    """`role_colon` writes `User: ...` and `Assistant: ...`, for base models with no chat template."""
    chat_template: str | None = None
    """A Jinja file, or JSON with a `chat_template`. Unset: the tokenizer's template, else the processor's."""
    template_args: dict[str, Any] = {}
    """Variables for the template, as in `+data.template_args.reasoning_effort=high`."""
    add_tokens: list[Annotated[str, Field(min_length=1)]] = []
    """New tokens, such as `["<plan>"]`. They take the embeddings' spare rows, and go into the export."""
    date: str | None = None
    """YYYY-MM-DD, for templates that print the date. Unset: the run's first day."""
    legacy_reading: bool = False
    """Read rows as version 0.1.0 did. A run from that version sets it on resuming, to keep its tokens."""

    @field_validator("date")
    @classmethod
    def _check_date(cls, value: str | None) -> str | None:
        try:
            return value and datetime.date.fromisoformat(value).isoformat()
        except ValueError:
            raise ValueError(f"'{value}' is not a date. Write it as YYYY-MM-DD") from None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        labels = [source.label for source in self.train_sources]
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f"two sources in data.path are called '{repeated[0]}'. Give each its own `name`")
        for key in ("subset", "split", "revision", "limit"):
            value = getattr(self, key)
            if value and self.path and all(getattr(source, key) != value for source in self.train_sources):
                raise ValueError(f"{key}={value} has no effect, as each entry of data.path has its own. Change those")
        return self

    @property
    def train_sources(self) -> list[Source]:
        return self._sources(self.path, {"split", "limit", "subset", "revision"})

    @property
    def eval_sources(self) -> list[Source]:
        if self.eval_split and self.eval_path is None:
            sources = self._sources(self.path, {"subset", "revision"})
            return [source.model_copy(update={"split": self.eval_split}) for source in sources]
        # A subset and a revision belong to one data set, so only its other splits take them.
        same = self.eval_path == self.path
        return self._sources(self.eval_path, {"subset", "revision"} if same else set(), split=self.eval_split)

    def _sources(self, paths: Paths, inherited: set[str], **defaults: Any) -> list[Source]:
        defaults |= self.model_dump(include=inherited | {"columns"})
        entries = [Source(path=paths)] if isinstance(paths, str) else paths or []
        sources = [Source(**(defaults | entry.model_dump(exclude_defaults=True))) for entry in entries]
        for source, entry in zip(sources, entries, strict=True):
            # Ignoring a column does not cost an entry the names in data.columns, nor the other way round.
            ignore = list(dict.fromkeys(self.columns.ignore + entry.columns.ignore))
            source.columns = Columns(**(entry.columns.named or self.columns.named), ignore=ignore)
        return sources
