"""`gangflow rerun` and `gangflow resume`, which start a run again from its record."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import click
from click.core import ParameterSource

from gangflow.cli import flow_file
from gangflow.cli.run import run_command, script_of
from gangflow.cli.running import run_in_terminal
from gangflow.cli.script import run_of
from gangflow.cli.shared import F, examples, runs_like, store_options
from gangflow.cli.terminal.display import Terminal
from gangflow.core import main_file
from gangflow.core.records import LaunchRecord
from gangflow.core.script import Script
from gangflow.core.settings import Settings
from gangflow.exception import GangflowError
from gangflow.flow.options import parse_spec
from gangflow.kube.login.prompts import can_read_terminal
from gangflow.runner.again import recalling
from gangflow.runner.again import script as recorded_script
from gangflow.runner.again.recalling import Question
from gangflow.runner.again.workplace import Workplace
from gangflow.runner.api import Origin
from gangflow.runner.script.resume import Repeated
from gangflow.runner.script.run import ScriptRun
from gangflow.store import lease, lookup, tags
from gangflow.store.commands import on_run
from gangflow.store.location import kind_of, locate, open_checked
from gangflow.store.runs import RunRecords

if TYPE_CHECKING:
    from gangflow.runner.sweep.run import SweepRun

# The options of `gangflow run` that these commands take too, by the kinds of run that have them.
_OF_ALL = ("specs", "tags", "debug")
_OF_FLOWS = (*_OF_ALL, "hold", "quiet", "shown_ranks", "pdb", "keep_warm")
_CHANGING = ("nodes", "nproc_per_node", "spares", "retries", "timeout", "stall_timeout", "hold")
_OF_SCRIPTS = (*_OF_FLOWS, *_CHANGING, "env", "secrets")
_OF_SWEEPS = (*_OF_SCRIPTS, "max_workers")
_TAKEN = {"script": _OF_SCRIPTS, "sweep": _OF_SWEEPS, "flow": _OF_FLOWS, "manifest": (*_OF_ALL, "replace")}
_OF_RUN = [option for option in run_command.params if option.name in (*_OF_SWEEPS, "replace")]
# A flow's options, before its command and after it.
_BEFORE = (
    "datastore", "datastore_root", "package_suffixes", "include", "exclude", "branch", "production", "environment",
    "local", "quiet",
)  # fmt: skip
_AFTER = ("decospecs", "tag", "namespace", "max_workers", "max_splits", "hold", "detach", "ranks")
_FLOW_FLAGS = {"max_splits": "--max-num-splits", "decospecs": "--with"}


def _options(function: F) -> F:
    for add in (
        store_options,
        click.option(
            "--detach/--no-detach", default=None, help="Run with no launcher here. By default, as the run did."
        ),
        click.option("--include", multiple=True, metavar="PATH", help="Link a file or a folder into the stored code."),
        click.option("--here/--stored", "is_here", default=None, help="Run the files here, or the run's stored code."),
    ):
        function = add(function)
    return function


@click.command(
    params=list(_OF_RUN), epilog=examples("gangflow rerun train", "gangflow rerun train/1798202004243840 -- --lr 0.01")
)
@click.argument("run", shell_complete=runs_like)
@click.argument("arguments", nargs=-1, metavar="[-- MORE ARGUMENTS]")
@_options
@click.pass_context
def rerun(context: click.Context, /, run: str, arguments: tuple[str, ...], **given: Any) -> None:
    """Run a run's stored code again, from the start, in a new folder.

    It has the run's options, but for those that you give. More arguments go to the script, or set a flow's parameters.
    """
    Again(context, run, given, is_resumed=False).start(arguments)


@click.command(
    params=list(_OF_RUN), epilog=examples("gangflow resume train", "gangflow resume Train/1798202004243840 --stored")
)
@click.argument("run", shell_complete=runs_like)
@_options
@click.pass_context
def resume(context: click.Context, /, run: str, **given: Any) -> None:
    """Go on from a run that failed, was stopped or lost its launcher.

    In the run's own folder it runs your present files, and anywhere else its stored code. It has the run's options, but
    for those that you give.
    """
    Again(context, run, given, is_resumed=True).start(())


class Again:
    """One `rerun` or `resume`. Making one finds the run, and checks all that needs no answer and no files."""

    def __init__(self, context: click.Context, spec: str, given: dict[str, Any], is_resumed: bool) -> None:
        self._given = given
        self._is_resumed = is_resumed
        settings = Settings.load()
        self._address = locate(settings, given["datastore"], given["datastore_root"])
        self._records = records = lookup.own_run(open_checked(self._address), spec, settings.user())
        self._run = records.run()
        kind = self._run["kind"]
        if is_resumed and kind == "manifest":
            raise GangflowError(f"Run {records} is a manifest, which has no state. Use {on_run(records, 'rerun')}.")
        self._launch = recalling.launch_of(records, self._run)
        self._is_supervised = bool(self._launch["options"].get("supervise"))
        self._typed = [
            it for it in _OF_RUN if context.get_parameter_source(str(it.name)) is ParameterSource.COMMANDLINE
        ]
        for option in self._typed:
            if option.name not in _TAKEN[kind]:
                raise GangflowError(f"Run {records} is a {kind}, which takes no {option.opts[0]}. Leave it out.")
            if self._is_supervised and option.name in ("nodes", "nproc_per_node", "keep_warm"):
                raise GangflowError(f"Run {records} is a supervised manifest, which takes no {option.opts[0]}.")
        self._is_detached = self._launch["mode"] == "detached" if given["detach"] is None else given["detach"]
        if self._is_detached and (kind == "manifest" or given["shown_ranks"]):
            raise GangflowError("--detach is not for a manifest, and shows no ranks. Leave one out.")
        if is_resumed and not Origin(records).has_ended:
            lease.refuse_if_driven_from_here(records)

    def start(self, arguments: Sequence[str]) -> NoReturn:
        """Start the run, and exit with its code."""
        kind = self._run["kind"]
        if arguments and (kind == "manifest" or self._is_supervised):
            raise GangflowError(f"A manifest takes no arguments, and is given {arguments[0]}.")
        changed = script_of({**self._given, "command": (), "is_module": False, "roles": (), "specs": ()})
        launch = self._launch
        if self._is_supervised:
            launch = {**launch, "omits_arguments": False}  # it has none to ask for
        if self._reads_manifest_here():  # the file has its own values
            launch = {**launch, "masked": [place for place in launch["masked"] if place["path"][0] != "manifest"]}
        launch = recalling.completed(self._run, launch, changed.env, self._ask, self._say)
        overruled = recalling.adopt_settings(self._records, launch)
        if overruled:
            self._say(f"The run's own settings hold, and not this machine's {', '.join(overruled)}.")
        with self._workplace(launch, arguments) as workplace:
            if kind == "flow":
                self._start_flow(launch, workplace, arguments)
            if kind == "manifest":
                raise SystemExit(self._run_manifest(launch, workplace))
            raise SystemExit(self._run_script(launch, workplace, changed, arguments))

    def _reads_manifest_here(self) -> bool:
        """Whether a manifest is read from its file, and not from the record."""
        if self._given["is_here"] is not None or not (self._is_supervised and self._is_resumed):
            return bool(self._given["is_here"])
        folder = Workplace(self._records, self._launch).own_folder()
        return bool(folder and os.path.isfile(os.path.join(folder, self._launch["command"][0])))

    @contextlib.contextmanager
    def _workplace(self, launch: LaunchRecord, arguments: Sequence[str]) -> Iterator[Workplace]:
        """Enter the folder to work in. A copy is removed again if the block refuses to start the run."""
        workplace = Workplace(self._records, launch)
        self._has_started = False
        is_here = self._given["is_here"]
        if is_here is None:
            is_here = self._is_resumed and workplace.own_folder()
        try:
            if is_here:
                workplace.include += map(os.path.abspath, self._given["include"])
                workplace.enter_own()
            elif launch["code"] or self._run["kind"] != "manifest":
                workplace.enter_copy(self._given["include"], arguments)
            if self._is_resumed and self._given["is_here"] is None and not is_here:
                workplace.notices.append("To go on with edited files, resume in their folder, with --here.")
            yield workplace
        except GangflowError:
            if not self._has_started:
                workplace.discard()
            raise

    def _run_script(self, launch: LaunchRecord, workplace: Workplace, changed: Script, arguments: Sequence[str]) -> int:
        script = recorded_script.as_recorded(self._records, launch, self._is_resumed, arguments)
        script = self._changed(script, changed)
        placed = recorded_script.placed(script, workplace, len(arguments))
        if self._is_supervised:  # whose folders and variables are a container's, wherever this process is
            placed = placed._replace(output=script.output, checkpoint_dir=script.checkpoint_dir, env=script.env)
            script_run: ScriptRun | SweepRun = self._supervised_run(launch, placed)
        else:
            script_run = run_of(placed, Settings.load(), self._address, self._is_detached)
        script_run.repeated = Repeated(self._records, self._launch, script)
        self._say(*workplace.notices)
        if self._is_detached:
            from gangflow.cli.deploy import detach_script

            detach_script(script_run, Terminal(self._given["quiet"]))
            return 0
        terminal = Terminal(self._given["quiet"], self._given["shown_ranks"])
        code = run_in_terminal(script_run, terminal, self._note_start)
        if workplace.copy:
            self._say(f"The run's files are in {workplace.shown()}.")
        return code

    def _supervised_run(self, launch: LaunchRecord, script: Script) -> ScriptRun:
        from gangflow.cli import supervise

        has_retries = "retries" in launch["options"] or any(option.name == "retries" for option in self._typed)
        request = supervise.Request(script.retries if has_retries else None, launch["options"].get("runtime"))
        with contextlib.ExitStack() as stack:
            if not self._reads_manifest_here():
                request = request._replace(source=stack.enter_context(self._stored_manifest(launch)))
            return supervise.run_of(script, request, Settings.load(), self._address, self._is_detached)

    @contextlib.contextmanager
    def _stored_manifest(self, launch: LaunchRecord) -> Iterator[str]:
        """Yield the path of a file with the run's manifest, which only this user can read."""
        if "manifest" not in launch:
            raise GangflowError(f"Run {self._records} has not stored its manifest. Go to its folder, and give --here.")
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(launch["manifest"], file)
            file.flush()
            yield file.name

    def _changed(self, script: Script, changed: Script) -> Script:
        """Return the script with the options that were given now."""
        names = [str(option.name) for option in self._typed if option.name in (*_CHANGING, "max_workers")]
        added = {"kubernetes": script.kubernetes, "resources": script.resources}
        if self._is_detached:
            added["kubernetes"] = added["kubernetes"] or {}
        for name, arguments, _ in map(parse_spec, reversed(self._given["specs"])):
            if name not in added:
                raise GangflowError(f"A script takes no --with {name}. See --retries, --timeout and --env.")
            added[name] = {**(added[name] or {}), **arguments}
        return script._replace(**{name: getattr(changed, name) for name in names})._replace(
            kubernetes=added["kubernetes"],
            resources=added["resources"],
            env={**script.env, **changed.env},
            secrets=list(dict.fromkeys([*script.secrets, *changed.secrets])),
            tags=[*script.tags, *changed.tags],
        )

    def _start_flow(self, launch: LaunchRecord, workplace: Workplace, arguments: Sequence[str]) -> NoReturn:
        """Replace this process by the flow's own command line."""
        given = self._given
        records = self._records
        options = {**launch["options"], "include": list(map(workplace.moved_path, workplace.include))}
        options["decospecs"] = _merged(given["specs"], options.get("decospecs", []))
        options["tag"] = [*tags.read(records, self._run), *given["tags"]]
        options |= {"detach": self._is_detached, "quiet": given["quiet"], "ranks": given["shown_ranks"]}
        options["hold"] = given["hold"] or options.get("hold")
        options["datastore"] = kind_of(self._address)
        options["datastore_root"] = os.path.dirname(self._address["url"])
        words = _words(options, *_BEFORE)
        taken = () if self._is_resumed else self._run["parameter_names"]  # these take the place of `run`'s options
        after = _words(options, *(name for name in _AFTER if name not in taken))
        if self._is_resumed:
            words += ["resume", "--origin-run-id", records.id, *after]
        else:
            words += ["--rerun-of", records.id, "run", *after, *arguments]
        if "module" in options:
            os.environ[main_file.MODULE_VARIABLE] = options["module"]
        self._say(*workplace.notices)
        flow_file.become(launch["command"][0], words, str(workplace.copy.top) if workplace.copy else None)

    def _run_manifest(self, launch: LaunchRecord, workplace: Workplace) -> int:
        from gangflow.cli import manifest

        specs = [*launch["options"].get("specs", ()), *self._given["specs"]]
        replace = self._given["replace"] or launch["options"].get("replace", False)
        all_tags = [*tags.read(self._records, self._run), *self._given["tags"]]
        path = workplace.moved(launch["command"][0])
        with contextlib.ExitStack() as stack:
            is_here = self._given["is_here"]
            source = path if is_here else stack.enter_context(self._stored_manifest(launch))
            runtime = launch["options"].get("runtime") if is_here else None  # else it is in the record
            runtime = runtime and workplace.moved(runtime)
            self._say(*workplace.notices)
            self._has_started = True
            return manifest.run(path, specs, all_tags, replace, False, self._address, source, runtime_path=runtime)

    def _ask(self, questions: Sequence[Question]) -> list[str]:
        records = self._records
        if not can_read_terminal():
            lines = "".join(f"\n  {question.variable}  for {question.label}" for question in questions)
            raise GangflowError(
                f"Run {records} has not stored these values, and there is no terminal to ask for them. "
                f"Export each of these variables:{lines}\nThen give the same command again."
            )
        click.echo(f"Run {records} has not stored these values. What you type is not shown.", err=True)
        return [
            click.prompt(f"Value of {question.label}", "", hide_input=True, show_default=False, err=True)
            for question in questions
        ]

    def _note_start(self, records: RunRecords) -> None:
        self._has_started = True

    def _say(self, *texts: str) -> None:
        for text in texts:
            Terminal(self._given["quiet"]).show({"kind": "notice", "text": text})


def _merged(given: Sequence[str], recorded: Sequence[str]) -> list[str]:
    """Return a flow's `--with`, strongest first. A new one keeps the other arguments of the run's of that name."""
    merged = []
    for spec in given:
        name, arguments, _ = parse_spec(spec)
        old = next((use.arguments for use in map(parse_spec, recorded) if use.name == name), {})
        kept = [f"{key}={json.dumps(value)}" for key, value in old.items() if key not in arguments]
        merged.append(f"{name}:{','.join(filter(None, [spec.partition(':')[2], *kept]))}" if kept else spec)
    return list(dict.fromkeys([*merged, *recorded]))


def _words(options: dict[str, Any], *names: str) -> list[str]:
    """Return those of a flow's options as words of its command line."""
    words = []
    for name in names:
        flag = _FLOW_FLAGS.get(name, f"--{name.replace('_', '-')}")
        value = options.get(name)
        if value is True:
            words.append(flag)
        elif value:
            words += [f"{flag}={item}" for item in (value if isinstance(value, list) else [value])]
    return words
