"""Writes a line to `charges.txt` for each charge."""

from fanfold import Workflow, effect

flow = Workflow("pay", input=str, owner="tests", respond_within="1h")


@effect(keep="It is a test")
def charge(who: str) -> None:
    with open("charges.txt", "a") as file:
        print(who, file=file)


@flow.task(effects=[charge])
def pay(input: str) -> None:
    charge(input[:10])
