"""Compiles a subscriber to a workflow of one task, whose input is the record."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import NoneType
from typing import Any

from fanfold.workflow import type_schemas
from fanfold.workflow.compiler import compile_workflow, node_named
from fanfold.workflow.consumer import Consumer, Subscriber
from fanfold.workflow.contracts import read_schema
from fanfold.workflow.declaration import CONTEXT, Node, Workflow
from fanfold.workflow.refusals import errors_about
from fanfold.workflow.signatures import yields
from fanfold.workflow.sources import Events
from fanfold_consumers.api.event import Event, event_of
from fanfold_consumers.api.outputs import Outputs
from fanfold_consumers.app import Handler, Subscription
from fanfold_schemas.errors import WorkflowError
from fanfold_schemas.graph import INPUT, GraphSpec


def compile_subscriber(
    consumer: Consumer, node: str, subscriber: Subscriber
) -> tuple[Subscription, GraphSpec, list[Handler]]:
    with errors_about(f"Consumer {consumer.name!r}, subscriber {node!r}"):
        flow = Workflow(f"{consumer.name}.{node}")
        formerly = subscriber.options.get("formerly")
        if formerly and subscriber.options.get("new"):
            raise WorkflowError("It has both formerly= and new=True. Keep one.")
        options = {**subscriber.options, "formerly": (formerly.rpartition(".")[2],) if formerly else ()}
        flow.add(Node(node, "task", options, _handler(subscriber), subscriber.scope))
        source, latest = subscriber.source, subscriber.options.get("start") == "latest"
        if isinstance(source, Events):
            workflow = source.workflow if isinstance(source.workflow, str) else source.workflow.name
            subscription = Subscription(flow.name, consumer.name, workflow, "", source.types, _node(source), latest)
        else:
            subscription = Subscription(flow.name, consumer.name, topic=source, latest=latest)
    subscription = replace(subscription, formerly=formerly, is_new=subscriber.options.get("new", False))
    graph, handlers = compile_workflow(flow, {}, consumer.name)
    if isinstance(source, Events):
        event = subscriber.scope.resolve(
            next(iter(inspect.signature(subscriber.function).parameters.values())).annotation
        )
        graph = replace(graph, nodes=(replace(graph.nodes[0], item_schema=read_schema(type_schemas.element(event))),))
    return subscription, graph, handlers


def _node(source: Events) -> str | None:
    flow = source.workflow
    if source.node is None:
        return None
    if not isinstance(flow, Workflow):
        if not isinstance(source.node, str):
            raise WorkflowError("With a workflow's name, node= must be a name too.")
        return source.node
    name = node_named(flow, "node=", source.node)
    if source.types == ("item.succeeded",) and flow.nodes[name].kind not in ("fanout", "children"):
        raise WorkflowError(f"{name!r} is not a fan-out, so it has no 'item.succeeded'. Use 'node.succeeded'.")
    return name


def _handler(subscriber: Subscriber) -> Callable[..., Any]:
    """The subscriber's function, taking its first parameter as `input`."""
    function, declared = subscriber.function, inspect.signature(subscriber.function)
    first, others = next(iter(declared.parameters.values()), None), list(declared.parameters.values())[1:]
    if first is None or first.name == CONTEXT or first.kind is not first.POSITIONAL_OR_KEYWORD:
        raise WorkflowError("A subscriber's first parameter receives the event or the record. Add one.")
    if any(other.name == INPUT for other in others):
        raise WorkflowError("A subscriber has no `input` but its first parameter. Remove that one.")
    if yields(function):
        raise WorkflowError("A subscriber cannot yield. To pass values on, use ctx.emit or ctx.trigger.")
    annotation = subscriber.scope.resolve(first.annotation)
    convert: Callable[[Any], Any] = lambda record: record  # noqa: E731
    if isinstance(subscriber.source, Events):
        convert, annotation = _event_reader(first.name, annotation), dict[str, Any]
    elif type_schemas.origin(annotation) is Event:
        raise WorkflowError(f"An Event comes from flow.events(...). Annotate {first.name!r} with the records' type.")

    def deliver(input: Any, **rest: Any) -> Any:
        return function(convert(input), **rest)

    async def deliver_async(input: Any, **rest: Any) -> Any:
        return await function(convert(input), **rest)

    handler: Any = deliver_async if inspect.iscoroutinefunction(function) else deliver
    handler.__signature__ = declared.replace(parameters=[first.replace(name=INPUT, annotation=annotation), *others])
    return handler  # type: ignore[no-any-return]


def _event_reader(name: str, annotation: Any) -> Callable[[Any], Event[Any]]:
    if annotation is not Any and type_schemas.origin(annotation) is not Event:
        raise WorkflowError(f"{name!r} receives an event. Annotate it as fanfold.Event, or Event[PayloadType].")
    payload = type_schemas.element(annotation)
    present = type_schemas.without(payload, NoneType)[0]
    streamed = type_schemas.origin(present) is Outputs
    codec = type_schemas.codec_for(type_schemas.element(present) if streamed else payload)
    return partial(event_of, codec=codec, streamed=streamed)
