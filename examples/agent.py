"""An agent that looks after a folder, on any OpenAI-compatible endpoint. It asks before it deletes a file.

export OPENAI_API_KEY=...  # and OPENAI_BASE_URL, for another endpoint
fanfold run examples/agent.py --id tidy --input '{"folder": "notes", "task": "Delete the obsolete notes."}'
fanfold waits list  # from another terminal: what it wants to do, and the command that approves it
"""

from pathlib import Path
from typing import Any, Literal

from openai import OpenAI, pydantic_function_tool
from pydantic import BaseModel

from fanfold import History, Workflow, effect, http_client, resource


class Job(BaseModel, extra="forbid"):
    folder: Path
    task: str
    prompt: str = "You look after a folder. Read a file before you delete it."
    model: str = "gpt-4o-mini"


class File(BaseModel):
    name: str


class Call(File):
    id: str
    tool: Literal["read_file", "delete_file"]


class Turn(BaseModel):
    next: str
    calls: list[Call]
    message: Any


TOOLS = [
    pydantic_function_tool(File, name="read_file", description="Read a file."),
    pydantic_function_tool(File, name="delete_file", description="Delete a file for good."),
]

flow = Workflow("agent", input=Job, owner="assistants", respond_within="4h")


@resource
def llm() -> OpenAI:
    return OpenAI(http_client=http_client())


@flow.task()
def files(input: Job) -> list[str]:
    return sorted(path.name for path in input.folder.iterdir() if path.is_file() and not path.is_symlink())


@flow.decision(edges={"safe": "act", "risky": "ask", "done": "answer"}, max_visits=20, timeout="2m")
def think(input: Job, files: list[str], act: History[list[Any]], llm: OpenAI) -> Turn:
    messages = [
        {"role": "system", "content": f"{input.prompt}\nIts files: {files}"},
        {"role": "user", "content": input.task},
        *(message for lap in act for message in lap),
    ]
    reply = llm.chat.completions.create(model=input.model, messages=messages, tools=TOOLS).choices[0].message
    # A call that does not fit raises here, and the retry asks afresh.
    calls = [
        Call(id=call.id, tool=call.function.name, name=File.model_validate_json(call.function.arguments).name)
        for call in reply.tool_calls or []
    ]
    route = "risky" if any(call.tool == "delete_file" for call in calls) else "safe" if calls else "done"
    return Turn(next=route, message=reply.to_dict(), calls=calls)


flow.wait("ask", show=think, edges={"approve": "act", "deny": "act"}, timeout="1d", on_timeout="deny")


@effect(idempotent=True, keep="A person approved it, and the files are gone")
def delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


@flow.task(then=think, effects=[delete])
def act(think: Turn, ask: str | None, files: list[str], input: Job) -> list[Any]:
    """Makes the calls, and gives the messages that this lap adds to the conversation."""
    messages, doomed = [think.message], []
    for call in think.calls:
        path = input.folder.absolute() / call.name
        if call.name not in files:  # so the model cannot reach outside the folder
            said = "There is no such file."
        elif call.tool == "read_file":
            said = path.read_text("utf-8", errors="replace") if path.exists() else "It has been deleted."
        elif ask == "approve":
            doomed.append(path)
            said = "Deleted."
        else:
            said = "The user did not allow it."
        messages.append({"role": "tool", "tool_call_id": call.id, "content": said})
    if doomed:
        delete(doomed)
    return messages


@flow.task()
def answer(think: Turn) -> str:
    return think.message.get("content") or ""
