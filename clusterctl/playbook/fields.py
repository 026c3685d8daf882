"""The base model and the field types of the playbook language."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError

from clusterctl.model.errors import suggest
from clusterctl.model.units import parse_bandwidth, parse_cpulist, parse_duration, parse_size
from clusterctl.playbook.templates import as_text

# What Ansible and CI files call our keys.
_ELSEWHERE = {
    "tasks": "steps",
    "block": "steps",
    "command": "run",
    "cmd": "run",
    "include_tasks": "include",
    "import_tasks": "include",
    "serial": "parallel",
    "chdir": "cwd",
    "environment": "env",
    "ignore_errors": "keep_going",
    "loop": "matrix",
    "with_items": "matrix",
    "if": "when",
}


def suggest_key(key: str, known: Sequence[str]) -> str:
    return suggest(_ELSEWHERE[key] if _ELSEWHERE.get(key) in known else key, known)


class Spec(BaseModel):
    """A mapping in a playbook."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data:
                if key not in known:
                    context = {"key": key, "hint": suggest_key(str(key), known)}
                    raise PydanticCustomError("unknown_key", "unknown key '{key}'", context)
        return data


def _text(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        raise ValueError(
            "expected text, not a list or a mapping; quote it, or join a list with `| join(',')`"
        )
    text = as_text(value)
    if "\0" in text:
        raise ValueError("text cannot hold a NUL character")
    return text


def parsed(parse: Callable[[str], Any]) -> BeforeValidator:
    """Read a scalar's text with `parse`, which raises ValueError."""

    def validate(value: Any) -> Any:
        whole = isinstance(value, float) and value.is_integer()  # a template's 8 / 2 is 4.0
        return parse(_text(int(value) if whole else value))

    return BeforeValidator(validate)


def _whole(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _numbers(value: Any) -> tuple[int, ...]:
    numbers = parse_cpulist(",".join(map(_text, listed(value))))
    if not numbers:
        raise ValueError("the list is empty")
    return numbers


def listed(value: Any) -> list[Any]:
    """One value or a list of them as a list. A list inside it, as a lone template can give, is spliced in."""
    items = value if isinstance(value, list | tuple) else [value]
    return [each for item in items for each in (item if isinstance(item, list | tuple) else [item])]


def _words(value: Any) -> list[Any]:
    if isinstance(value, str):
        raise PydanticCustomError("words_type", "expected a list of words")
    return listed(value) if isinstance(value, list | tuple) else value


def _some(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words or not words[0]:
        raise ValueError("the command is empty")
    return words


class NestedSteps:
    """Marks a field that holds steps, which are rendered when they are planned and not before."""


STEP_LIST = "x-steps"  # stands for the step schema until the whole schema is put together

_SCALAR: dict[str, Any] = {"type": ["string", "number", "boolean"]}
_NUMBER_OR_TEXT: dict[str, Any] = {"type": ["string", "number"]}
_ONE_OR_MANY: dict[str, Any] = {"anyOf": [_SCALAR, {"type": "array", "items": _SCALAR}]}

Text = Annotated[str, BeforeValidator(_text), WithJsonSchema(_SCALAR | {"title": "text"})]
Texts = Annotated[
    tuple[Text, ...], BeforeValidator(listed), WithJsonSchema(_ONE_OR_MANY | {"title": "text or list"})
]
Words = Annotated[tuple[Text, ...], BeforeValidator(_words)]
Argv = Annotated[Words, AfterValidator(_some)]
Whole = Annotated[int, BeforeValidator(_whole)]
Size = Annotated[int, parsed(parse_size), WithJsonSchema(_NUMBER_OR_TEXT | {"title": "size"})]
Duration = Annotated[float, parsed(parse_duration), WithJsonSchema(_NUMBER_OR_TEXT | {"title": "duration"})]
Bandwidth = Annotated[
    float, parsed(parse_bandwidth), WithJsonSchema({"type": "string", "title": "bandwidth"})
]
CpuList = Annotated[
    tuple[int, ...], BeforeValidator(_numbers), WithJsonSchema(_ONE_OR_MANY | {"title": "ranges"})
]
Steps = Annotated[
    list[Any], NestedSteps, WithJsonSchema({"type": "array", "title": "steps", STEP_LIST: True})
]
