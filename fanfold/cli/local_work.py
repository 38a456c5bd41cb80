"""A client for the commands that start work. On the local servers with no services running, it does that work too."""

import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

from fanfold.cli.connection import CommandClient, remembered_app
from fanfold.cli.following import as_it_is, finish_before_refresh, pause_interrupted, see_batches_out, watch
from fanfold.cli.projections import say_projection
from fanfold.cli.terminal import say, write, write_json
from fanfold.client.completion import RunFailed
from fanfold.environment import owned_locally
from fanfold.presentation.formats import duration_text
from fanfold.presentation.messages import error_text
from fanfold.queries.runs import RunView
from fanfold.queries.usage import usage_text
from fanfold.services.stack import ServiceStack
from fanfold_schemas.errors import FanfoldError, NotFound


class WorkingClient(CommandClient):
    """Call `prepare` before the action, and `see_through` after it."""

    def __init__(self) -> None:
        super().__init__()
        self._exits = ExitStack()
        self._serving: tuple[ServiceStack, str] | None = None
        self._unfinished: dict[str, None] = {}

    def prepare(self, run_ids: Sequence[str]) -> None:
        """Serve these runs' app if nobody else does. That deploys it, so the action meets the code as it is now."""
        apps = set(map(self._app_of, run_ids)) if self.is_local and self.group_is_empty() else set()
        if len(apps) != 1 or (found := apps.pop()) is None or not Path(found[0]).is_dir():
            self.start()
            return
        folder, app = found
        self._exits.enter_context(chdir(folder))  # the app's own paths are relative to it
        if (file := app.partition(":")[0]).endswith(".py") and not Path(file).exists():
            self._exits.close()
            self.start()
            return
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        backend = self.backend
        stack = ServiceStack(app, owned_locally(backend.settings, backend.database), backend.own_code, as_trial=False)
        self._serving = self._exits.enter_context(stack), app

    def _app_of(self, run_id: str) -> tuple[str, str] | None:
        with suppress(NotFound):
            view = as_it_is(self, run_id)
            top = as_it_is(self, view.root) if view.root else view
            return remembered_app(self.backend.settings, top.workflow, top.id)
        return None

    def finish_before_refresh(self, run_id: str) -> None:
        if self._serving:
            self._unfinished = {run_id: None}
            finish_before_refresh(self, *self._serving, run_id)

    def see_through(self, generations: Mapping[str, int | None]) -> list[RunView]:
        """Follow these runs until they end or block, if this client serves them. Raises if one has not succeeded."""
        if self._serving is None:
            self.say_how_to_continue(list(generations))
            return []
        for run_id in (
            paused := [each for each in generations if self.get(each, generations[each]).status == "paused"]
        ):
            say(f"{run_id} is paused. To continue it: {self.how_to_continue(run_id)}")
        generations = {run_id: number for run_id, number in generations.items() if run_id not in paused}
        self._unfinished = dict.fromkeys(generations)
        views = [self._follow(*self._serving, run_id, number) for run_id, number in generations.items()]
        if stopped := [error_text(RunFailed(view)) for view in views if view.status != "succeeded"]:
            raise FanfoldError("\n".join(stopped[:10]))
        return views

    def announce_and_see_through(self, run_id: str, generation: int, json: bool) -> None:
        started = {"run_id": run_id, "generation": generation}
        write_json(started) if json else write(f"{run_id}: started generation {generation}.")
        self.see_through({run_id: generation})

    def _follow(self, stack: ServiceStack, app: str, run_id: str, generation: int | None) -> RunView:
        began = time.monotonic()
        view = watch(self, stack, app, run_id, generation)
        if view.root and not view.shadow and view.status == "succeeded":
            watch(self, stack, app, view.root, None)  # which may now be able to go on
        view = see_batches_out(self, stack, view, self.backend.settings.worker_timeout)
        del self._unfinished[run_id]
        say_projection(self, view)
        if view.status == "succeeded":
            used = f": {usage_text(view.usage)}" if view.usage.calls else ""
            say(f"{run_id}: generation {view.generation} succeeded in {duration_text(time.monotonic() - began)}{used}.")
        return view

    def stop_unfinished(self) -> None:
        for run_id in self._unfinished:
            pause_interrupted(self.backend.settings, run_id)
        for run_id in list(self._unfinished)[:5]:
            say(f"Stopped. Nothing is lost. To continue: {self.how_to_continue(run_id)}")

    def close(self) -> None:
        self._exits.close()
        super().close()


@contextmanager
def working_client() -> Iterator[WorkingClient]:
    with WorkingClient() as client:
        try:
            yield client
        except KeyboardInterrupt:
            client.stop_unfinished()
            sys.exit(130)
