"""What every section of the schema shares."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator


class Section(BaseModel):
    """A group of keys. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_lossy_coercion(cls, given: Any, validate: Callable[[Any], Any]) -> Any:
        value = validate(given)
        if isinstance(given, bool) and type(value) in (int, float):
            raise ValueError(f"expected a number, not {str(given).lower()}")
        lists = isinstance(given, list) and isinstance(value, list)
        for before, after in zip(given, value, strict=True) if lists else [(given, value)]:
            if isinstance(before, float) and isinstance(after, str):  # 1.10 has become 1.1 by now
                raise ValueError(f"it was read as the number {before}. Put the text in quotes, as in \"KEY='1.10'\"")
        return value


def _on_off(value: Any) -> Any:
    # YAML reads a bare `on` or `off` as a boolean.
    return ("on" if value else "off") if isinstance(value, bool) else value


Switch = Annotated[Literal["auto", "on", "off"], BeforeValidator(_on_off)]
