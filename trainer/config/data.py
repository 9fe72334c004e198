"""The `data.*` keys."""

import datetime
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from trainer.config.base import Section, Switch
from trainer.utils.terminal import printable


class Columns(Section):
    """The file's own name for each column that the usual names do not find."""

    messages: str | None = None
    tools: str | None = None
    system: str | None = None
    history: str | None = None
    prompt: str | None = None
    input: str | None = None
    reasoning: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    text: str | None = None
    input_ids: str | None = None
    labels: str | None = None
    ignore: list[str] = []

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
    name: str | None = None
    weight: PositiveFloat = 1.0
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    limit: PositiveInt | None = None
    columns: Columns = Columns()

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
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    limit: PositiveInt | None = None
    columns: Columns = Columns()
    eval_path: Paths = None
    eval_split: str | None = None
    eval_fraction: float = Field(default=0.0, ge=0, lt=1)
    max_length: int = Field(default=16384, ge=2)
    max_dropped_fraction: float = Field(default=0.1, ge=0, le=1)
    skip_bad_rows: bool = False
    train_on: Literal["assistant", "last", "all"] = "assistant"
    thinking: Switch = "auto"
    shuffle: bool = True
    group_by_prompt: bool = False
    renderer: Literal["chat_template", "role_colon"] = "chat_template"
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    add_tokens: list[Annotated[str, Field(min_length=1)]] = []
    date: str | None = None
    legacy_reading: bool = False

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
