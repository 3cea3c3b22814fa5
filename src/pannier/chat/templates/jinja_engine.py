"""Jinja as the transformers library sets it up, sandboxed and under a budget."""

import datetime
import functools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pannier.chat.templates import jinja_costs
from pannier.chat.templates.budget import budget, charge, check_source, metered, weight
from pannier.core.errors import BadRequestError


class JinjaProgram:
    """A compiled Jinja template."""

    def __init__(self, source: str) -> None:
        check_source(source)
        environment = _environment()
        try:
            # Compiling evaluates constant expressions.
            with metered(source):
                tree = _Instrument().visit(environment.parse(source))
                self._template = environment.from_string(tree.set_environment(environment))
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise _failure("is not valid", error) from None

    def run(self, variables: dict[str, Any]) -> str:
        try:
            with metered(variables):
                return self._template.render(variables)
        except BadRequestError:
            raise
        except Exception as error:  # A template can provoke any of Python's errors.
            raise _failure("cannot render this conversation", error) from None


def _failure(what: str, error: Exception) -> BadRequestError:
    cause = " ".join(str(error).split())[:300]
    return BadRequestError(
        f"the model's chat template {what} ({cause}); a TEMPLATE in a Modelfile replaces it"
    )


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of the template, and of each macro and block."""
        kept, length, current = [], 0, budget()
        for piece in pieces:
            length += len(piece)
            current.expect(length)
            kept.append(piece)
        current.spend(length)
        return "".join(kept)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, str | int | float | dict) and callable(value):
            return attr in jinja_costs.METHODS
        return super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        wrapped = super().wrap_str_format(value)
        return wrapped and functools.partial(_bounded, "str.format", value.__self__, wrapped)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        jinja_costs.expect_operator(operator, left, right)
        return _charged(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget().step()
        if isinstance(function, LoopContext):
            args = (_stepping(args[0]),)
        if isinstance(text := getattr(function, "__self__", None), str):
            args = tuple(map(_unrolled, args))
            jinja_costs.expect_call(f"str.{function.__name__}", text, args, kwargs)
        return _charged(super().call(context, function, *args, **kwargs))

    def call_test(self, *args: Any, **kwargs: Any) -> Any:
        budget().step()
        return super().call_test(*args, **kwargs)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        # Namespaces can hold each other many times over, which no budget sees until printed.
        return "<Namespace>"


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training and changes nothing in a prompt."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Instrument(NodeTransformer):
    """Routes through the budget what the sandbox has no hook for."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        match node:
            case nodes.For():
                node.iter = _through("<stepping>", node.iter)
            case nodes.Block():
                node.body.insert(0, nodes.ExprStmt(_through("<charged>", nodes.Const(""))))
            case nodes.Concat():
                return _through("<concatenated>", nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _through("<charged>", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _through("<copied>", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _stepping(items: Iterable[Any]) -> Iterator[Any]:
    current = budget()
    for item in items:
        current.step()
        yield item


def _charged(value: Any) -> Any:
    charge(value)
    return value


def _copied(value: Any) -> Any:
    budget().spend(len(value))
    return value


def _concatenated(values: list[Any]) -> str:
    charge(values)
    return "".join(map(str, values))


def _unrolled(value: Any) -> Any:
    """A generator has no size to ask about, so it becomes a list."""
    return list(_stepping(value)) if isinstance(value, Iterator) else value


def _bounded(name: str, subject: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    jinja_costs.expect_call(name, subject, args, kwargs)
    return function(*args, **kwargs)


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters take the environment or a context before their subject.
    at = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def apply(*args: Any, **kwargs: Any) -> Any:
        subject, rest = _unrolled(args[at]), args[at + 1 :]
        jinja_costs.expect_call(name, subject, rest, kwargs)
        result = function(*args[:at], subject, *rest, **kwargs)
        if result is subject:
            return result
        if isinstance(result, Iterator):
            return _charging(result)
        return _charged(result)

    return apply


def _charging(items: Iterator[Any]) -> Iterator[Any]:
    total, current = 0, budget()
    for item in items:
        total += weight(item, current.value_chars)
        current.expect(total)
        current.step()
        yield item


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    jinja_costs.expect_json(value, indent, separators)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: object) -> NoReturn:
    cause = " ".join(str(message).split())[:300]
    raise BadRequestError(f"the model's chat template refuses this conversation: {cause}")


def _strftime_now(layout: str) -> str:
    jinja_costs.expect_call("format", layout, (), {})
    return datetime.datetime.now().strftime(layout)


@functools.cache
def _environment() -> _Sandbox:
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,
        extensions=["jinja2.ext.loopcontrols", _GenerationTag],
    )
    filters = {name: environment.filters[name] for name in jinja_costs.FILTERS}
    filters["tojson"] = _to_json
    environment.filters = {name: _bounded_filter(name, f) for name, f in filters.items()}
    environment.filters |= {
        "<stepping>": _stepping,
        "<charged>": _charged,
        "<copied>": _copied,
        "<concatenated>": _concatenated,
    }
    del environment.globals["lipsum"]
    environment.globals.update(
        namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
    )
    return environment
