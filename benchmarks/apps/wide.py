"""200 workflows with 500 consumers."""

from fanfold import Outputs, Workflow

COUNT = 200


def double(number: int) -> int:
    return 2 * number


def total(last: Outputs[int]) -> int:
    return sum(last)


for _number in range(COUNT):
    _flow = Workflow(f"wide{_number}", input=list[int], owner="benchmarks", respond_within="1h")
    if _number % 2:
        _flow.fanout(over="input", name="first")(double)
    _flow.fanout(over="first" if _number % 2 else "input", name="last")(double)
    _flow.task(total)
    globals()[_flow.name] = _flow
del _flow
