"""Writes an app as the Python that its author would deploy.

Every value has a `mark`, which is a digest of its node and of the marks that its handler read. Each of its other fields
holds that field's uid and the mark, and `saw` lists the fields that the handler read. So a value tells where it came
from, and a field that was read as its default is missing from `saw`.
"""

from model_based.editing.apps import END, INPUT, TOP

_HEAD = """
from pydantic import BaseModel
from fanfold import END, Context, Outputs, Retry, Workflow, effect
from model_based.editing.meaning import label_for, mark_of

class Answer(BaseModel):
    next: str
    shown: str

class Choice(BaseModel):
    next: str

def each(value):
    return [] if value is None else [value] if isinstance(value, BaseModel | dict) else list(value)

def digested(uid, read):
    saw = sorted({value for _, *found in read for value in found if value})
    return mark_of(uid, [mark for mark, *_ in read]), saw
"""

_EFFECT = """
@effect({options})
def {function}(who: str, about: str, ctx: Context) -> int:
    return outside().make({uid!r}, who, about, ctx.idempotency_key, {style!r}, revision={revision})
"""
_UNDO = """
@{function}.undo
def undo_{function}(result: int) -> None:
    outside().undo(result)
"""
_UPDATE = """
@{function}.update
def update_{function}(about: str, result: int) -> None:
    outside().update(result, about)
"""


def source_of(top):
    nodes = top.all_nodes()
    parts = [_HEAD, _model("Input", ["names: list[str]"], top.input_fields)]
    parts += (_model(node.uid.upper(), ["saw: list[str]"], node.fields) for node in nodes)
    parts += (_effect(effect) for node in nodes for effect in node.effects)
    parts.append(f"{TOP} = Workflow({TOP!r}, input=Input, owner='tests', respond_within='1h')")
    for node in top.nodes:
        if node.steps:
            child, given = top.child(node), node.over.upper()
            parts.append(f"{child.name} = Workflow({child.name!r}, input={given})")
            parts += (_handler(child, step, given) for step in child.nodes)
            parts.append(f"{TOP}.fanout({node.name!r}, run={child.name}, {_options(top, node)})")
        elif node.kind == "wait":
            parts.append(f"{TOP}.wait({node.name!r}, payload=Answer, {_options(top, node)})")
        else:
            parts.append(_handler(top, node, "Input"))
    return "\n".join(parts)


def _model(name, more, fields):
    declared = [f"{field.name}: str" + " = ''" * field.optional for field in fields]
    return "\n    ".join([f"\nclass {name}(BaseModel):", "id: str", "mark: str", *more, *declared])


def _effect(effect):
    options = {"keep": "keep='It cannot be taken back'", "idempotent": "idempotent=True"}.get(effect.style)
    named = effect.declared_name and f"name={effect.declared_name!r}"
    text = _EFFECT + _UNDO * (effect.style != "keep") + _UPDATE * (effect.style == "update")
    return text.format(options=", ".join(filter(None, [options, named])), **vars(effect))


def _name(flow, uid):
    return uid if uid in (INPUT, END) else flow[uid].name


def _options(flow, node):
    targets = (f"{label!r}: {END if uid == END else repr(_name(flow, uid))}" for label, uid in node.edges.items())
    options = {
        "over": node.over and repr(_name(flow, node.over)),
        "show": node.show and repr(_name(flow, node.show)),
        "after": [_name(flow, uid) for uid in node.after],
        "edges": node.edges and f"{{{', '.join(targets)}}}",
        "formerly": node.formerly,
        "key": node.keyed and "'id'",
        "batch": node.batched and 2,
        "effects": node.effects and f"[{', '.join(effect.function for effect in node.effects)}]",
        "retry": node.kind not in ("wait", "children") and "Retry(attempts=2)",
    }
    return ", ".join(f"{name}={value}" for name, value in options.items() if value)


def _parameter(flow, node, uid, input_type):
    if uid == INPUT:
        return f"input: {input_type}"
    source = flow[uid]
    element = "dict" if node.loose or source.steps else uid.upper()
    whole = {"task": element, "list": f"list[{element}]"}.get(source.kind, f"Outputs[{element}]")
    return f"{source.name}: {whole} | None"


def _reading(flow, node, uid, variable):
    """An expression for the mark and the fields of each value that `variable` holds."""
    steps = flow[uid].steps if uid != INPUT else None
    value = f"x.get({steps[-1].name!r}, {{}})" if steps else "x"
    is_dict = steps or (node.loose and uid != INPUT)
    names = ["mark", *(field.name for field in flow.fields_of(uid))]
    found = ", ".join(f"{value}.get({name!r}, '')" if is_dict else f"x.{name}" for name in names)
    return f"*([{found}] for x in each({variable}))"


def _handler(flow, node, input_type):
    parameters = [_parameter(flow, node, uid, input_type) for uid in node.reads]
    read = [_reading(flow, node, uid, _name(flow, uid)) for uid in node.reads]
    who, output = "'all'" if flow.name == TOP else "input.id", node.uid.upper()
    if node.over:
        item = "dict" if node.loose else node.over.upper()
        parameters.insert(0, f"item: list[{item}]" if node.batched else f"item: {item}")
        read.append(_reading(flow, node, node.over, "who"))
        who = "who['id']" if node.loose else "who.id"
    if node.kind == "list":
        read.append("[who]")
        who = "who"

    fields = "".join(f", {field.name}=f'{field.uid}:{{mark}}'" for field in node.fields)
    value = f"{output}(id={who}, mark=mark, saw=saw{fields})"
    if node.kind == "decision":
        output, value = "Choice", f"Choice(next=label_for(mark, {sorted(node.edges)}))"
    body = [f"mark, saw = digested({node.uid!r}, [{', '.join(read)}])"]
    for effect in node.effects:
        key = f", key={who}" if effect.keyed or node.batched else ""
        call = f"{effect.function}({who}, {'mark' if effect.varies else repr('')}{key})"
        body.append(f"outside().got({effect.uid!r}, {who}, {call})")
    body += [f"outside().stumble(revision={node.revision})", f"return {value}"]

    many = "input.names" if node.kind == "list" else "item" if node.batched else None
    decorator = "task" if node.kind == "list" else node.kind
    return "\n".join(
        [
            f"\n@{flow.name}.{decorator}({_options(flow, node)})",
            f"def {node.name}({', '.join(parameters)}) -> {f'list[{output}]' if many else output}:",
            "    def one(who):",
            *(f"        {line}" for line in body),
            f"    return [one(who) for who in {many}]" if many else f"    return one({'item' if node.over else None})",
        ]
    )
